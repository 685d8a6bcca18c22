import pytest

from tests.support.needs import need

SLOW = {
    "background-sweep.ipynb": [],
    "fine-tuning.ipynb": ["torch", "transformers"],
    "search.ipynb": ["optuna"],
}
"""Each with the modules that it needs."""


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.name in SLOW:
            item.add_marker(pytest.mark.slow)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    if item.path.name in SLOW:
        need(modules=SLOW[item.path.name])
