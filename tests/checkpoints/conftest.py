import itertools
import time

import pytest

from colab_persist_ext.checkpoints import (
    FolderStore,
    Repository,
    SaveOptions,
    Workspace,
)
from colab_persist_ext.checkpoints.format import pack_writer
from tests.checkpoints.trees import KIB, picture, write

MINUTE, HOUR, DAY = 60, 3600, 86400


class Site:
    """A store with the project `demo`, and any number of machines that use it."""

    def __init__(self, folder):
        self.folder = folder
        self.store_root = folder / "store"
        self._numbers = itertools.count()

    def repository(self, store=None):
        return Repository(store or FolderStore(self.store_root), "demo")

    def workspace(self, machine="first", store=None, **options):
        """Asking again for a machine is like starting a new process there."""
        home = self.folder / machine
        (home / "root").mkdir(parents=True, exist_ok=True)
        options = SaveOptions(**{"patience": 0.05, **options})
        folders = (home / name for name in ("root", "state", "cache"))
        return Workspace(self.repository(store), *folders, options)

    def new_folder(self):
        return self.folder / f"restored-{next(self._numbers)}"

    def restore(self, snapshot="latest"):
        target = self.new_folder()
        self.repository().restore(snapshot, target)
        return target

    def picture(self, snapshot="latest"):
        return picture(self.restore(snapshot))

    def objects(self, pattern="*.*"):
        return set(self.store_root.rglob(pattern))

    def manifest(self, checkpoint):
        (path,) = self.objects(f"*{checkpoint.snapshot}*")
        return path


@pytest.fixture
def site(tmp_path):
    return Site(tmp_path)


@pytest.fixture
def workspace(site):
    return site.workspace()


@pytest.fixture
def small_packs(monkeypatch):
    """Several packs for each save, without hundreds of megabytes."""
    monkeypatch.setattr(pack_writer, "PACK_SIZE", 32 * KIB)


class Clock:
    """Starts just after a midnight."""

    def __init__(self):
        self.now = (time.time() // DAY + 1) * DAY + 1.0

    def __call__(self):
        return self.now


@pytest.fixture
def clock(monkeypatch):
    monkeypatch.setattr(time, "time", clock := Clock())
    return clock


@pytest.fixture
def save(clock):
    numbers = itertools.count()

    def save(workspace, after=MINUTE, kind="timed"):
        clock.now += after
        write(workspace.root, {"last.pt": f"step {next(numbers)}"})
        return workspace.save(kind).checkpoint

    return save


def listed(site):
    return list(reversed(site.repository().listing().checkpoints))
