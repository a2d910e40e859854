import pytest

from tests.loops.bench import Bench
from tests.session.conftest import _torch  # noqa: F401


@pytest.fixture
def bench(tmp_path):
    return Bench(tmp_path / "content")
