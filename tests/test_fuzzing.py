"""Each reader that we wrote, given mangled input: a clear refusal or the right result.

The cases follow from their seeds. All run under a cap on memory, and the suite's cap on time.
"""

import copy
import gzip
import hashlib
import json
import math
import random
import shutil
import sys
from contextlib import contextmanager, suppress
from types import SimpleNamespace

import psutil
import pytest
from IPython.core.error import UsageError

from colab_persist_ext import ColabPersistError, InvalidRequestError
from colab_persist_ext.advice import Advice, remedy
from colab_persist_ext.checkpoints import FolderStore, Repository, Workspace
from colab_persist_ext.jupyter.messages import Message
from colab_persist_ext.manager.history.old_archives import BadArchiveError, OldArchive
from colab_persist_ext.notebook import (
    account_magics,
    arguments,
    default_magics,
    project_magics,
    run_magics,
    runtime_magics,
    storage_magics,
)
from colab_persist_ext.presentation.flags import hardware_of, wait_of
from colab_persist_ext.protocol import blobs, calls, records, wire
from colab_persist_ext.vm import values
from tests.account.test_import import write_archive

CASES = 300
ODD = [None, True, 0, -1, 7, 2**40, 10**30, 1e308, "", "x", "../x", "\0", "\ud800", [], [[]], {}]
FILES = {"a.txt": b"text " * 2000, "deep/b.bin": random.Random(0).randbytes(3000), "empty": b""}
pytestmark = pytest.mark.timeout(120)


@pytest.fixture(autouse=True)
def _capped_memory():
    if sys.platform != "linux":
        yield
        return
    import resource

    before = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 2**31, before[1]))
    yield
    resource.setrlimit(resource.RLIMIT_AS, before)


@contextmanager
def case(seed, *refusals):
    try:
        with suppress(*refusals):
            yield random.Random(seed)
    except Exception as error:
        error.add_note(f"Seed {seed}")
        raise


def mangled_bytes(data, chance):
    at, other = chance.randrange(len(data)), chance.randrange(len(data))
    flipped = bytes([data[at] ^ 1 << chance.randrange(8)])
    middle = chance.choice([flipped, b"", b"\xff" * 4, b"[" * 100_000, data[other : other + 20]])
    return data[:at] + (middle + data[at + 1 :]) * (chance.random() < 0.9)


def mangled_json(data, chance):
    """With one value replaced or left out, at any depth."""

    def places(node):
        for key in node if isinstance(node, dict) else range(len(node)):
            yield node, key
            if isinstance(node[key], dict | list):
                yield from places(node[key])

    holder = [copy.deepcopy(data)]
    node, key = chance.choice(list(places(holder)))
    node[key] = chance.choice(ODD)
    if isinstance(node, dict) and chance.random() < 0.2:
        del node[key]
    return holder[0]


def contents(root):
    return {p.relative_to(root).as_posix(): p.read_bytes() for p in root.rglob("*") if p.is_file()}


def test_replies_of_the_runtime():
    advice = Advice("Unsaved.", remedy("Run {}.", "stop", runtime="big"), kind="unsaved")
    outputs = {"x": blobs.wrap("x", b"value")[0]}
    outcome = records.CellOutcome("error", traceback=("line",), outputs=outputs, warnings=(advice,))
    request, reply = (
        calls.SettleCell("id", ""),
        wire.reply_to(lambda: records.CellNews("ended", outcome)),
    )
    refused = 0
    for seed in range(10 * CASES):
        refused += 1
        with case(seed, ColabPersistError) as chance:
            news = request.read(mangled_json(reply, chance))
            refused -= 1
            assert request.read(json.loads(json.dumps(wire.reply_to(lambda: news)))) == news  # noqa: B023
            if news.outcome:  # What code relies on holds.
                assert all(
                    isinstance(text, str)
                    for text in (*news.outcome.traceback, *news.outcome.warnings)
                )
                assert all(
                    isinstance(blob.size, int | float) for blob in news.outcome.outputs.values()
                )
    assert 0 < refused < 10 * CASES


def test_websocket_frames():
    frame = Message("comm_msg", {"data": {"a": 1}}, buffers=[b"bytes"]).encode("session")
    fields = json.loads(Message("status", {"execution_state": "idle"}).encode("session"))
    for seed in range(3 * CASES):
        with case(seed, ValueError) as chance:
            is_binary = seed % 2
            text = json.dumps(mangled_json(fields, chance)).encode()
            message = Message.decode(mangled_bytes(frame, chance) if is_binary else text, is_binary)
            assert (type(message.content), type(message.metadata)) == (dict, dict)


def test_blobs():
    blob, payload = blobs.wrap("text", text := random.Random(0).randbytes(100_000).hex().encode())
    for seed in range(CASES):
        with case(seed, ColabPersistError) as chance:
            assert b"".join(blobs.unwrap(blob, [mangled_bytes(payload, chance)])) == text


