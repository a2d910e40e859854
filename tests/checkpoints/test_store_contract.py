"""What every store must do. To add one, give it a fixture and name that in `STORES`."""

import io
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from colab_persist_ext.checkpoints import FolderStore, MissingObjectError, Repository, Workspace
from tests.checkpoints.trees import MIB, noise, picture, write

STORES = ["folder_store"]


@pytest.fixture
def folder_store(tmp_path):
    return FolderStore(tmp_path / "store")


@pytest.fixture(params=STORES)
def store(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def limit_room(tmp_path):
    """Gives the store's medium a known room, and returns that."""
    return lambda: shutil.disk_usage(tmp_path).free


def put(store, key, data=b"0123456789"):
    store.write(key, io.BytesIO(data))


def test_a_new_store_lists_nothing(store):
    assert store.list("demo") == {}


@pytest.mark.parametrize("size", [0, 1, 6 * MIB + 1])
def test_an_object_comes_back_whole(store, size):
    data = noise(size)
    put(store, "demo/packs/a/one.pack", data)
    assert store.read("demo/packs/a/one.pack") == data
    assert store.list("demo") == {"demo/packs/a/one.pack": size}


@pytest.mark.parametrize(
    ("offset", "length", "expected"),
    [(0, 3, b"012"), (4, 2, b"45"), (7, None, b"789"), (8, 50, b"89"), (10, 1, b""), (99, 1, b"")],
)
def test_a_range_is_cut_short_only_by_the_end(store, offset, length, expected):
    put(store, "demo/digits")
    assert store.read("demo/digits", offset, length) == expected


def test_a_listing_covers_one_folder_at_any_depth(store):
    for key in ("demo/a", "demo/b/c/d", "demo2/a", "other/demo/a"):
        put(store, key)
    assert store.list("demo") == {"demo/a": 10, "demo/b/c/d": 10}
    assert store.list("demo/b") == {"demo/b/c/d": 10}


def test_a_missing_object_has_its_own_error(store):
    with pytest.raises(MissingObjectError):
        store.read("demo/absent")


def test_deleting_twice_removes_just_that_object(store):
    put(store, "demo/a")
    put(store, "demo/b")
    store.delete("demo/a")
    store.delete("demo/a")
    assert store.list("demo") == {"demo/b": 10}
    with pytest.raises(MissingObjectError):
        store.read("demo/a")


def test_threads_can_write_into_one_new_folder(store):
    objects = {f"demo/packs/a/{index}": noise(1000, index) for index in range(12)}
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda key: put(store, key, objects[key]), objects))
        assert list(pool.map(store.read, objects)) == list(objects.values())
    assert store.list("demo").keys() == objects.keys()


def test_the_engine_runs_on_it(store, tmp_path):
    write(tmp_path / "root", {"a.txt": "text", "model/weights.bin": noise(2 * MIB)})
    repository = Repository(store, "demo")
    Workspace(repository, tmp_path / "root", None, tmp_path / "cache").save("timed")
    repository.restore("latest", tmp_path / "copy")
    assert picture(tmp_path / "copy") == picture(tmp_path / "root")
    assert repository.verify().damaged == ()


def test_free_space_is_what_the_medium_has(store, limit_room):
    room = limit_room()
    assert store.free_space() == pytest.approx(room, rel=0.05)
