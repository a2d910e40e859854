"""Turns a grid into trials, and names a sweep by its code, before anything is rented."""

import hashlib
import itertools
import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from colab_persist_ext.errors import InvalidRequestError
from colab_persist_ext.manager.arguments import is_notebook
from colab_persist_ext.manager.jobs.notebook_file import NotebookJob
from colab_persist_ext.manager.jobs.starting import Script
from colab_persist_ext.manager.transfers.source import SourceFolder
from colab_persist_ext.manager.transfers.work import Order
from colab_persist_ext.protocol.records import TrialPlan

MAX_TRIALS = 256
_MAX_SENT_BYTES = 16 << 20


class Grid:
    """`key` stays the same for as long as the script, its arguments and `source`'s modules do."""

    def __init__(self, order: Order, source: SourceFolder | None) -> None:
        path, arguments, grid = Path(order.script), order.arguments, order.grid
        combinations = [dict(zip(grid, v, strict=True)) for v in itertools.product(*grid.values())]
        self.script = Script(path, arguments)
        if is_notebook(path):
            if arguments:
                raise InvalidRequestError("A notebook takes no arguments. Put them in the grid.")
            code = repr(NotebookJob(path, {}, None).plan.codes).encode()
            if len(code) * len(combinations) > _MAX_SENT_BYTES:
                raise InvalidRequestError(
                    "The trials' cells come to over 16 MiB. Move code to a module."
                )
            self.trials = tuple(_notebook_trial(path, c) for c in combinations)
        else:
            code = path.read_bytes()
            self.trials = tuple(TrialPlan(_name(c), c, _as_arguments(c)) for c in combinations)
        digest = hashlib.sha256(code + ascii(list(arguments)).encode())
        for module in sorted(
            name for name in (source.entries if source else ()) if name.endswith(".py")
        ):
            assert source is not None
            digest.update((source.root / module).read_bytes())
        self.key = digest.hexdigest()[:8]


def texts_of(grid: Mapping[str, Sequence[object]]) -> dict[str, list[str]]:
    """The grid, checked, with each parameter's values as distinct strings."""
    for name, values in grid.items():
        if not re.fullmatch(r"[A-Za-z_][\w.-]*", name):
            raise InvalidRequestError(
                f"{name!r} cannot name a parameter. Write it as in lr=1e-3,1e-4."
            )
        if isinstance(values, str) or not values:
            raise InvalidRequestError(f"Give {name} a list of values.")
    count = math.prod(map(len, grid.values()))
    if not grid or count > MAX_TRIALS:
        raise InvalidRequestError(
            f"A sweep takes 1 to {MAX_TRIALS} combinations, not {count * bool(grid):,}."
        )
    texts = [list(dict.fromkeys(map(str, values))) for values in grid.values()]
    if any("\0" in text for values in texts for text in values):
        raise InvalidRequestError("A value in the grid holds a NUL. Take it out.")
    return dict(zip(grid, texts, strict=True))


def _notebook_trial(path: Path, parameters: dict[str, str]) -> TrialPlan:
    job = NotebookJob(path, parameters, None)
    return TrialPlan(_name(parameters), parameters, codes=job.plan.codes, may_fail=job.may_fail)


def _as_arguments(parameters: dict[str, str]) -> tuple[str, ...]:
    """argparse would take a value such as -1e-3 for an option, unless `=` joins it to its name."""
    return tuple(
        word
        for name, value in parameters.items()
        for word in ([f"--{name}={value}"] if value.startswith("-") else [f"--{name}", value])
    )


def _name(parameters: dict[str, str]) -> str:
    words = "_".join(f"{name}={value}" for name, value in sorted(parameters.items()))
    checksum = hashlib.sha256(ascii(sorted(parameters.items())).encode()).hexdigest()[:6]
    return f"{re.sub(r'[^A-Za-z0-9=._-]', '-', words)[:60]}-{checksum}"
