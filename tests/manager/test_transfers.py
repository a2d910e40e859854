"""Files and inputs on their way to and from a workspace, through the stand-in's proxy."""

import os
import random

import pytest

from colab_persist_ext import InvalidRequestError, TransferError
from colab_persist_ext.events import Progress
from colab_persist_ext.protocol import files
from tests.standin import ColabStandIn
from tests.support.sites import Site


@pytest.fixture(scope="module")
def place(sandbox, tmp_path_factory):
    with ColabStandIn() as colab, Site(tmp_path_factory.mktemp("home"), colab) as site:
        yield site


@pytest.fixture(scope="module")
def manager(place):
    manager = place.manager()
    manager.run_cell("")
    return manager


def write(root, tree):
    for name, data in tree.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(data if isinstance(data, bytes) else data.encode())


def read(root):
    return {
        path.relative_to(root).as_posix(): path.is_file()
        and (path.read_bytes(), path.stat().st_mode, path.stat().st_mtime_ns)
        for path in root.rglob("*")
    }


def uploads(place):
    return sum(request.method == "PUT" for request in place.colab.requests)


def test_a_folder_makes_the_round_trip_in_pieces_that_the_proxy_takes(
    place, tmp_path, events, monkeypatch
):
    monkeypatch.setattr(place.colab.faults, "binary_frames", "refused")
    place.colab.faults.body_limit = 24 << 20
    (manager := place.manager()).run_cell("")
    big = random.Random(0).randbytes(2 * files.BATCH_BYTES + 5)
    write(tmp_path / "out", {"big": big, ".hidden": "x", "a b/ü.txt": "y", "none": ""})
    write(tmp_path / "out", {f"many/{n}": str(n) for n in range(500)})
    (tmp_path / "out" / "empty").mkdir()
    (tmp_path / "out" / ".hidden").chmod(0o751)
    expected, before = read(tmp_path / "out"), uploads(place)
    (tmp_path / "out" / "link").symlink_to("big")

    sent = manager.put(tmp_path / "out", listener=events)
    assert (sent.files, sent.left_out, uploads(place) - before) == (504, ("link",), 2)
    assert [event.bytes_done for event in events.of(Progress)][:2] == [0, files.BATCH_BYTES]
    manager.get("out", tmp_path / "back")
    assert read(tmp_path / "back") == expected
    assert manager.put(tmp_path / "out").files == manager.get("out", tmp_path / "back").files == 0
    assert list((place.content() / "colab-persist" / "blobs").glob("copy-*")) == []
    manager.run_cell("import shutil; shutil.rmtree('out')")


def test_a_newer_file_is_replaced_only_when_asked(manager, place, tmp_path):
    write(tmp_path, {"pair/a": "old", "pair/b": "old"})
    os.utime(tmp_path / "pair" / "b", (1, 1))
    write(place.workspace(), {"pair/b": "newer"})
    with pytest.raises(
        TransferError, match=r"Nothing was copied.* newer versions of b\..*overwrite='always'"
    ):
        manager.put(tmp_path / "pair")
    assert list(read(place.workspace() / "pair")) == ["b"]
    with pytest.raises(TransferError, match="Nothing was copied"):
        manager.get("pair/b", tmp_path / "pair", overwrite="never")
    manager.get("pair/b", tmp_path / "pair")
    assert (tmp_path / "pair" / "b").read_text() == "newer"

    write(tmp_path, {"b": "forced"})
    os.utime(tmp_path / "b", (1, 1))
    manager.put(tmp_path / "b", "pair", overwrite="always")
    assert (place.workspace() / "pair" / "b").read_text() == "forced"


def test_transfers_stay_inside_their_folders(manager, place, tmp_path):
    with pytest.raises(TransferError, match="has no 'absent'"):
        manager.get("absent", tmp_path)
    for path in ("/etc", "a/../../b", r"C:\data"):
        with pytest.raises(InvalidRequestError, match="not inside the workspace"):
            manager.get(path, tmp_path)
    write(place.workspace(), {"tree/sub/file": "x"})
    (tmp_path / "into").mkdir()
    (tmp_path / "elsewhere").mkdir()
    (tmp_path / "into" / "sub").symlink_to(tmp_path / "elsewhere")
    with pytest.raises(TransferError, match="leads outside"):
        manager.get("tree", tmp_path / "into")
    assert read(tmp_path / "elsewhere") == {}


