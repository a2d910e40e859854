import pytest

from colab_persist_ext.base.backoff import Backoff
from colab_persist_ext.providers.colab import ColabProvider
from tests.providers.rental import Rental
from tests.standin import ColabStandIn
from tests.standin.switches import TRANSPARENT, ProxyFaults


@pytest.fixture
def provider(control_plane, tmp_path):
    return ColabProvider(tmp_path, control_plane.credentials, control_plane.url)


@pytest.fixture
def quick_retries(monkeypatch):
    monkeypatch.setattr("colab_persist_ext.providers.colab.tunnel.RETRIES", Backoff(0, 0, tries=3))
    monkeypatch.setattr(
        "colab_persist_ext.providers.colab.allocation.RETRIES", Backoff(0, 0, tries=3)
    )


@pytest.fixture
def user_home(tmp_path, monkeypatch):
    """The folder `~`, empty."""
    folder = tmp_path / "user"
    folder.mkdir()
    monkeypatch.setenv("HOME", str(folder))
    return folder


@pytest.fixture(scope="package")
def shared_rental(tmp_path_factory):
    with ColabStandIn(proxy=TRANSPARENT) as colab:
        yield Rental(colab, tmp_path_factory.mktemp("home"))


@pytest.fixture
def rental(shared_rental):
    yield shared_rental
    ProxyFaults.__init__(shared_rental.colab.faults)
    shared_rental.colab.drive.full = False
    shared_rental.vm.mount.detach()
    shared_rental.run(f"os.chdir('{shared_rental.vm.content}')")
