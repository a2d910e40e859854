"""Values behave the same on another Python with other libraries, however they got there."""

import pytest

from tests.values.code_corpus import CODE
from tests.values.data_corpus import DATA

CORPUS = CODE | DATA
each_value = pytest.mark.parametrize(("cell", "probe"), CORPUS.values(), ids=CORPUS)


@each_value
def test_a_value_goes_there_and_comes_back(journey, cell, probe):
    sender, receiver = journey
    sender.run(cell)
    expected = sender[probe]

    sender.send(receiver, "x")
    assert receiver[probe] == expected

    receiver.send(sender.reset(), "x")
    assert sender[probe] == expected


@each_value
def test_a_value_survives_two_restores(journey, cell, probe, tmp_path):
    first, second = journey
    first.run(cell)
    expected = first[probe]

    for old, new in ((first, second), (second, first)):
        assert old.save(tmp_path).skipped == {}
        assert new.reset().load(tmp_path).skipped == {}
        assert new[probe] == expected


@pytest.mark.parametrize("case", [case for case, (cell, _) in CODE.items() if "class " in cell])
def test_classes_that_come_back_are_recognised(journey, case):
    sender, receiver = journey
    sender.run(CODE[case][0])
    sender.run("classes = [v for v in globals().values() if isinstance(v, type)] or [type(x[0])]")
    sender.send(receiver, "classes")
    sender.unpack("returned", receiver.pack("classes"))
    assert sender["[a.__name__ for a, b in zip(classes, returned) if a is not b]"] == []
