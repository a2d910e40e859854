"""Lightning: a module stays with its Trainer, and a `fit` that was cut off can go on."""

import inspect
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from colab_persist_ext.vm.libraries.library import Contents, Library, Training
from colab_persist_ext.vm.libraries.torch import weight_bytes
from colab_persist_ext.vm.reduction import Reduction, Routine, Sender, loaded, with_state

_PACKAGES = ("lightning.pytorch", "pytorch_lightning")
_MID_FIT = Routine("it was in the middle of fit, and the next fit begins that epoch again")


def _reduce(value: Any, sender: Sender) -> Reduction | None:
    def is_a(module: str, name: str) -> bool:
        return any(issubclass(type(value), loaded(f"{p}{module}", name)) for p in _PACKAGES)

    if not sender.is_save:
        return None
    if is_a("", "LightningModule") and type(value).__getstate__.__module__.startswith(_PACKAGES):
        return with_state(value, dict(vars(value)))
    if is_a("", "Trainer") and value.state.status == "running":
        sender.warn(value, _MID_FIT)
    if is_a(".loops.loop", "_Loop") and vars(value).get("_data_fetcher"):
        # These hold running iterators, and are made anew when they are missing.
        return with_state(value, vars(value) | {"_data_fetcher": None, "_combined_loader": None})
    return None


def _contents(value: Any) -> Contents | None:
    """A Trainer's state is for its own checkpoints, and a module leads to its Trainer."""
    is_trainer = any(isinstance(value, loaded(package, "Trainer")) for package in _PACKAGES)
    return Contents(is_outside=True) if is_trainer else None


def _fit(
    training: Training, fit: Callable[..., Any], trainer: Any, *args: Any, **kwargs: Any
) -> Any:
    call = inspect.signature(fit).bind(trainer, *args, **kwargs)
    model = call.arguments["model"]
    if trainer.num_devices > 1 or not hasattr(model, "parameters"):
        return fit(*call.args, **call.kwargs)
    loaders = [call.arguments.get(name) for name in ("train_dataloaders", "val_dataloaders")]
    limits = trainer.max_epochs, trainer.max_steps, trainer.accumulate_grad_batches
    saved = training.begin(
        (type(model).__name__, limits, trainer.gradient_clip_val, sorted(model.hparams)),
        (dict(model.hparams), [*model.parameters()]),
        weight_bytes(model.parameters()),
        {"its data": [getattr(loader, "dataset", None) for loader in loaders]},
    )
    if saved:
        call.arguments["ckpt_path"] = saved.checkpoint
        if "weights_only" in call.signature.parameters:
            call.arguments["weights_only"] = False
    package = next(
        package for package in _PACKAGES if isinstance(trainer, loaded(package, "Trainer"))
    )
    ours = _callback(sys.modules[package].Callback, training, is_resumed=bool(saved))
    trainer.callbacks.insert(0, ours)
    try:
        return fit(*call.args, **call.kwargs)
    finally:
        trainer.callbacks[:] = [other for other in trainer.callbacks if other is not ours]


def _callback(base: Any, training: Training, is_resumed: bool) -> Any:
    class GoingOn(base):  # type: ignore[misc]
        """It saves as an epoch starts, since Lightning cannot go on in the middle of a loader."""

        is_writing, is_resuming = False, is_resumed
        shown: Mapping[str, float] = {}

        def __reduce__(self) -> Reduction:
            return base, ()

        def on_train_epoch_start(self, trainer: Any, module: Any) -> None:
            done, loop = trainer.current_epoch, trainer.fit_loop
            total = f" of {trainer.max_epochs:,}" if (trainer.max_epochs or 0) > 0 else ""
            training.reach(
                done,
                f"the start of epoch {done + 1:,}{total}",
                lambda: _left_out(trainer, module),
                lambda file: self.write(trainer, file),
            )
            if self.is_resuming:  # From here on it is an ordinary epoch, with a shuffle of its own.
                self.is_resuming = False
                for each in (loop, loop.epoch_loop, loop.epoch_loop.val_loop):
                    each.on_iteration_done()
            self.show(trainer, done + 1)

        def on_train_batch_start(self, trainer: Any, module: Any, batch: Any, *_: Any) -> None:
            training.observe(batch)
            # Reading a number waits for the device, as Lightning's own logging does at these steps.
            if trainer.global_step % max(trainer.log_every_n_steps, 1) == 0:
                self.show(trainer, trainer.current_epoch + 1)

        def on_train_end(self, trainer: Any, module: Any) -> None:
            self.show(trainer, trainer.current_epoch)

        def show(self, trainer: Any, epoch: int) -> None:
            """Lightning keeps only the latest of each number, so one that is the same is old."""
            # The public `callback_metrics` would compute an epoch's metrics ahead of their time.
            metrics = getattr(trainer._logger_connector, "_callback_metrics", {}).items()
            now = {name: each.item() for name, each in metrics if _is_one_number(each)}
            new = {name: number for name, number in now.items() if number != self.shown.get(name)}
            self.shown = now
            training.log("step", trainer.global_step, new)
            total = f" of {trainer.max_epochs:,}" if (trainer.max_epochs or 0) > 0 else ""
            training.show(f"epoch {epoch:,}{total}, step {trainer.global_step:,}")

        def write(self, trainer: Any, file: Path) -> None:
            file.parent.mkdir(parents=True, exist_ok=True)
            self.is_writing = True
            try:
                trainer.save_checkpoint(file, weights_only=False)
            finally:
                self.is_writing = False

        def on_save_checkpoint(self, trainer: Any, module: Any, checkpoint: Any) -> None:
            if self.is_writing:  # As if it had been made just before this epoch was counted.
                for counts in checkpoint["loops"]["fit_loop"]["epoch_progress"].values():
                    counts["ready"] = counts["started"]

    return GoingOn()


def _is_one_number(metric: Any) -> bool:
    return isinstance(metric, loaded("torch", "Tensor")) and metric.numel() == 1


def _left_out(trainer: Any, module: Any) -> tuple[dict[str, object], list[object]]:
    """What its checkpoints lack: plain attributes, and the generators of loaders."""
    theirs = [each for each in trainer.callbacks if type(each).__module__.startswith(_PACKAGES)]
    others = [each for each in trainer.callbacks if each not in theirs]
    callbacks = [each for each in others if type(each).__module__ != __name__]
    data = trainer.train_dataloader, trainer.val_dataloaders
    schedulers = (config.scheduler for config in trainer.lr_scheduler_configs)
    held = [trainer, *theirs, *trainer.optimizers, *schedulers, *module.parameters()]
    return {"its model": module, "its callbacks": callbacks, "its data": data}, held


LIBRARY = Library(reduce=_reduce, contents=_contents, train=_fit)
