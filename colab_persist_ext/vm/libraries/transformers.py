"""transformers: what a Trainer's callbacks hold only while it trains, and how `train` goes on."""

import copy
import functools
import re
import sys
import weakref
from collections.abc import Callable, Sized
from pathlib import Path
from typing import Any

from colab_persist_ext.vm.libraries.library import Library, Training
from colab_persist_ext.vm.libraries.torch import weight_bytes
from colab_persist_ext.vm.reduction import Reduction, Sender, loaded, with_state

_INTEGRATIONS = "transformers.integrations.integration_utils"
# Each callback sets itself up anew at the next `train` if it finds its attributes like this.
_AT_REST: dict[tuple[str, str], dict[str, object]] = {
    (_INTEGRATIONS, "TensorBoardCallback"): {"tb_writer": None},
    (_INTEGRATIONS, "WandbCallback"): {"_initialized": False},
    ("transformers.trainer_callback", "ProgressCallback"): {
        "training_bar": None,
        "prediction_bar": None,
    },
}
_FOR_OUR_CHECKPOINTS = {
    "save_only_model": False,
    "push_to_hub": False,
    "save_total_limit": None,
    "save_strategy": "no",  # Or the Trainer may take ours for the checkpoint of its best model.
}
_OWN, _LOGGED = "transformers.", "_globalstep_last_logged"
_NO_CURVES = re.compile(r"epoch|step|train_loss|(total|num)_.*|.*_(runtime|per_second|time)")
_fetchers: weakref.WeakKeyDictionary[Any, Callable[..., Any]] = weakref.WeakKeyDictionary()


def _reduce(value: Any, sender: Sender) -> Reduction | None:
    for callback, attributes in _AT_REST.items():
        if issubclass(type(value), loaded(*callback)):
            return with_state(value, vars(value) | attributes)
    return None


def _train(
    training: Training,
    train: Callable[..., Any],
    trainer: Any,
    resume_from_checkpoint: object = None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    is_search = (args[0] if args else kwargs.get("trial")) is not None
    if is_search or not hasattr(trainer, "get_batch_samples"):
        return train(trainer, resume_from_checkpoint, *args, **kwargs)
    settings, data, weights = trainer.args, trainer.train_dataset, [*trainer.model.parameters()]
    numbers = {name: n for name, n in vars(settings).items() if type(n) in (int, float)}
    plan = [item for item in sorted(numbers.items()) if not item[0].startswith("_")]
    old = (settings.max_steps, settings.num_train_epochs, settings.learning_rate)
    old_plan = f"-{(*old, settings.train_batch_size)}-{settings.gradient_accumulation_steps}"
    trained = [weight for weight in weights if weight.requires_grad]
    saved = training.begin(
        (plan, str(settings.optim), str(settings.lr_scheduler_type), [w.shape for w in trained]),
        trained,
        weight_bytes(trained if hasattr(trainer.model, "peft_config") else weights),
        {"its data": data, "its frozen part": [w for w in weights if not w.requires_grad]},
        lambda: f"{old_plan}-{len(data) if isinstance(data, Sized) else None}",
    )
    unrestored = dict(saved.notes) if saved else {}
    shown = 0  # How many entries of its log.

    def show(step: int) -> None:
        nonlocal shown
        for entry in trainer.state.log_history[shown:]:
            numbers = {k: v for k, v in entry.items() if not _NO_CURVES.fullmatch(str(k))}
            training.log("step", entry.get("step", 0), numbers)
        shown = len(trainer.state.log_history)
        training.show(f"step {step:,} of {trainer.state.max_steps:,}")

    def fetch(own: Callable[[], Any]) -> Any:
        """Here the last step is over, with its evaluation. No callback is called at that point."""
        state, is_first = trainer.state, bool(unrestored)
        if is_first:
            trainer._tr_loss += unrestored.pop("loss")
            vars(trainer).update(unrestored, _globalstep_last_logged=int(unrestored[_LOGGED]))
            unrestored.clear()
        training.reach(
            state.global_step,
            f"step {state.global_step + 1:,} of {state.max_steps:,}",
            lambda: ({"its callbacks": _callbacks_with_state(trainer)}, [trainer, trainer.model]),
            functools.partial(_write_checkpoint, trainer),
            lambda: _unsaved_numbers(trainer),
        )
        show(state.global_step + 1)
        batches = own()
        if saved and is_first and state.epoch % 1:  # In mid-epoch, the Trainer does this next.
            trainer._load_rng_state(str(saved.checkpoint))
        training.observe(batches[0])
        return batches

    owners = (kind for kind in type(trainer).__mro__ if kind.__module__ != "__main__")
    _wrap_fetching(next(kind for kind in owners if "get_batch_samples" in vars(kind)))
    _fetchers[trainer] = fetch
    try:
        start = str(saved.checkpoint) if saved else resume_from_checkpoint
        result = train(trainer, start, *args, **kwargs)
        show(trainer.state.global_step)
        return result
    finally:
        _fetchers.pop(trainer, None)


@functools.cache
def _wrap_fetching(kind: Any) -> None:
    """On the class, since anything on the trainer itself would be saved with the variables."""
    own = kind.get_batch_samples

    @functools.wraps(own)
    def get_batch_samples(self: Any, *args: Any, **kwargs: Any) -> Any:
        call = functools.partial(own, self, *args, **kwargs)
        return _fetchers[self](call) if self in _fetchers else call()

    kind.get_batch_samples = get_batch_samples


def _callbacks_with_state(trainer: Any) -> list[Any]:
    """Its other callbacks only report."""
    exportable = sys.modules["transformers.trainer_callback"].ExportableState
    return [
        callback
        for callback in trainer.callback_handler.callbacks
        if isinstance(callback, exportable) or not type(callback).__module__.startswith(_OWN)
    ]


def _unsaved_numbers(trainer: Any) -> dict[str, float]:
    """Without them, the losses that it reports would differ."""
    if not hasattr(trainer, "_tr_loss"):
        return {}
    names = _LOGGED, "_total_loss_scalar", "current_flos"
    return {"loss": trainer._tr_loss.item(), **{name: getattr(trainer, name) for name in names}}


def _write_checkpoint(trainer: Any, folder: Path) -> None:
    """Asking for it through `control` would put it among the user's, and rotate those."""
    own = {name: getattr(trainer, name) for name in ("args", "state", "current_flos")}
    trainer.current_flos = 0
    trainer.args, trainer.state = copy.copy(trainer.args), copy.deepcopy(trainer.state)
    vars(trainer.args).update(_FOR_OUR_CHECKPOINTS, output_dir=str(folder.with_name("output")))
    try:
        trainer._save_checkpoint(trainer.model_wrapped, None)
    finally:
        vars(trainer).update(own)
    next(folder.with_name("output").glob("checkpoint-*")).rename(folder)


LIBRARY = Library(reduce=_reduce, train=_train)
