import sys

import pytest

from tests.support.environments import environment, find_python
from tests.values.notebooks import Notebook

COLAB_VERSIONS = (
    *("ipython==7.34.0", "cloudpickle==3.1.2", "psutil", "xxhash"),
    *("numpy==2.1.3", "pandas==2.2.3", "pyarrow==18.1.0"),
)


@pytest.fixture(scope="module")
def shells(tmp_path_factory):
    """Two with this environment's versions, and one with Colab's on another Python.

    Each file has its own, since a library that one test imports stays imported after a reset.
    """
    other = find_python("3.11" if sys.version_info[:2] == (3, 13) else "3.13")
    colab = environment("colab-values", other, COLAB_VERSIONS)
    with (
        Notebook(sys.executable, tmp_path_factory.mktemp("here")) as here,
        Notebook(sys.executable, tmp_path_factory.mktemp("twin")) as twin,
        Notebook(colab, tmp_path_factory.mktemp("colab")) as colab,
    ):
        yield {"here": here, "twin": twin, "colab": colab}


@pytest.fixture
def here(shells):
    return shells["here"].reset()


@pytest.fixture
def twin(shells):
    return shells["twin"].reset()


@pytest.fixture
def colab(shells):
    return shells["colab"].reset()


@pytest.fixture(params=["to Colab", "from Colab"])
def journey(request, here, colab):
    """A sender and a receiver."""
    return (here, colab) if request.param == "to Colab" else (colab, here)
