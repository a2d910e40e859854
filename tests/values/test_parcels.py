"""One variable at a time: what comes along, what is refused, and what it costs."""

import subprocess
import sys
import tracemalloc

import numpy as np
import pytest

from colab_persist_ext.errors import TransferError
from colab_persist_ext.vm.values import pack, unpack

POINT = """
from dataclasses import dataclass
import enum
class Unit(enum.Enum):
    M = 1
@dataclass
class Point:
    x: int = {default}
    unit: Unit = Unit.M
    made = 0
    def __post_init__(self):
        '''Indented
        documentation.'''
        Point.made += 1
"""


def write(parcel, path):
    path.write_bytes(b"".join(parcel.parts))
    return path


def test_a_function_lives_in_the_receivers_namespace(here, colab):
    here.run("rate = 2", "def f():\n  global seen\n  seen = rate\n  return 1 / rate")
    here.send(colab, "f")
    colab.run("rate = 4")
    assert colab["f(), seen"] == [0.25, 4]
    assert colab["__import__('inspect').getsource(f)"].startswith("def f():\n  global seen")


def test_globals_follow_the_sender_unless_the_receiver_bound_them(here, colab):
    here.run("own, edited, log = 1, 1, []", "def f(): log.append(0); return own, edited, len(log)")
    colab.run("own = 'remote'")
    here.send(colab, "f")
    assert colab["f()"] == ["remote", 1, 1]

    here.run("own = edited = 2")
    here.send(colab, "f")
    assert colab["f()"] == ["remote", 2, 2]


def test_an_edited_helper_takes_effect_after_a_restore(here, colab, twin, tmp_path):
    here.run("def helper(): return 1", "def f(): return helper()")
    here.send(colab, "helper", "f")
    colab.save(tmp_path)
    twin.load(tmp_path)
    here.run("def helper(): return 2")
    here.send(twin, "f")
    assert twin["f()"] == 2


def test_unpack_does_not_bind_the_name(here):
    here.run("step = 1", "def f(n): return n and f(n - step)")
    namespace = {}
    assert unpack(here.pack("f"), "f", namespace)(0) == 0
    assert namespace.keys() - {"__builtins__"} == {"step"}


def test_an_instance_joins_a_class_with_the_same_definition(journey):
    sender, receiver = journey
    receiver.run(POINT.format(default=0))
    sender.run(POINT.format(default=0), "p = Point(3)")
    sender.send(receiver, "p")
    assert receiver["type(p) is Point, p.unit is Unit.M, p == Point(3)"] == [True] * 3


def test_an_instance_keeps_its_own_class_when_the_definitions_differ(here, colab):
    colab.run(POINT.format(default=1))
    here.run(POINT.format(default=2), "p = Point()")
    here.send(colab, "p")
    assert colab["Point().x, type(p)().x"] == [1, 2]


def test_an_instance_made_remotely_comes_back_to_the_original_class(here, colab):
    here.run(POINT.format(default=0))
    here.send(colab, "Point")
    colab.run("p = Point(5)")
    colab.send(here, "p")
    assert here["type(p) is Point, p.x"] == [True, 5]


def test_bytecode_goes_only_to_the_same_python(here, twin, colab):
    here.run("exec('def made(): return 7')")
    here.send(twin, "made")
    assert twin["made()"] == 7
    with pytest.raises(TransferError, match="made cannot be loaded: the source of made"):
        colab.unpack("made", here.pack("made", here.python))
    for python in (None, colab.python):
        with pytest.raises(TransferError, match="made cannot be sent: the source of made"):
            here.pack("made", python)


def test_a_file_edited_since_it_ran_is_not_taken_for_the_source(here):
    script = here.folder / "script.py"
    script.write_text("def f(): return 1 + x\n")
    here.run("%run script.py")
    script.write_text("def f(): return 1 - x\n")
    with pytest.raises(TransferError, match="the source of f is not known"):
        here.pack("f")


def test_syntax_that_the_receiver_lacks_is_refused(here, colab):
    newest = max(here, colab, key=lambda notebook: notebook.python)
    newest.run("def first[T](items: list[T]) -> T: return items[0]")
    with pytest.raises(TransferError, match=r"first is not Python 3\.11"):
        newest.pack("first", (3, 11))
    newest.unpack("copy", newest.pack("first", (3, 13)))
    assert newest["copy([4])"] == 4


@pytest.mark.parametrize(
    ("cell", "cause"),
    [
        ("x = [open('kept', 'w')]", "an open file"),
        ("x = (n for n in [1])", "a running generator"),
        ("import threading\nlock = threading.Lock()\ndef x(): return lock", "it uses lock, and"),
    ],
)
def test_what_cannot_travel_is_named(here, cell, cause):
    here.run(cell)
    with pytest.raises(TransferError, match=f"variable x cannot be sent: {cause}"):
        here.pack("x")


def test_a_failed_arrival_leaves_the_namespace_alone(here, colab):
    here.run("import pathspec\nk = 1\ndef f(): return k, pathspec")
    with pytest.raises(TransferError, match="it uses pathspec, and the module pathspec is not"):
        here.send(colab, "f")
    assert colab["'k' in globals()"] is False


@pytest.mark.parametrize("kept", [0, 10, -1])
def test_a_cut_parcel_is_refused(tmp_path, kept):
    path = write(pack("x", np.ones(1000), None), tmp_path / "parcel")
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(TransferError, match="x cannot be loaded: its data is damaged"):
        unpack(path, "x", {})


def test_equal_values_give_equal_bytes_in_any_process(here, twin):
    cell = "import pandas as pd\nx = Point(), {*'abcdefgh'}, pd.DataFrame({'a': ['b']}), "
    here.run(POINT.format(default=0), cell + "['ab', 'ab']")
    twin.run("pass", POINT.format(default=0), cell + "['ab', ''.join('ab')]")
    assert here.pack("x").read_bytes() == twin.pack("x").read_bytes()
    before = twin.pack("x").read_bytes()
    twin.run("x[-1].append(0)")
    assert twin.pack("x").read_bytes() != before


@pytest.mark.parametrize("kind", ["array", "dates", "frame", "bytes"])
def test_large_buffers_are_not_copied(tmp_path, kind):
    array = np.arange(1 << 20)
    array.flags.writeable = False
    value = {
        "array": lambda: array,
        "dates": lambda: array.view("M8[s]"),
        "frame": lambda: pytest.importorskip("pandas").DataFrame({"a": array}),
        "bytes": array.tobytes,
    }[kind]()
    tracemalloc.start()
    try:
        parcel = pack("x", value, None)
        with (tmp_path / "parcel").open("wb") as file:
            file.writelines(parcel.parts)
        _, packing = tracemalloc.get_traced_memory()
        copy = unpack(tmp_path / "parcel", "x", {})
        _, unpacking = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert parcel.size == (tmp_path / "parcel").stat().st_size
    assert packing < array.nbytes * 0.1
    assert unpacking < array.nbytes * 1.1
    assert np.array_equal(copy, value)
    assert getattr(getattr(copy, "flags", None), "writeable", True)


def test_importing_loads_no_heavy_library():
    check = (
        "import sys, colab_persist_ext.vm.values, colab_persist_ext.vm.packages.pip\n"
        "print(*sys.modules.keys() & {'numpy', 'pandas', 'torch', 'IPython'})"
    )
    assert subprocess.check_output([sys.executable, "-c", check], text=True).strip() == ""
