"""A short run of the state machine. `python -m tests.promises 200` is the long one."""

import pytest

from tests.promises.machine import play
from tests.promises.referee import Referee
from tests.promises.schedule import STEPS

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("seed", [0, 5])
def test_the_promises_hold_after_every_step(seed, tmp_path):
    assert play(seed, tmp_path)["steps"] > STEPS


def test_the_referee_notices_a_second_run_and_an_unsaved_release(cloud, tmp_path):
    referee, manager = Referee(cloud.colab, cloud.home, tmp_path / "testimony"), cloud.manager()
    _, code = referee.new_cell()
    manager.run_cell(code)
    referee.check(())

    manager.run_cell(code)
    with pytest.raises(AssertionError, match="7: a cell ran twice"):
        referee.check(())
    manager.stop(discard=True)
    with pytest.raises(AssertionError, match="1: saved or released work is not on Drive"):
        referee.check(())
