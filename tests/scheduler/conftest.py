import pytest

from tests.scheduler.scene import Scene


@pytest.fixture
def scene():
    return Scene()
