import pytest

from colab_persist_ext.checkpoints.backends.drive_api import Backoff, DriveApiStore
from tests.drive_standin.fixtures import drive_api  # noqa: F401


@pytest.fixture
def connect(drive_api):  # noqa: F811
    """Each call is like a new process."""
    return lambda access=drive_api.access: DriveApiStore(access, Backoff(first_seconds=0))
