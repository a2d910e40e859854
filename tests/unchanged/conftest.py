import pytest

from colab_persist_ext.cli import main


@pytest.fixture(scope="package")
def colab_kernel(sandbox):
    """Its name. It is installed in the suite's own home folder."""
    assert main(["kernel", "install", "--gpu", "T4"]) == 0
    return "colab-t4"


@pytest.fixture
def here(tmp_path):
    (tmp_path / "thesis").mkdir()
    return tmp_path / "thesis"