@pytest.mark.parametrize("part", ["pack", "manifest", "renamed manifest"])
def test_checkpoints(tmp_path, part):
    for name, data in FILES.items():
        (tmp_path / "files" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "files" / name).write_bytes(data)
    store, target = tmp_path / "store", tmp_path / "copy"
    saved = Workspace(
        Repository(FolderStore(store), "p"), tmp_path / "files", None, tmp_path / "c"
    ).save("final")
    (file,) = store.rglob("*.pack" if part == "pack" else "*.json")
    original = file.read_bytes()
    file.unlink()
    for seed in range(CASES):
        with case(seed, ColabPersistError) as chance:
            data, changed = mangled_bytes(original, chance), file
            if part == "renamed manifest":  # After its new hash, so that its fields are read.
                data = json.dumps(mangled_json(json.loads(original), chance)).encode()
                id = hashlib.sha256(data).hexdigest()[:16]
                changed = file.with_name(file.name.replace(saved.checkpoint.snapshot, id))
            changed.write_bytes(data)
            repository = Repository(FolderStore(store), "p")
            repository.verify()
            repository.restore("latest", target)
            # A manifest that lists no page at all is a sound one, of no files.
            assert contents(target) == FILES or (
                part == "renamed manifest" and not contents(target)
            )
        changed.unlink()
        shutil.rmtree(target, ignore_errors=True)


def test_saved_variables(tmp_path):
    shared = [1, 2]
    variables = {"a": {"shared": shared}, "b": (shared,), "large": bytearray(2 << 20), "text": "ü"}
    values.save_namespace(
        SimpleNamespace(user_ns=variables, user_ns_hidden={}), tmp_path, max_bytes=None, secrets=()
    )
    manifest = json.loads((tmp_path / "manifest.json").read_bytes())
    for seed in range(3 * CASES):
        with case(seed, ColabPersistError) as chance:
            (tmp_path / "manifest.json").write_text(json.dumps(mangled_json(manifest, chance)))
            shell = SimpleNamespace(user_ns={}, user_ns_hidden={})
            report = values.load_namespace(shell, tmp_path)
            # With other `needs` it is a sound manifest of other values, so only hashes could tell.
            alone = {"large", "text"} & set(report.names)
            assert all(shell.user_ns[name] == variables[name] for name in alone)


def test_variables_in_transit():
    value = {"numbers": list(range(50)), "data": bytearray(100_000)}
    header, _, rest = b"".join(values.pack("v", value, None).parts).partition(b"\n")
    for seed in range(CASES):
        with case(seed, ColabPersistError) as chance:
            line = json.dumps(mangled_json(json.loads(header), chance)).encode()
            assert values.unpack(line + b"\n" + rest, "v", {}) == value


def test_archives_of_the_older_project(tmp_path):
    write_archive(tmp_path, 1, FILES)
    (manifest,), (archive,) = tmp_path.glob("*.json"), tmp_path.glob("*.gz")
    fields, packed, target = (
        json.loads(manifest.read_bytes()),
        archive.read_bytes(),
        tmp_path / "out",
    )
    tar = gzip.decompress(packed)
    for seed in range(2 * CASES):
        with case(seed, BadArchiveError) as chance:
            data, described = packed, mangled_json(fields, chance)
            if seed % 2:  # With a manifest that agrees, so that the archive is read.
                data = (
                    gzip.compress(mangled_bytes(tar, chance), 1)
                    if seed % 4 == 1
                    else mangled_bytes(packed, chance)
                )
                described = fields | {
                    "archive_bytes": len(data),
                    "archive_sha256": hashlib.sha256(data).hexdigest(),
                }
            archive.write_bytes(data)
            manifest.write_text(json.dumps(described))
            OldArchive.read(manifest).unpack(target)
            assert contents(target) == FILES
        shutil.rmtree(target, ignore_errors=True)
    assert sorted(tmp_path.iterdir()) == sorted([manifest, archive])


def test_magic_lines():
    modules = (
        account_magics,
        default_magics,
        project_magics,
        run_magics,
        runtime_magics,
        storage_magics,
    )
    classes = [
        kind for module in modules for kind in vars(module).values() if isinstance(kind, type)
    ]
    parsers = [m.parser for kind in classes for m in vars(kind).values() if hasattr(m, "parser")]
    odd = [
        "--",
        "-",
        "=",
        "'",
        '"',
        "#",
        "$x",
        "{x}",
        "{",
        "{x:9>99}",
        ",",
        "\\",
        "\0",
        "ü",
        "nan",
        "-1",
    ]
    odd += ["1e999", "10m", "L4", "A100,", "a=1,2", "%s", "9" * 5000, "'" + " " * 5000]
    assert len(parsers) > 15
    for seed in range(10 * CASES):
        with case(seed, InvalidRequestError, UsageError) as chance:
            parser = chance.choice(parsers)
            words = chance.choices([*parser.flags() * 2, *odd], k=chance.randrange(6))
            line = "".join(word + chance.choice([" ", " ", " ", "=", ""]) for word in words)
            options = parser.parse(arguments.split(line, {"x": 1}))
            if hasattr(options, "gpu"):
                hardware_of(options, "L4")
                assert 0 <= wait_of(options) < math.inf
