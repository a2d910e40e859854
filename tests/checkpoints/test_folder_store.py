import errno
import io
import os

import pytest

from colab_persist_ext.checkpoints import FolderStore
from colab_persist_ext.errors import InvalidRequestError, StoreError

OPERATIONS = {
    "list": lambda store: store.list("demo"),
    "read": lambda store: store.read("demo/a"),
    "write": lambda store: store.write("demo/a", io.BytesIO(b"data")),
    "delete": lambda store: store.delete("demo/a"),
    "free_space": lambda store: store.free_space(),
    "sync": lambda store: store.sync(),
}


def mount_that_lasts(checks):
    remaining = iter(range(checks))

    def guard():
        if next(remaining, None) is None:
            raise StoreError("Drive is not mounted.")

    return guard


@pytest.mark.parametrize("operation", OPERATIONS)
def test_nothing_is_created_without_the_mount(tmp_path, operation):
    with pytest.raises(StoreError, match="not mounted"):
        OPERATIONS[operation](FolderStore(tmp_path / "drive/MyDrive", mount_that_lasts(0)))
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("operation", OPERATIONS)
def test_an_answer_is_void_if_the_mount_vanished_meanwhile(tmp_path, operation):
    with pytest.raises(StoreError, match="not mounted"):
        OPERATIONS[operation](FolderStore(tmp_path, mount_that_lasts(1)))


@pytest.mark.parametrize(
    ("number", "advice"), [(errno.ENOSPC, "empty the bin"), (errno.ENOTCONN, "mount it again")]
)
def test_a_failed_write_names_the_next_step_and_leaves_nothing(tmp_path, number, advice):
    class Failing(io.BytesIO):
        def read(self, size=-1):
            if self.tell():
                raise OSError(number, os.strerror(number))
            return super().read(2)

    store = FolderStore(tmp_path)
    with pytest.raises(StoreError, match=advice):
        store.write("demo/a", Failing(b"data"))
    assert store.list("demo") == {}


def test_a_listing_that_fails_is_not_empty(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(StoreError, match="Cannot list"):
        FolderStore(tmp_path / "file").list("demo")


def test_an_object_is_never_overwritten(tmp_path):
    store = FolderStore(tmp_path)
    store.write("demo/a", io.BytesIO(b"first"))
    with pytest.raises(StoreError):
        store.write("demo/a", io.BytesIO(b"second"))
    assert store.read("demo/a") == b"first"


@pytest.mark.parametrize("key", ["../a", "/a", "demo//a", "demo/..", "C:/a", "demo\\..\\a", ""])
def test_a_key_cannot_leave_the_root(tmp_path, key):
    with pytest.raises(InvalidRequestError):
        FolderStore(tmp_path / "store").write(key, io.BytesIO())
    assert list(tmp_path.iterdir()) == []


def test_only_sync_syncs_and_it_covers_new_files_and_their_folders(tmp_path, monkeypatch):
    synced, fsync = [], os.fsync
    monkeypatch.setattr(os, "fsync", lambda fd: (synced.append(os.fstat(fd).st_ino), fsync(fd)))
    store = FolderStore(tmp_path / "store")
    store.write("demo/a", io.BytesIO(b"data"))
    assert synced == []
    store.sync()
    store.sync()
    paths = ("store/demo/a", "store/demo", "store", ".")
    assert sorted(synced) == sorted((tmp_path / path).stat().st_ino for path in paths)
