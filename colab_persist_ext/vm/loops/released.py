"""Goes on with loops that were cut off under the first format, which had nothing to check by.

A scope's folder had `run.json`, and snapshots. The newest of those has `trail`, a list of the loops
on the way to the saved turn, and the objects that were named to loop number n as the value "n".
"""

import ast
import hashlib
import json
import linecache
import shutil
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from types import CodeType
from typing import Any

from colab_persist_ext.vm.loops.folders import POSITION
from colab_persist_ext.vm.loops.generators import put_back_random
from colab_persist_ext.vm.loops.progress import Progress
from colab_persist_ext.vm.loops.runs import Run
from colab_persist_ext.vm.reduction import explain
from colab_persist_ext.vm.values import read_values
from colab_persist_ext.vm.values.sources import parse

_UNCHECKED = "an earlier release saved this loop, with only the objects that it was given"
_ahead: weakref.WeakKeyDictionary[Run, list["OldLoop"]] = weakref.WeakKeyDictionary()


class OldLoop:
    def __init__(self, folder: Path, number: int, fields: dict[str, Any]) -> None:
        self._folder, self._number, self._fields = folder, number, fields
        self.identity, self.turn = f"{fields['code']}-{fields['length']}", fields["turn"]
        self.checkpoint = folder / f"trainer-{number + 1}"
        self.progress: Progress
        self.state: Sequence[object] = ()
        self.passed: list[OldLoop] = []  # For the last loop, those before it in the same snapshot.

    def go_on(
        self, iterable: Any, state: Sequence[object], replay: Callable[[int], Iterator[Any]]
    ) -> Iterator[Any] | None:
        fields, items, self.state = self._fields, None, state
        if not fields["is_finished"]:
            if fields["had_workers"] and getattr(iterable, "_iterator", None) is None:
                iter(iterable)  # Starting them draws a random number, as it did in the first epoch.
            _put_back_generators(iterable, fields["random_at_start"])
            items = replay(self.turn)
        try:
            for loop in (*self.passed, self):  # The code between them has run on them again.
                loop._restore()
        except Exception as error:
            shutil.rmtree(self._folder)
            raise self.progress.failure(explain(error)) from error
        _put_back_generators(iterable, fields["random_at_turn"])
        if items:
            self.announce(f"`{fields['header']}` goes on at turn {self.turn + 1:,}.")
        return items

    def announce(self, text: str) -> None:
        self.progress.doubt(_UNCHECKED)
        self.progress.run.say(text)
        self.progress.run.say(f"not exact: {_UNCHECKED}.")

    def _restore(self) -> None:
        if self.state and (source := self._fields["kept_in"]):
            taken = read_values(self._folder / source, [str(self._number)])[str(self._number)]
            for live, saved in zip(self.state, taken, strict=True):
                if _put_back(live, saved) is not live:
                    raise TypeError(f"a {type(live).__name__} has another shape than it had")


def find(progress: Progress, code: CodeType, line: int, plan: str) -> OldLoop | None:
    """The saved loop that `resumable` was called for at this line, if it is the next one.

    `plan` is what followed the digest of its code in its identity, such as its length.
    """
    run = progress.run
    if run not in _ahead and not (progress.is_repeat or progress.outer):
        files = [scope / "run.json" for scope in run.cut_off_scopes]
        for file in filter(Path.exists, files):
            first = json.loads(file.read_bytes())
            if f"{first['code']}-{first['length']}" == _code_at(code, line) + plan:
                _ahead[run] = _take_over(run, file.parent, first["newest"])
                break
    if (ahead := _ahead.get(run)) and ahead[0].identity == _code_at(code, line) + plan:
        ahead[0].progress = progress
        return ahead.pop(0)
    return None


def _take_over(run: Run, old: Path, newest: str) -> list[OldLoop]:
    with run.capture_files.holding_state():
        run.folder.mkdir(parents=True, exist_ok=True)
        for entry in list(old.iterdir()):
            if not (entry / POSITION).exists():  # That is a loop which has been saved anew since.
                entry.rename(run.folder / entry.name)
    trail = read_values(run.folder / newest, ["trail"])["trail"]
    loops = [OldLoop(run.folder, number, fields) for number, fields in enumerate(trail)]
    loops[-1].passed = [
        loops[n] for n, fields in enumerate(trail[:-1]) if fields["kept_in"] == newest
    ]
    return loops


def _code_at(code: CodeType, line: int) -> str:
    """A digest of the `for` statement at this line, or else of the function or cell around it."""
    text, body = "".join(linecache.getlines(code.co_filename)), repr((code.co_code, code.co_names))
    with suppress(SyntaxError):
        for node in ast.walk(parse(text)) if text else ():  # Outermost first.
            if isinstance(node, ast.For) and node.lineno <= line <= (node.iter.end_lineno or 0):
                body = ast.unparse(node)
                break
            if isinstance(node, ast.Module) or (
                isinstance(node, ast.FunctionDef) and node.lineno <= line <= (node.end_lineno or 0)
            ):
                body = ast.unparse(node)
    return hashlib.sha256(body.encode()).hexdigest()[:16]


def _put_back(live: Any, taken: tuple[str, Any]) -> Any:
    """Returns `live`, or the saved value where that is no object which could be changed."""
    kind, saved = taken
    if kind == "object":
        if hasattr(live, "bit_generator"):
            live.bit_generator.state = saved[0]
        else:
            setter = next(
                n for n in ("load_state_dict", "set_state", "setstate") if hasattr(live, n)
            )
            getattr(live, setter)(saved[0])
        for name, gradient in saved[1].items():
            live.get_parameter(name).grad = gradient
        return live
    if kind == "list":
        old: Iterable[Any] = [*(live if isinstance(live, list) else ()), *[None] * len(saved)]
        saved = [_put_back(*pair) for pair in zip(old, saved, strict=False)]
    elif kind == "dict":
        known = live if isinstance(live, dict) else {}
        saved = {key: _put_back(known.get(key), item) for key, item in saved.items()}
    if isinstance(live, list) and isinstance(saved, list):
        live[:] = saved
    elif isinstance(live, dict | set) and isinstance(
        saved, dict if isinstance(live, dict) else set
    ):
        live.clear()
        live.update(saved)
    elif not (
        hasattr(live, "__setitem__") and hasattr(live, "shape") and live.shape == saved.shape
    ):
        return saved
    elif hasattr(live, "requires_grad"):
        live.detach().copy_(saved.detach())
        live.grad = saved.grad
    else:
        live[...] = saved
    return live


def _put_back_generators(iterable: object, states: dict[str, Any] | None) -> None:
    """Those of modules, and those that a DataLoader has of its own."""
    loader, states = getattr(iterable, "iterable", iterable), dict(states or {})
    for name, holder in {"loader": loader, "sampler": getattr(loader, "sampler", None)}.items():
        if (state := states.pop(name, None)) and (own := getattr(holder, "generator", None)):
            _put_back(own, state)
    put_back_random(states)
