import re
from pathlib import Path

import pytest

PAGE = Path(__file__).parents[2] / "docs" / "migrating.md"


@pytest.mark.slow
def test_the_examples_run_in_order_in_a_notebook(new_kernel):
    kernel = new_kernel()
    examples = re.findall(r"^```python\n(.*?)^```$", PAGE.read_text(), re.DOTALL | re.MULTILINE)
    assert len(examples) > 5
    for example in examples:
        kernel.run(example)
