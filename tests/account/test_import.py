"""The older colab-persist's archives become checkpoints, or are refused with their cause."""

import hashlib
import io
import json
import tarfile

import pytest

from tests.support.sites import printed


def write_archive(folder, day, files, members=None):
    """`members` are what the archive really holds, where that is not `files`."""
    folder.mkdir(parents=True, exist_ok=True)
    id = f"202603{day:02}T120000000000Z-0123abcd"
    with tarfile.open(folder / f"{id}.tar.gz", "w:gz") as archive:
        for name, data in (files if members is None else members).items():
            member = tarfile.TarInfo(name)
            if isinstance(data, str):
                member.type, member.linkname, data = tarfile.SYMTYPE, data, b""
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    packed = (folder / f"{id}.tar.gz").read_bytes()
    manifest = {
        "schema": 1,
        "created_at": f"2026-03-{day:02}T12:00:00+00:00",
        "archive_sha256": hashlib.sha256(packed).hexdigest(),
        "archive_bytes": len(packed),
        "files": {
            name: {"size": len(data), "sha256": hashlib.sha256(data).hexdigest(), "mode": 0o755}
            for name, data in files.items()
        },
    }
    (folder / f"{id}.json").write_text(json.dumps(manifest))


@pytest.mark.slow
def test_archives_keep_their_dates_and_order_and_a_repeat_is_harmless(site, tmp_path, events):
    old = tmp_path / "Colab-Persist" / "projects" / "cuda"
    write_archive(old, 1, {"a.cu": b"one", "gone": b""})
    write_archive(old, 2, {"a.cu": b"two", "out/b": b"b", ".env": b"KEY=1"})
    (old / "20260303T120000000000Z-ffffffff.tar.gz").write_bytes(b"unfinished")
    before = {path: path.read_bytes() for path in old.iterdir()}
    manager = site.manager()
    if site.colab:
        manager.start("cpu")

    made = manager.import_projects(old.parents[1], listener=events).checkpoints
    assert [each.created_at for each in made] == [1772366400, 1772452800]
    assert "pip uninstall colab-persist" in events.told
    assert "Left out, as from any checkpoint: .env" in events.told
    assert {path: path.read_bytes() for path in old.iterdir()} == before

    write_archive(old, 4, {"a.cu": b"four"})
    again = manager.import_projects(old)
    assert (len(again.checkpoints), again.already_there) == (1, 2)
    assert len(manager.checkpoints(project="cuda").heads) == 1
    look = (
        "import os; print(open('a.cu').read(), os.access('a.cu', os.X_OK), os.path.exists('gone'))"
    )
    assert printed(manager, look, project="cuda") == "four True False\n"
    manager.stop()

    if not site.colab:
        write_archive(old, 5, {"a.cu": b"five"})
        assert "has newer work" in manager.import_projects(old).refused[0]
        assert len(manager.import_projects(old, project="other").checkpoints) == 4


@pytest.mark.parametrize(
    ("files", "members", "fields", "cause"),
    [
        ({"../up": b"x"}, None, {}, "leaves its folder"),
        ({"/tmp/root": b"x"}, None, {}, "leaves its folder"),
        ({"a": b""}, {"a": "/etc/passwd"}, {}, "is a link"),
        ({"a": b"x"}, {"a": b"x" * 10**6}, {}, "of that size"),
        ({"a": b"x"}, {"a": b"x", "../up": b""}, {}, "of that size"),
        ({"a": b"x"}, {"a": b"y"}, {}, "is damaged"),
        ({"a": b"x"}, {}, {}, "lacks 'a'"),
        ({"a": b"x", "a/up": b""}, None, {}, "cannot be unpacked"),
        ({}, None, {"archive_sha256": "0"}, "does not match"),
        ({}, None, {"schema": 2}, "schema"),
        ({}, None, {"created_at": 3}, "cannot be read"),
        ({}, None, {"files": {"a": {"size": 10**15, "sha256": "", "mode": 0}}}, "larger than"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_archive_costs_only_itself(command, local, tmp_path, files, members, fields, cause):
    write_archive(tmp_path / "old", 1, files, members)
    manifest = next((tmp_path / "old").glob("*.json"))
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | fields))
    write_archive(tmp_path / "old", 2, {"good": b"1"})
    ran = command(local, "projects import old --json")
    assert (ran.code, len(ran.json["checkpoints"])) == (1, 1)
    assert cause in ran.json["refused"][0]
    assert not list(tmp_path.rglob("up"))
