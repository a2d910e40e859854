"""Chunking and compression, with the optional libraries and without."""

import io
import subprocess
import sys
from pathlib import Path

import pytest

from colab_persist_ext.checkpoints.format.chunker import MAX_CHUNK, MIN_CHUNK, best_cutter, split
from colab_persist_ext.checkpoints.format.codec import Decoder, Encoder
from colab_persist_ext.checkpoints.format.optional import try_import
from colab_persist_ext.errors import CheckpointError
from tests.checkpoints.trees import MIB, noise, picture, weights, write

FP32 = weights(MIB // 8)
BF16 = memoryview(FP32).cast("H")[1::2].tobytes()
TEXT = b"".join(b'{"step": %d, "loss": %.4f}\n' % (n, 1 / n) for n in range(1, 20_000))


def hide_libraries(patch):
    for name in ("zstandard", "pyfastcdc", "pyfastcdc.cy"):
        patch.setitem(sys.modules, name, None)


@pytest.fixture(params=["fast libraries", "standard library"])
def libraries(request, monkeypatch):
    if request.param == "standard library":
        hide_libraries(monkeypatch)


def chunks(data, size=None):
    pieces = split(io.BytesIO(data), len(data) if size is None else size, best_cutter())
    return list(map(bytes, pieces))


@pytest.mark.parametrize(
    ("data", "most"),
    [
        (FP32, 0.85),
        (b"abc" + FP32, 0.85),
        (BF16, 0.69),
        (b"a" + BF16, 0.69),
        (TEXT, 0.2),
        (bytes(MIB), 0.01),
        (noise(MIB), 1.0001),
        (b"x", 7),
    ],
    ids=["fp32", "unaligned fp32", "bf16", "unaligned bf16", "text", "zeros", "noise", "one byte"],
)
def test_a_chunk_shrinks_as_far_as_its_kind_allows(libraries, data, most):
    blob = Encoder().encode(bytearray(data))
    assert len(blob) <= most * len(data)
    assert Decoder().decode(memoryview(blob), len(data)) == data


def test_chunks_are_about_a_mebibyte_and_survive_an_insertion(libraries):
    data = noise(24 * MIB)
    before = chunks(data)
    assert b"".join(before) == data
    assert all(MIN_CHUNK <= len(chunk) <= MAX_CHUNK for chunk in before[:-1])
    assert 0.7 * MIB < len(data) / len(before) < 1.3 * MIB
    after = chunks(data[: 5 * MIB] + b"shifted" + data[5 * MIB :])
    assert len(set(after) - set(before)) == 1


@pytest.mark.parametrize("size", [0, 1, MIN_CHUNK + 1, 13 * MIB, 20 * MIB])
def test_splitting_stops_at_the_size_or_at_the_end(libraries, size):
    assert sum(map(len, chunks(bytes(14 * MIB), size))) == min(size, 14 * MIB)


def test_libraries_that_arrive_later_are_used_on_the_same_store(site, workspace, monkeypatch):
    write(workspace.root, {"weights": FP32 * 3, "log": TEXT})
    with monkeypatch.context() as patch:
        hide_libraries(patch)
        workspace.save("timed")
        assert site.picture() == picture(workspace.root)
    write(workspace.root, {"more": TEXT[::-1]})
    workspace.save("timed")
    assert site.picture() == picture(workspace.root)
    hide_libraries(monkeypatch)
    with pytest.raises(CheckpointError, match="pip install zstandard"):
        site.restore()


def test_a_library_is_found_in_a_folder_that_did_not_exist_at_first(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path / "private")
    assert try_import("installed_later") is None
    write(tmp_path / "private", {"installed_later.py": "READY = True"})
    assert try_import("installed_later").READY


def test_importing_the_engine_needs_only_the_standard_library():
    script = """
import sys
import colab_persist_ext
before = set(sys.modules)
import colab_persist_ext.checkpoints
print(*{name.partition(".")[0] for name in set(sys.modules) - before} - sys.stdlib_module_names)
"""
    found = subprocess.check_output([sys.executable, "-c", script], cwd=Path(__file__).parents[2])
    assert found.split() == [b"colab_persist_ext"]
