"""Stores that no release wrote: forged, fuzzed, or from the future."""

import hashlib
import json
import os
import random
import shutil
import struct
import zlib

import pytest
import zstandard

from colab_persist_ext.checkpoints.format.codec import Decoder, Encoder
from colab_persist_ext.checkpoints.format.layout import DamageError
from colab_persist_ext.errors import CheckpointError, NewerFormatError
from tests.checkpoints.trees import MIB, contents, noise, weights, write

PACK = "0123456789abcdef-1700000000"
JUNK = [None, True, -1, 0, 2**64, 1e400, "", "..", "/", "\0", "\ud800", [], [[]], {}, {"a": None}]


def blob(payload, method=0):
    return struct.pack("<BBI", 1, method, len(payload)) + payload


def reference(data, offset):
    return [hashlib.sha256(data).hexdigest(), len(data), PACK, offset, len(blob(data))]


def file(path, copies=1):
    return [path, "file", 0o644, 0, [reference(b"data", 0)] * copies, ""]


def folder(path):
    return [path, "folder", 0o755, 0, [], ""]


def link(path, target):
    return [path, "link", 0o777, 0, [], str(target)]


def forge(site, rows, edit=lambda manifest: manifest):
    """Write a store whose checksums are all right, whatever it says."""
    page = json.dumps(rows).encode()
    pack = blob(b"data") + blob(page)
    manifest = {
        "format": 1,
        "sequence": 1,
        "writer": "0" * 8,
        "parent": None,
        "ancestry": {"a": 0},
        "created_at": 0,
        "kind": "timed",
        "message": "",
        "files": 1,
        "size": 4,
        "stale": ["a"],
        "left_out": ["b"],
        "packs": {PACK: len(pack)},
        "trees": {"files": [reference(page, len(blob(b"data")))], "state": []},
    }
    encoded = json.dumps(edit(manifest)).encode()
    name = f"00000001-00000000-{hashlib.sha256(encoded).hexdigest()[:16]}.v1.json"
    shutil.rmtree(site.store_root, ignore_errors=True)
    write(site.store_root / "demo", {f"packs/0/{PACK}.pack": pack, f"manifests/0/{name}": encoded})


def test_a_forged_store_is_sound_until_it_is_made_otherwise(site):
    forge(site, [folder("a"), file("a/b", copies=2)])
    assert contents(site.restore()) == {"a/b": b"datadata"}


@pytest.mark.parametrize(
    "rows",
    [
        lambda outside: [file("../../outside/evil")],
        lambda outside: [folder(".."), file("../evil")],
        lambda outside: [file(f"{outside}/evil")],
        lambda outside: [link("a", outside), file("a/evil")],
        lambda outside: [link("a", outside), folder("a"), file("a/evil")],
        lambda outside: [folder("a"), link("a", outside), file("a/evil")],
        lambda outside: [link("a", outside / "victim"), file("a")],
        lambda outside: [link("a", outside / "victim"), ["a", [reference(b"data", 0)]]],
        lambda outside: [link("a", outside), link("a/evil", "x")],
        lambda outside: [folder("a"), folder("a/."), file("a//evil")],
        lambda outside: [file("")],
    ],
)
def test_a_restore_cannot_write_outside_its_target(site, rows):
    outside = site.folder / "outside"
    write(outside, {"victim": "untouched"})
    forge(site, rows(outside))
    with pytest.raises(CheckpointError, match="file list"):
        site.restore()
    assert contents(outside) == {"victim": b"untouched"}
    assert sorted(os.listdir(site.folder)) == ["outside", "store"]


def test_the_mode_and_time_of_a_link_do_not_reach_its_target(site):
    write(site.folder, {"victim": ""})
    before = (site.folder / "victim").stat()
    forge(site, [link("a", site.folder / "victim")])
    assert (site.restore() / "a").is_symlink()
    assert (site.folder / "victim").stat() == before


