import re
from pathlib import Path

import pytest

from tests.support.needs import need

DOCS = Path(__file__).parents[1] / "docs"
NEEDS = {"migrating.md": [], "recipes.md": ["jax", "lightning", "optuna", "papermill", "transformers"]}


@pytest.mark.slow
@pytest.mark.timeout(400)
@pytest.mark.parametrize("page", NEEDS)
def test_the_examples_run_in_order_in_a_notebook(new_kernel, page):
    need(modules=NEEDS[page])
    kernel = new_kernel()
    examples = re.findall(r"^```python\n(.*?)^```$", (DOCS / page).read_text(), re.DOTALL | re.MULTILINE)
    assert len(examples) > 5
    for example in examples:
        kernel.run(example, timeout=300)
