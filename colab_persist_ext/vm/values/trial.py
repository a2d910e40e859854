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

from colab_persist_ext.vm.values import tensors
from colab_persist_ext.vm.values.folder import VariablesFolder
from colab_persist_ext.vm.values.reduction import explain
from colab_persist_ext.vm.values.sharing import Loader

_SECONDS = 3  # For one variable. One that takes longer may be merely large, and is given up.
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
_sound: set[str] = set()  # The records that have loaded.


def doubtful_variables(folder: Path, namespace: dict[str, Any]) -> dict[str, str]:
    """Those in `folder` that are seen to fail, and how. Silence about one proves nothing."""
    store, doubts = VariablesFolder(folder), {}
    if (manifest := store.read_manifest()) is None:
        return {}
    section, deadline = manifest["variables"], time.monotonic() + _TOTAL_SECONDS
    files = {
        n: section["records"][n]["file"]
        for n, name in enumerate(section["names"])
        if name in namespace
    }
    pending = [number for number, file in files.items() if file not in _sound]
    while pending and time.monotonic() < deadline:
        verdicts = list(
            _try(store.loader(section, dict(namespace), on_trial=True), pending, deadline)
        )
        for number, doubt in zip(pending, verdicts, strict=False):
            if doubt:
                doubts[section["names"][number]] = doubt
            else:
                _sound.add(files[number])
        del pending[: len(verdicts)]
    return doubts


def _try(loader: Loader, numbers: list[int], deadline: float) -> Iterator[str]:
    """A verdict for each variable, up to the first that ends the process or takes too long."""
    outlet, inlet = os.pipe()
    with warnings.catch_warnings(action="ignore"):  # Of other threads, for which there is a limit.
        child = os.fork()
    if not child:
        _load_all(loader, numbers, inlet)
    os.close(inlet)
    try:
        with open(outlet, "rb", buffering=0) as verdicts:
            for _ in numbers:
                wait = max(min(_SECONDS, deadline - time.monotonic()), 0)
                if not select.select([verdicts], [], [], wait)[0]:
                    yield ""
                    return
                if not (line := verdicts.readline()):
                    # CUDA cannot be used after a fork, and some of its users crash on that.
                    yield "" if _uses_cuda() else "loading it ends the process"
                    return
                yield json.loads(line)
    finally:
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)


def _load_all(loader: Loader, numbers: list[int], verdicts: int) -> NoReturn:
    was_stopped = []

    def forbid_effects(event: str, arguments: tuple[Any, ...]) -> None:
        writes = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
        if writes or event.startswith(_WITH_EFFECT):
            was_stopped.append(event)
            raise PermissionError(event)

    try:
        sys.stdout = sys.stderr = io.StringIO()
        if torch := sys.modules.get("torch"):
            torch.set_num_threads(1)  # Its pool of threads did not come along.
            vars(tensors)["_nearest_device"] = lambda kind, index: torch.device("cpu")
        sys.addaudithook(forbid_effects)
        for number in numbers:
            doubt = ""
            was_stopped.clear()
            try:
                loader.value(number)
            except BaseException as error:
                doubt = explain(error)
            is_fair = not (was_stopped or "CUDA" in doubt)
            os.write(verdicts, json.dumps(doubt * is_fair).encode() + b"\n")
    finally:
        os._exit(0)


def _uses_cuda() -> bool:
    return bool((cuda := sys.modules.get("torch.cuda")) and cuda.is_initialized())
