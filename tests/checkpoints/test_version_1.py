"""`version_1_store` must always open. Never regenerate it: users hold stores just like it.

It has a zlib and a zstd checkpoint, byte planes, a link, a state tree and a continued row.
"""

import hashlib
import json
import shutil
import struct
import zlib
from pathlib import Path

import pytest
import zstandard

from tests.checkpoints.trees import MIB, contents, noise, weights, write

STORE = Path(__file__).with_name("version_1_store")
MTIME_NS = 1_700_000_000_123_456_000


def floats(seed):
    """Like fp32 values, one byte in four is predictable. No random generator is involved."""
    data = bytearray(hashlib.shake_128(seed).digest(64 << 10))
    data[3::4] = data[3::4].translate(bytes(0x3C + value % 2 for value in range(256)))
    return bytes(data)


FIRST = {"run.sh": b"echo training\n" * 20, "model/a.bin": floats(b"a"), "日本語": b""}
SECOND = FIRST | {"model/b.bin": floats(b"b"), "zeros": bytes(9 * MIB)}


@pytest.fixture
def site(site):
    shutil.copytree(STORE, site.store_root)
    return site


def test_it_lists_verifies_and_restores(site):
    second, first = site.repository().listing().checkpoints
    assert (first.kind, first.message, first.left_out) == ("manual", "written with zlib", (".env",))
    assert second.parent == first.snapshot
    assert site.repository().verify().damaged == ()
    assert site.repository().read_state("latest", "packages.txt") == b"numpy\n"
    assert contents(site.restore(first.snapshot)) == FIRST
    restored = site.restore()
    assert contents(restored) == SECOND
    assert (restored / "latest").readlink() == Path("model")
    assert (restored / "empty").is_dir()
    script = (restored / "run.sh").stat()
    assert (script.st_mode & 0o777, script.st_mtime_ns) == (0o755, MTIME_NS)


def test_it_can_be_continued(site, workspace):
    workspace.restore()
    write(workspace.root, {"new": "new"})
    saved = workspace.save("timed")
    assert saved.bytes_written < 4096
    assert site.repository().listing().heads == (saved.checkpoint.snapshot,)


def read_as_documented(project):
    """The newest checkpoint's files, by the manual's page on the format and without the engine."""

    def load(digest, size, pack, offset, length):
        blob = (project / f"packs/{pack[0]}/{pack}.pack").read_bytes()[offset : offset + length]
        stride, at, data = blob[0], 1, bytearray(size)
        for index in range(stride):
            method, count = struct.unpack_from("<BI", blob, at)
            expand = (bytes, zlib.decompress, zstandard.decompress)[method]
            data[index::stride] = expand(blob[at + 5 : at + 5 + count])
            at += 5 + count
        assert hashlib.sha256(data).hexdigest() == digest
        return data

    newest = max(project.glob("manifests/*/*.v1.json"), key=lambda path: path.name)
    assert hashlib.sha256(newest.read_bytes()).hexdigest()[:16] in newest.name
    files = {}
    for page in json.loads(newest.read_bytes())["trees"]["files"]:
        for row in json.loads(load(*page)):
            if len(row) == 2 or row[1] == "file":
                chunks = row[1] if len(row) == 2 else row[4]
                files[row[0]] = files.get(row[0], b"") + b"".join(load(*c) for c in chunks)
    return files


def test_the_format_page_is_enough_to_read_old_and_new_checkpoints(site, workspace):
    assert read_as_documented(site.store_root / "demo") == SECOND
    workspace.restore()
    write(workspace.root, {"weights": weights(50_000), "noise": noise(3 * MIB)})
    workspace.save("timed")
    assert read_as_documented(site.store_root / "demo") == contents(workspace.root)
