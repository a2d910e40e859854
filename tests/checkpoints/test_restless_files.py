"""Files that change, or cannot be read, while they are being saved."""

import itertools
import mmap
import os
import sys
import tempfile
import threading
from contextlib import contextmanager
from pathlib import Path

import pytest

from colab_persist_ext.checkpoints import progress
from colab_persist_ext.checkpoints.saving import scan
from tests.checkpoints.conftest import Site
from tests.checkpoints.trees import KIB, MIB, contents, noise, picture, settle, write

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="only Linux shows open writers")
SIZE = 3 * MIB


@pytest.fixture
def midway(monkeypatch):
    """Makes a listener that calls `action` in the middle of reading a file, up to `times`."""
    monkeypatch.setattr(progress, "_BYTES_APART", 0)

    def listener(action, times=None):
        calls = itertools.count(1)

        def listen(event):
            if 0 < event.bytes_done < event.bytes_total:
                call = next(calls)
                if times is None or call <= times:
                    action(call)

        return listen

    return listener


def overwrite(path, data):
    with path.open("r+b") as file:
        file.write(data)


def append(path, data):
    with path.open("ab") as file:
        file.write(data)


@pytest.mark.parametrize("rewrite", [overwrite, Path.write_bytes])
def test_a_rewritten_file_is_read_again_and_the_failed_try_is_not_uploaded(
    site, workspace, midway, small_packs, rewrite
):
    path = workspace.root / "last.pt"
    write(workspace.root, {"last.pt": noise(SIZE), "small": "small"})
    saved = workspace.save("timed", listener=midway(lambda _: rewrite(path, noise(SIZE, 1)), 1))
    assert saved.checkpoint.stale == ()
    assert saved.bytes_written < SIZE + 4 * KIB
    assert site.picture() == picture(workspace.root)


def test_a_file_that_never_rests_keeps_its_last_version(site, workspace, midway, small_packs):
    path = workspace.root / "last.pt"
    write(workspace.root, {"last.pt": noise(SIZE)})
    workspace.save("timed")
    write(workspace.root, {"last.pt": noise(SIZE, 100), "small": "new"})
    saved = workspace.save("final", listener=midway(lambda n: overwrite(path, noise(KIB, n))))
    assert saved.checkpoint.stale == ("last.pt",)
    assert saved.bytes_written < 4 * KIB
    assert contents(site.restore()) == {"last.pt": noise(SIZE), "small": b"new"}
    assert workspace.has_changes()
    assert workspace.save("final").checkpoint.stale == ()
    assert not workspace.has_changes()
    assert site.picture() == picture(workspace.root)


@pytest.mark.parametrize("saved_before", [False, True])
def test_a_growing_file_is_saved_up_to_a_consistent_length(site, workspace, midway, saved_before):
    path = workspace.root / "train.log"
    if saved_before:
        append(path, b"first line\n")
        workspace.save("timed")
    append(path, noise(SIZE))
    saved = workspace.save("timed", listener=midway(lambda n: append(path, b"step %d\n" % n)))
    restored = contents(site.restore())["train.log"]
    assert saved.checkpoint.stale == ()
    assert SIZE <= len(restored) < path.stat().st_size
    assert path.read_bytes().startswith(restored)
    assert workspace.has_changes()


def test_a_file_written_anew_is_not_taken_for_a_growing_one(site, midway):
    workspace = site.workspace(patience=0.3)
    path = workspace.root / "last.pt"
    path.write_bytes(b"a whole model")
    workspace.save("timed")
    path.write_bytes(noise(SIZE))
    saved = workspace.save("timed", listener=midway(lambda n: append(path, b"more")))
    assert saved.checkpoint.stale == ("last.pt",)
    assert contents(site.restore()) == {"last.pt": b"a whole model"}


def test_a_restarted_log_is_believed_once_it_has_only_grown_for_long(site, midway):
    workspace = site.workspace(patience=0.02)
    path = workspace.root / "train.log"
    path.write_bytes(b"the last run")
    workspace.save("timed")
    path.write_bytes(noise(SIZE))
    listener = midway(lambda n: append(path, b"more"))
    assert any(not workspace.save("timed", listener=listener).checkpoint.stale for _ in range(20))
    assert contents(site.restore())["train.log"].startswith(noise(SIZE))


