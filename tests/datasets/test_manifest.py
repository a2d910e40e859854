import codecs
import hashlib
import json
import subprocess
import sys

import pytest

from colab_persist_ext.datasets import load_manifest, plan
from colab_persist_ext.errors import InvalidRequestError
from tests.datasets.samples import document, row

A, B = row("a/é.tar", b"aaaa"), row("b.tar", b"bbbbbb")
CLEAN = document(A, B, row("copy.tar", b"aaaa"))
TEXT = json.dumps(CLEAN, indent=2, ensure_ascii=False)


@pytest.fixture
def saved(tmp_path):
    def save(content):
        path = tmp_path / "manifest.json"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return save


def test_a_plan_sums_up_the_manifest(saved):
    result = plan(saved(TEXT), cache_gib=0.5)
    canonical = json.dumps(CLEAN, sort_keys=True, separators=(",", ":"), ensure_ascii=True)
    assert (result.shard_count, result.total_bytes, result.unique_bytes) == (3, 14, 10)
    assert result.largest_shard_bytes == 6
    assert (result.cache_bytes, result.reserve_bytes) == (2**29, 20 * 2**30)
    assert result.manifest_sha256 == hashlib.sha256(canonical.encode()).hexdigest()
    assert "that the shards exist" in result.not_checked[0]


def test_calls_in_the_style_of_colab_persist_work(saved):
    manifest = load_manifest(str(saved(TEXT)))
    assert plan(manifest)["manifest_sha256"] == plan(CLEAN).manifest_sha256
    assert dict(plan(manifest, cache_bytes=6, reserve_bytes=0))["cache_bytes"] == 6
    assert [shard.path for shard in manifest.shards] == ["a/é.tar", "b.tar", "copy.tar"]


SAVED_AS = {
    "utf-8 with a mark": codecs.BOM_UTF8 + TEXT.encode(),
    "two marks": codecs.BOM_UTF8 * 2 + TEXT.encode(),
    "PowerShell": TEXT.replace("\n", "\r\n").encode("utf-16"),
    "utf-16 without a mark": TEXT.encode("utf-16-be"),
    "upper-case hashes": TEXT.replace(A["sha256"], A["sha256"].upper()),
    "sizes from a data frame": TEXT.replace('"size": 4', '"size": 4.0'),
    "extra keys": TEXT.replace('"size"', '"rows": [{"n": 1}], "size"').replace("{", '{"x": 1,', 1),
    "sorted keys": json.dumps(CLEAN, sort_keys=True),
}


@pytest.mark.parametrize("form", SAVED_AS)
def test_a_file_as_people_save_it_gives_the_same_plan(saved, form):
    assert plan(saved(SAVED_AS[form])) == plan(CLEAN)


@pytest.mark.parametrize(
    ("path", "cause"),
    [
        ("/etc/a", "absolute"),
        ("C:\\data\\a", "absolute"),
        ("gs://bucket/a", "absolute"),
        ("C:a", "drive letter"),
        ("a\\b", "backslash"),
        ("../a", "'..' part"),
        ("a/..", "'..' part"),
        ("./a", "'.' part"),
        ("a//b", "empty"),
        ("a/", "empty"),
        ("a\0", "control character"),
        ("a\udc80", "not Unicode"),
    ],
)
def test_an_unsafe_path_is_refused_by_name(path, cause):
    with pytest.raises(InvalidRequestError, match=cause) as refusal:
        load_manifest(document(A, B | {"path": path}))
    assert f"shard 1 ({path!r})" in str(refusal.value)


@pytest.mark.parametrize(
    ("manifest", "message"),
    [
        (document(B, A, B), r"shard 2 \('b.tar'\).*duplicate of shard 0"),
        (document(A, B | {"sha256": A["sha256"]}), r"'b.tar'.*'a/é.tar' but a different size"),
        *[(document(B | {"size": s}), r"'b.tar'.*size") for s in (-1, 1.5, "6", True, None, 1e99)],
        (document(B | {"sha256": "abc"}), r"'b.tar'.*64 hexadecimal"),
        (document({"path": "b.tar", "size": 1}), r"'b.tar'.*no \"sha256\""),
        (document(B | {"path": 7}), "its path is 7"),
        (document("b.tar"), "shard 0: it is not a JSON object"),
        (document(), "at least one shard"),
        (CLEAN | {"shards": [B] * 1_000_001}, "1,000,001 shards"),
        (CLEAN | {"schema": 2}, "upgrade"),
        (CLEAN | {"schema": True}, '"schema" is True'),
        (CLEAN | {"version": 1}, '"version" is 1.*in quotes'),
        *[(CLEAN | {"name": name}, '"name" is') for name in ("", " corpus", "\x1b[32mcorpus")],
        ([A], "not a JSON object"),
    ],
)
def test_a_wrong_manifest_is_refused_with_its_cause(manifest, message):
    with pytest.raises(InvalidRequestError, match=message):
        load_manifest(manifest)


BROKEN = {
    "line 3, column 3": TEXT.replace('"schema": 1,', '"schema": 1'),
    "line 7 is not UTF-8": TEXT.encode("cp1252"),
    "it has the duplicate key 'name'": TEXT.replace("{", '{"name": "x",', 1),
    "'b.tar' has the duplicate key 'size'": TEXT.replace('"size": 6', '"size": 6, "size": 7'),
    "nested more than 32": TEXT.replace("{", '{"x": ' + "[" * 40 + "]" * 40 + ",", 1),
    "levels deep": "[" * 200_000,
    "digits long": TEXT.replace('"size": 6', '"size": ' + "9" * 5000),
    "it is empty": "\r\n",
}


@pytest.mark.parametrize("message", BROKEN)
def test_a_broken_file_is_named_with_its_fault(saved, message):
    with pytest.raises(InvalidRequestError, match=f"manifest.json: .*{message}"):
        load_manifest(saved(BROKEN[message]))


def test_what_is_no_manifest_file_is_refused(tmp_path):
    with (tmp_path / "huge").open("wb") as file:
        file.truncate(256 * 2**20 + 1)
    for name, cause in [("huge", "256 MiB"), ("absent", "No such file"), ("", "a folder")]:
        with pytest.raises(InvalidRequestError, match=cause):
            load_manifest(tmp_path / name)


@pytest.mark.parametrize(
    ("budgets", "message"),
    [
        ({"cache_bytes": 5}, r"'b.tar' \(6 B\) is larger than the cache"),
        ({"cache_gib": 0}, "0 bytes"),
        ({"cache_gib": float("nan")}, "cache_gib is nan"),
        ({"cache_gib": "40"}, "cache_gib is '40'"),
        ({"cache_gib": 40 * 2**30}, "looks like bytes"),
        ({"reserve_gib": -1}, "reserve_gib is -1"),
    ],
)
def test_a_wrong_budget_is_refused(budgets, message):
    with pytest.raises(InvalidRequestError, match=message):
        plan(CLEAN, **budgets)


def test_planning_needs_neither_posix_nor_a_network_library(saved):
    script = """if True:
        import concurrent.futures.thread, pathlib, shutil, sys
        sys.platform = "win32"
        sys.modules.update(fcntl=None, requests=None, psutil=None)
        from colab_persist_ext.datasets import plan
        print(plan(sys.argv[1]).total_bytes)
    """
    assert subprocess.check_output([sys.executable, "-c", script, saved(TEXT)]) == b"14\n"