def test_free_space_is_checked_before_anything_is_written(site):
    copies = shutil.disk_usage(site.folder).free // (4 * MIB) * 2
    if copies > 2_000_000:
        pytest.skip("describing a file larger than this disk would take too long")
    page = json.dumps([["a", [["0" * 64, 4 * MIB, PACK, 0, 1]] * 1000]]).encode()

    def repeat_page(manifest):
        manifest["trees"]["files"] += [reference(page, manifest["packs"][PACK])] * -(
            -copies // 1000
        )
        manifest["packs"][PACK] += len(blob(page))
        return manifest

    forge(site, [file("a")], repeat_page)
    with site.objects("*.pack").pop().open("ab") as pack:
        pack.write(blob(page))
    with pytest.raises(CheckpointError, match=r"needs .* free\. Free some space"):
        site.restore()
    assert os.listdir(site.folder) == ["store"]


def mutate(rng, value):
    """Replace or drop one node of a JSON value."""
    if not isinstance(value, list | dict) or not value or rng.random() < 0.05:
        return rng.choice(JUNK)
    value = value.copy()
    key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
    if rng.random() < 0.1:
        del value[key]
    else:
        value[key] = mutate(rng, value[key])
    return value


@pytest.mark.parametrize("part", ["manifest", "file list"])
def test_fuzzed_structure_is_restored_or_refused_cleanly(site, part):
    rng, refused, runs = random.Random(part), 0, 300
    rows = [folder("a"), file("a/b", 2), ["a/b", [reference(b"data", 0)]], link("c", "a")]
    for _ in range(runs):
        if part == "manifest":
            forge(site, rows, lambda manifest: mutate(rng, manifest))
        else:
            forge(site, mutate(rng, rows))
        try:
            site.repository().listing()
            site.repository().verify()
            shutil.rmtree(site.restore())
        except (CheckpointError, NewerFormatError):
            refused += 1
        assert os.listdir(site.folder) == ["store"]
    assert runs / 2 < refused < runs


def test_fuzzed_chunks_decode_to_their_size_or_count_as_damage():
    rng, decoder, refused = random.Random(1), Decoder(), 0
    samples = [b"text " * 200, noise(100), weights(20_000)]
    blobs = [(Encoder().encode(data), len(data)) for data in samples]
    blobs.append((blob(zlib.compress(samples[0]), method=1), len(samples[0])))
    for _ in range(4000):
        encoded, size = rng.choice(blobs)
        damaged = bytearray(encoded)
        at = rng.randrange(min(len(damaged), rng.choice([16, MIB])))
        damaged[at : at + rng.choice([0, 1, 1, 4, MIB])] = rng.randbytes(rng.choice([0, 1, 1, 4]))
        try:
            assert len(decoder.decode(memoryview(damaged), size)) == size
        except DamageError:
            refused += 1
    assert refused > 2000


@pytest.mark.parametrize(("method", "compress"), [(1, zlib.compress), (2, zstandard.compress)])
def test_a_chunk_cannot_expand_past_its_size(method, compress):
    with pytest.raises(DamageError):
        Decoder().decode(memoryview(blob(compress(bytes(8 * MIB)), method)), 10)


@pytest.mark.parametrize("call", ["listing", "verify", "prune", "restore", "save"])
def test_a_newer_format_is_refused_and_left_untouched(site, workspace, call):
    write(workspace.root, {"a": "a"})
    anchor = workspace.save("timed").checkpoint.snapshot
    write(site.store_root, {"demo/anywhere/anything.v2.json": "?"})
    write(workspace.root, {"a": "edited"})
    before = contents(site.store_root)
    calls = {
        "listing": workspace.repository.listing,
        "verify": workspace.repository.verify,
        "prune": lambda: workspace.repository.prune(anchor),
        "restore": site.workspace("second").restore,
        "save": lambda: workspace.save("final"),
    }
    with pytest.raises(NewerFormatError, match=r"format 2.*Upgrade"):
        calls[call]()
    assert contents(site.store_root) == before


def test_a_manifest_that_declares_a_newer_format_is_refused(site):
    forge(site, [], lambda manifest: {"format": 2})
    with pytest.raises(NewerFormatError):
        site.restore()
