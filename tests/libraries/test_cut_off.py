"""A library's own training loop is captured in the middle, and its objects work after a reclaim."""

import pytest

from tests.libraries.test_recipes import PRELUDE, RECIPES, STOP, _hub, require  # noqa: F401
from tests.session import saved
from tests.session.test_harmless_captures import unpaced
from tests.session.test_timed_variables import reclaim_during
from tests.support.sites import printed

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600), pytest.mark.usefixtures("_hub")]

# The Trainer has other settings while it writes our checkpoint, and here that takes a while.
SLOW_CHECKPOINTS = """
import threading, transformers
slow = {"__name__": "slow", "threading": threading}
exec("def wait(*_): threading.Event().wait(1.5)", slow)
transformers.Trainer._save_rng_state = slow.pop("wait"); del slow
"""


def cut_off(local, recipe, training, endless):
    """The manager, once the recipe's training has been captured twice and then reclaimed."""
    code = (RECIPES / f"{recipe}.txt").read_text().partition(STOP)[0]
    require(code)
    manager, times = local.manager(checkpoint_seconds=1, checkpoint_gib_per_hour=1000), set()
    manager.run_cell(unpaced() + PRELUDE + code[: code.index(training)])

    def is_captured():
        if "began" in saved.names(local):
            times.add(saved.manifest(local)["saved_at"])
        return len(times) > 1

    reclaim_during(local, manager, f"began = True\n{endless}", is_captured)
    return manager


def test_a_lightning_trainer_fits_on(local, events):
    fit = "trainer.fit(model, loader, loader)"
    manager = cut_off(local, "lightning", fit, f"trainer.fit_loop.max_epochs = 10**6; {fit}")
    code = f"""
step, before = trainer.global_step, digest(model.parameters())
assert step == trainer.optimizers[0].state[model.net[0].weight]["step"] > 0
trainer.fit_loop.max_epochs = trainer.current_epoch + 2
{fit}
assert trainer.global_step > step and digest(model.parameters()) != before
trainer.validate(model, loader)
"""
    manager.run_cell(code, listener=events)
    assert "trainer (it was in the middle of fit" in events.told
    assert "not restored" not in events.told


def test_a_mixed_precision_trainer_is_of_one_step_and_trains_again(local, events):
    endless = "arguments.max_steps, arguments.save_strategy = 10**6, 'no'; trainer.train()"
    manager = cut_off(local, "transformers", 'show("trained"', SLOW_CHECKPOINTS + endless)
    code = """
assert trainer.args is arguments
steps = {int(state["step"]) for state in trainer.optimizer.state.values()}
assert steps == {trainer.state.global_step} == {trainer.lr_scheduler.last_epoch} != {0}
before, arguments.max_steps = digest(model.parameters()), 2
trainer.train(); trainer.evaluate()
"""
    manager.run_cell(code, listener=events)
    print(events.told)
    assert printed(manager, "print(digest(model.parameters()) != before)") == "True\n"
    assert "Variables not restored" not in events.told
