"""The code of the storm's notebook. Each file is run as a cell, so that its code travels as a user's does."""

import ast
from pathlib import Path


def as_cells():
    """The files share the notebook's variables, so their imports of each other are left out."""
    for name in ("ledger", "work", "streams", "rounds"):
        tree = ast.parse(Path(__file__).with_name(f"{name}.py").read_text())
        tree.body = [each for each in tree.body if not getattr(each, "module", "").startswith(__name__)]
        yield ast.unparse(tree)