@linux_only
@pytest.mark.parametrize("first_half", [b"", b"new and "])
def test_a_writer_that_pauses_halfway_is_waited_for(site, first_half):
    workspace = site.workspace(patience=5)
    write(workspace.root, {"last.pt": "old and whole"})
    workspace.save("timed")
    reports = itertools.count()
    with (workspace.root / "last.pt").open("wb", buffering=0) as file:
        file.write(first_half)

        def finish_after_the_first_try(event):
            if event.text == "Saving" and next(reports) == 1:
                file.write(b"complete")
                file.close()

        workspace.save("timed", listener=finish_after_the_first_try)
    assert contents(site.restore()) == {"last.pt": first_half + b"complete"}


@linux_only
def test_writes_through_a_memory_map_are_noticed(site, workspace):
    write(workspace.root, {"array.npy": "0000"})
    with (workspace.root / "array.npy").open("r+b") as file, mmap.mmap(file.fileno(), 0) as array:
        array[:] = b"1111"
        settle(workspace.root)
        assert workspace.save("timed").checkpoint.stale == ()
        array[:] = b"2222"  # The page is dirty already, so no timestamp moves.
        assert workspace.has_changes()
        workspace.save("timed")
    assert contents(site.restore()) == {"array.npy": b"2222"}


def test_a_rewrite_that_hides_its_mtime_is_noticed(site, workspace):
    path = workspace.root / "a"
    path.write_text("old")
    settle(workspace.root)
    workspace.save("timed")
    before = path.stat()
    path.write_text("new")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    workspace.save("timed")
    assert contents(site.restore()) == {"a": b"new"}


def test_a_same_size_rewrite_within_one_clock_tick_is_noticed(site, workspace, monkeypatch):
    """A file clock that stands still is a tick that lasts for the whole test."""
    path = workspace.root / "a"
    path.write_text("old")
    before = path.stat()
    monkeypatch.setattr(scan, "changed_at", lambda status: before.st_ctime_ns | 1)
    monkeypatch.setattr(scan, "TICK_NS", 10**12)
    workspace.save("timed")
    path.write_text("new")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert scan.stamp_of(path.stat()) == scan.stamp_of(before)
    assert workspace.has_changes()
    workspace.save("timed")
    assert contents(site.restore()) == {"a": b"new"}


def test_a_thread_that_rewrites_all_the_time_never_tears_a_checkpoint(site):
    workspace = site.workspace(patience=0.2)
    path, stop = workspace.root / "last.pt", threading.Event()
    path.write_bytes(bytes(MIB))
    workspace.save("timed")

    def train():
        for step in itertools.count(1):
            with path.open("wb" if step % 2 else "r+b", buffering=0) as file:
                for _ in range(16):
                    file.write(bytes([step % 256]) * (MIB // 16))
            if stop.wait(0.001 * (step % 4)):
                return

    trainer = threading.Thread(target=train)
    trainer.start()
    try:
        snapshots = {workspace.save("timed").checkpoint.snapshot for _ in range(12)}
    finally:
        stop.set()
        trainer.join()
    for snapshot in snapshots:
        data = contents(site.restore(snapshot))["last.pt"]
        assert data == data[:1] * MIB


def test_a_file_that_vanishes_or_becomes_a_pipe_does_not_stop_the_save(site, workspace):
    write(workspace.root, {"gone": "1", "pipe": "2", "stays": "3"})

    def meddle(event):
        if event.text == "Saving" and (workspace.root / "gone").exists():
            (workspace.root / "gone").unlink()
            (workspace.root / "pipe").unlink()
            os.mkfifo(workspace.root / "pipe")

    assert workspace.save("timed", listener=meddle).checkpoint.stale == ("pipe",)
    assert workspace.save("timed").checkpoint.left_out == ("pipe",)
    assert contents(site.restore()) == {"stays": b"3"}


@contextmanager
def ordinary_user():
    """Permissions do not bind root."""
    before = os.geteuid()
    os.seteuid(before or 65534)
    try:
        yield
    finally:
        os.seteuid(before)


def test_what_cannot_be_read_keeps_its_last_version(workspace):
    workspace.save("timed")  # Loads the optional libraries, which another user may not reach.
    with ordinary_user(), tempfile.TemporaryDirectory() as folder:
        site = Site(Path(folder))
        workspace = site.workspace()
        write(workspace.root, {"file": "old", "folder/a": "old"})
        workspace.save("timed")
        for name in ("file", "folder"):
            (workspace.root / name).chmod(0)
        assert workspace.save("final").checkpoint.stale == ("file", "folder")
        restored = site.restore()
        (restored / "folder").chmod(0o700)
        assert contents(restored) == {"file": b"old", "folder/a": b"old"}
