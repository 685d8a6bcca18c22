import pytest

from tests.support.needs import need

NEEDS_A_MODEL = "fine-tuning.ipynb"


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.name == NEEDS_A_MODEL:
            item.add_marker(pytest.mark.slow)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    if item.path.name == NEEDS_A_MODEL:
        need(modules=["torch", "transformers"])
