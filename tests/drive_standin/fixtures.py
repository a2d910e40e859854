import pytest

from tests.drive_standin.server import DriveStandIn


@pytest.fixture
def drive_api():
    with DriveStandIn() as drive:
        yield drive
