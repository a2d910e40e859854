import importlib.util

import pytest

from tests.support.environments import unavailable


@pytest.fixture
def _torch():
    if not importlib.util.find_spec("torch"):
        unavailable("needs PyTorch")
