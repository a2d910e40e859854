"""Finds values that pickle but will not load, by loading them in a process that can do no harm."""

import io
import json
import os
import select
import signal
import sys
import time
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NoReturn

from colab_persist_ext.vm.reduction import Receiver
from colab_persist_ext.vm.values import tensors
from colab_persist_ext.vm.values.folder import VariablesFolder
from colab_persist_ext.vm.values.parts import by_path, texts_of
from colab_persist_ext.vm.values.sharing import Loader

_SECONDS = 3  # For one variable. A slower one may be merely large, so it gets no verdict.
_TOTAL_SECONDS = 10
_WITH_EFFECT = (
    "os.remove",
    "os.rename",
    "os.rmdir",
    "os.mkdir",
    "os.truncate",
    "os.system",
    "os.kill",
    "os.killpg",
    "os.fork",
    "os.exec",
    "os.posix_spawn",
    "subprocess.",
    "shutil.",
    "socket.",
    "sqlite3.connect",
)
_sound: set[str] = set()  # The file names of the records that have passed a trial.


def doubtful_variables(folder: Path, namespace: dict[str, Any]) -> dict[str, str]:
    """The variables and parts that fail a trial load, and why. The others may still fail."""
    store, doubts = VariablesFolder(folder), dict[str, str]()
    if (manifest := store.read_manifest()) is None:
        return {}
    section, deadline = manifest["variables"], time.monotonic() + _TOTAL_SECONDS
    numbers = {name: n for n, name in enumerate(section["names"]) if name in namespace}
    files = {name: section["records"][number]["file"] for name, number in numbers.items()}
    pending = [name for name, file in files.items() if file not in _sound]
    while pending and time.monotonic() < deadline:
        loader = store.loader(section, Receiver(dict(namespace), on_trial=True))
        verdicts = list(_try(loader, {name: numbers[name] for name in pending}, deadline))
        for name, found in zip(pending, verdicts, strict=False):
            doubts |= found
            if not found:
                _sound.add(files[name])
        del pending[: len(verdicts)]
    return doubts


def _try(loader: Loader, numbers: dict[str, int], deadline: float) -> Iterator[dict[str, str]]:
    """A verdict for each variable, up to the first that ends the process or takes too long."""
    outlet, inlet = os.pipe()
    # Python warns of a fork with threads. If the child hangs for that, the timeout ends it.
    with warnings.catch_warnings(action="ignore"):
        child = os.fork()
    if not child:
        _load_all(loader, numbers, inlet)
    os.close(inlet)
    try:
        with open(outlet, "rb", buffering=0) as verdicts:
            for name in numbers:
                wait = max(min(_SECONDS, deadline - time.monotonic()), 0)
                if not select.select([verdicts], [], [], wait)[0]:
                    yield {}
                    return
                if not (line := verdicts.readline()):
                    # CUDA cannot be used after a fork, and some of its users crash on that.
                    yield {} if _uses_cuda() else {name: "loading it ends the process"}
                    return
                yield json.loads(line)
    finally:
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)


def _load_all(loader: Loader, numbers: dict[str, int], verdicts: int) -> NoReturn:
    was_stopped = []

    def forbid_effects(event: str, arguments: tuple[Any, ...]) -> None:
        writes = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
        if writes or event.startswith(_WITH_EFFECT):
            was_stopped.append(event)
            raise PermissionError(event)

    try:
        sys.stdout = sys.stderr = io.StringIO()
        if torch := sys.modules.get("torch"):
            torch.set_num_threads(1)  # PyTorch's pool of threads does not survive a fork.
            vars(tensors)["_nearest_device"] = lambda kind, index: torch.device("cpu")
        sys.addaudithook(forbid_effects)
        for name, number in numbers.items():
            was_stopped.clear()
            found = _doubts_about(name, number, loader)
            fair = {path: why for path, why in found.items() if not (was_stopped or "CUDA" in why)}
            os.write(verdicts, json.dumps(fair).encode() + b"\n")
    finally:
        os._exit(0)


def _doubts_about(name: str, number: int, loader: Loader) -> dict[str, str]:
    receiver, loaded = loader.receiver, dict[str, Any]()
    receiver.placeholders.clear()
    receiver.caveats.clear()
    if failure := loader.bind_forgivingly({name: number}, loaded):
        return failure
    # A placeholder with no recipe was left out by the save, which has named it already.
    failed = {k: v for k, v in receiver.placeholders.items() if vars(v.about)["_recipe"]}
    return texts_of(by_path(failed | receiver.caveats, loaded))


def _uses_cuda() -> bool:
    return bool((cuda := sys.modules.get("torch.cuda")) and cuda.is_initialized())
