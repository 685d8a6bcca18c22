"""Running processes without Linux's own calls. `like_macos/sitecustomize.py` has what they lose."""

import os
from pathlib import Path

FOLDER = Path(__file__).with_name("like_macos")


def environment():
    """The `env=` of a kernel or a script. Every Python process that inherits it is changed too."""
    return {"PYTHONPATH": os.pathsep.join(filter(None, [str(FOLDER), os.environ.get("PYTHONPATH")]))}
