import pytest

from colab_persist_ext.base.backoff import Backoff
from colab_persist_ext.checkpoints.backends.drive_api import DriveApiStore
from tests.drive_standin.fixtures import drive_api  # noqa: F401


@pytest.fixture
def connect(drive_api):  # noqa: F811
    """Each call is like a new process."""
    return lambda access=drive_api.access: DriveApiStore(access, Backoff(0, 0, tries=8))
