import pytest

from colab_persist_ext.checkpoints import Pacer
from colab_persist_ext.errors import InvalidRequestError

MIB, GIB = 1 << 20, 1 << 30


def test_small_saves_keep_the_base_interval():
    pacer = Pacer(60, 4 * GIB)
    for minute in range(100):
        pacer.record(50 * MIB, 60 * minute)
        assert pacer.interval == 60
    pacer.base = 120
    assert pacer.interval == 120


@pytest.mark.parametrize("size", [100 * MIB, GIB, 10 * GIB])
def test_a_file_rewritten_all_day_stays_inside_the_budget(size):
    pacer, now, written = Pacer(60, 4 * GIB), 0.0, 0
    while now < 24 * 3600:
        pacer.record(size, now)
        written += size
        now += pacer.interval
    assert written == pytest.approx(4 * GIB * now / 3600, abs=size)


def test_the_interval_returns_once_the_debt_is_paid():
    pacer = Pacer(60, 4 * GIB)
    pacer.record(GIB, 0)
    assert pacer.interval == 900
    pacer.record(0, 300)
    assert pacer.interval == 600
    pacer.record(MIB, 900)
    assert pacer.interval == 60


def test_one_huge_save_delays_the_next_by_an_hour_at_most():
    pacer = Pacer(60, 4 * GIB)
    pacer.record(40 * GIB, 0)
    assert pacer.interval == 3600


def test_the_budget_must_be_positive():
    with pytest.raises(InvalidRequestError, match="positive"):
        Pacer(60, 0)


def test_an_allowance_below_the_budget_stretches_the_wait_under_way():
    pacer = Pacer(60, 4 * GIB)
    pacer.record(GIB, 0)
    pacer.allowance = GIB / 2
    assert pacer.interval == 7200
    pacer.allowance = 8 * GIB
    assert pacer.interval == 900
