import pytest

from colab_persist_ext.providers.colab import ColabProvider


@pytest.fixture
def provider(control_plane, tmp_path):
    return ColabProvider(tmp_path, control_plane.credentials, control_plane.url)


@pytest.fixture
def quick_retries(monkeypatch):
    monkeypatch.setattr("colab_persist_ext.providers.colab.tunnel.RETRY_PAUSES", (0, 0))
    monkeypatch.setattr("colab_persist_ext.providers.colab.allocation.RETRY_PAUSES", (0, 0))


@pytest.fixture
def user_home(tmp_path, monkeypatch):
    """The folder `~`, empty."""
    folder = tmp_path / "user"
    folder.mkdir()
    monkeypatch.setenv("HOME", str(folder))
    return folder
