import importlib.util

import pytest

from tests.support.environments import unavailable


@pytest.fixture
def _torch(monkeypatch):
    if not importlib.util.find_spec("torch"):
        unavailable("needs PyTorch")
    monkeypatch.setenv(
        "OMP_NUM_THREADS", "1"
    )  # Its threads spin, which is slow beside other tests.
