import pytest

from tests.datasets.samples import Dataset


@pytest.fixture
def dataset(tmp_path):
    return Dataset.create(tmp_path / "drive/MyDrive/colab-persist/datasets", tmp_path / "cache")
