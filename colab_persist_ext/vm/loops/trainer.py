"""A transformers Trainer as a resumable loop, by way of the Trainer's own checkpoints."""

import json
import shutil
import sys
from collections.abc import Callable, Iterator, Sized
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from colab_persist_ext.vm.loops import trail
from colab_persist_ext.vm.loops.loop import LoopSite

_OURS = {"save_only_model": False, "push_to_hub": False, "save_total_limit": None}


class ResumableTrainer:
    """Stands for the trainer. Nothing of ours is put into it, since it may be saved meanwhile."""

    def __init__(self, trainer: Any, site: LoopSite) -> None:
        self.__dict__.update(_trainer=trainer, _site=site)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._trainer, name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._trainer, name, value)

    def __reduce__(self) -> tuple[Any, ...]:
        return ResumableTrainer, (self._trainer, self._site)

    def train(self, resume_from_checkpoint: object = None, **options: Any) -> Any:
        trainer, run, args = self._trainer, trail.current(), self._trainer.args
        plan = args.max_steps, args.num_train_epochs, args.learning_rate, args.train_batch_size
        code = f"{self._site.code}-{plan}-{args.gradient_accumulation_steps}"
        data = trainer.train_dataset
        stop = trail.Stop(self._site.header, code, len(data) if isinstance(data, Sized) else None)
        saved = run.enter(stop)
        folder = run.folder / f"trainer-{len(run.stops)}"
        if saved and folder.exists():
            resume_from_checkpoint = str(folder)
            step = json.loads((folder / "trainer_state.json").read_bytes())["global_step"]
            trail.say(f"the trainer goes on after step {step:,}, as saved.")
            run.restore(saved, None, quietly=True)

        def after_step() -> None:
            step = trainer.state.global_step
            # The Trainer would take ours for the checkpoint of its best model.
            is_best = step == getattr(trainer.state, "best_global_step", None)
            if step != stop.turn and run.pace.is_due and not is_best:
                _save(trainer, run, folder)
            stop.turn = step

        with _after_each_step(trainer, after_step):
            result = trainer.train(resume_from_checkpoint, **options)
        stop.is_finished = True
        _save(trainer, run, folder)
        return result


@contextmanager
def _after_each_step(trainer: Any, action: Callable[[], None]) -> Iterator[None]:
    """A callback comes too early: evaluating follows it, and draws random numbers."""
    base: Any = sys.modules["transformers.trainer"].Trainer
    finish_step = base._maybe_log_save_evaluate

    def finish_step_and_act(self: Any, *args: Any, **kwargs: Any) -> None:
        finish_step(self, *args, **kwargs)
        if self is trainer:
            action()

    base._maybe_log_save_evaluate = finish_step_and_act
    try:
        yield
    finally:
        base._maybe_log_save_evaluate = finish_step


def _save(trainer: Any, run: trail.Trail, folder: Path) -> None:
    staging = run.desk.new_staging()
    ours = _OURS | {"output_dir": str(staging)}
    theirs = {name: getattr(trainer.args, name) for name in ours}
    best = trainer.state.best_model_checkpoint

    def write() -> None:
        vars(trainer.args).update(ours)
        try:
            trainer._save_checkpoint(trainer.model_wrapped, None)
        finally:
            vars(trainer.args).update(theirs)
            trainer.state.best_model_checkpoint = best

    def move_in() -> None:
        shutil.rmtree(folder, ignore_errors=True)
        next(staging.glob("checkpoint-*")).rename(folder)
        shutil.rmtree(staging)

    run.save(beside=(write, move_in))