def test_a_file_that_changes_midway_is_not_delivered_torn(manager, place, tmp_path):
    write(tmp_path, {"moving": bytes(files.BATCH_BYTES + 1)})

    def rewrite(event):
        if isinstance(event, Progress) and event.bytes_done:
            write(tmp_path, {"moving": b"1" * (files.BATCH_BYTES + 1)})

    with pytest.raises(TransferError, match="changed while it was copied"):
        manager.put(tmp_path / "moving", listener=rewrite)
    assert not (place.workspace() / "moving").exists()


def test_a_source_is_mirrored_and_its_edits_take_effect(manager, place, tmp_path, events):
    source = tmp_path / "project"
    ignored = {"run.log": "", "data/big": "", "lib/gen.py": "", ".env": "K=1", "id_rsa": ""}
    write(source, ignored | {".git/HEAD": "", "lib/keep.log": "kept", "result.txt": "local"})
    write(source, {".gitignore": "*.log\ndata/\n", "lib/.gitignore": "/gen.py\n!keep.log\n"})
    model = "WIDTH = {0}\ndef size(): return {0}\nclass Base:\n    def depth(self): return {0}\n"
    net = "from model import WIDTH, Base\nclass Net(Base): width = WIDTH\n"
    write(source, {"src/model.py": model.format(1), "net.py": net})

    def run(code):
        events.clear()
        manager.run_cell(code, project="mirror", source=source, listener=events)
        return events.printed

    assert run("from model import size; print(size(), open('lib/keep.log').read())") == "1 kept\n"
    assert "Left out: .env, .git, data, id_rsa, lib/gen.py, run.log." in events.told
    assert not any((place.workspace("mirror") / name).exists() for name in ignored)

    run("from net import Net; net = Net()")
    requests = len(place.colab.requests)
    assert run("open('result.txt', 'w').write('remote'); open('new.txt', 'w').close();") == ""
    assert events == []
    assert [r for r in place.colab.requests[requests:] if "status.json" not in r.path] == []

    write(source, {"src/model.py": model.format(2)})
    assert run("print(size(), net.depth(), net.width, isinstance(net, Net))") == "2 2 2 True\n"
    assert events.told == "Sent 1 file (73 B) from project."

    events.clear()
    place.manager().run_cell("", project="mirror", source=source, listener=events)
    assert "the workspace has newer ones: result.txt" in events.told
    assert (place.workspace("mirror") / "result.txt").read_text() == "remote"
    assert (place.workspace("mirror") / "new.txt").exists()


def test_an_unchanged_input_is_not_sent_again_and_arrives_fresh(manager, place):
    data, code = bytearray(9 << 20), "first = data[0]; data[0] = 9"
    manager.run_cell(code, inputs={"data": data})
    before = uploads(place)
    assert manager.run_cell(code, inputs={"data": data}, outputs=["first"]).variables["first"] == 0
    assert uploads(place) == before
    data[0] = 1
    assert manager.run_cell(code, inputs={"data": data}, outputs=["first"]).variables["first"] == 1
    assert len(list((place.content() / "colab-persist" / "blobs").glob("in-*"))) == 1


def test_a_closing_slash_names_a_folder_that_need_not_exist(manager, place, tmp_path):
    write(tmp_path / "here", {"a": "1", "b": "2"})
    for name in "ab":
        manager.put(tmp_path / "here" / name, "made/")
        manager.get(f"made/{name}", f"{tmp_path}/back/")
    assert read(tmp_path / "here") == read(place.workspace() / "made") == read(tmp_path / "back")
    with pytest.raises(TransferError):
        manager.get("made/b", f"{tmp_path}/back/a/")
    assert (tmp_path / "back" / "a").read_text() == "1"


def test_a_slip_in_a_name_is_answered_with_what_there_is(manager, events):
    with pytest.raises(TransferError, match="Project 'default' has no 'absent'"):
        manager.get("absent")
    manager.stop(runtime="defualt", listener=events)
    assert events.told == "Runtime 'defualt' is not running. Still up: 'default'."


@pytest.mark.parametrize("name", ["数" * 81, "数" * 85, "🙂" * 63], ids=["81", "85", "emoji"])
def test_a_name_of_the_greatest_length_makes_every_trip(manager, tmp_path, name):
    write(tmp_path / "out", {name: "x"})
    manager.put(tmp_path / "out" / name, project="long")
    manager.get(name, f"{tmp_path}/back/", project="long")
    manager.save()
    manager.restore(project="long", to=tmp_path / name)
    assert (
        read(tmp_path / "out")[name] == read(tmp_path / "back")[name] == read(tmp_path / name)[name]
    )


def test_a_name_that_is_too_long_is_explained(manager, tmp_path):
    write(tmp_path, {"short": "x"})
    with pytest.raises(TransferError, match="too long"):
        manager.put(tmp_path / "short", "数" * 86)
