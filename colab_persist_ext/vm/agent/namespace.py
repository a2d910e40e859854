"""Moves variables in and out of a project's kernel: to the client, and to the checkpoint."""

import functools
import os
import re
import time
import warnings
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

from colab_persist_ext.advice import Advice, remedy
from colab_persist_ext.base import logs
from colab_persist_ext.base.logs import logged
from colab_persist_ext.errors import TransferError
from colab_persist_ext.events import format_names
from colab_persist_ext.protocol import blobs
from colab_persist_ext.protocol.layout import Layout
from colab_persist_ext.protocol.records import Blob, CellRequest, Policy, Variables, output_lease
from colab_persist_ext.protocol.terms import Terms
from colab_persist_ext.vm.agent.session import KernelSession
from colab_persist_ext.vm.agent.threads import OtherThreads
from colab_persist_ext.vm.agent.unloaded import Unloaded
from colab_persist_ext.vm.capture_thread import CaptureRunner
from colab_persist_ext.vm.captures import CaptureFiles
from colab_persist_ext.vm.guards import SupervisedGuard
from colab_persist_ext.vm.loops.generators import put_back_random, take_random
from colab_persist_ext.vm.reduction import Guard
from colab_persist_ext.vm.values import (
    Snapshot,
    load_namespace,
    over_the_limit,
    pack,
    unpack,
    user_variables,
)
from colab_persist_ext.vm.values.namespace import LOCALS, SALVAGE
from colab_persist_ext.vm.values.placeholders import Placeholder
from colab_persist_ext.vm.values.trial import doubtful_variables

_SIZING_SECONDS = 0.25


class Namespace:
    def __init__(self, shell: Any, layout: Layout, project: str, session: KernelSession) -> None:
        self._shell, self._layout, self.session = shell, layout, session
        self._blobs = layout.blobs
        self._folder = layout.variables(project)
        self._name_file = layout.variable_in_hand(project)
        self._capture_files = CaptureFiles(layout, project)
        self._runner, self._threads = CaptureRunner(), OtherThreads()
        self._oversize: set[str] = set()
        self._sizing_seconds = 0.0
        self._stored: set[str] | None = None  # What is on disk whole, unless a cell has run since.
        self.unloaded = Unloaded(shell)
        # Libraries warn of their own deprecated parts as we load them, and blame our lines.
        warnings.filterwarnings("ignore", category=FutureWarning, module=r"colab_persist_ext\.")

    @property
    def variables(self) -> dict[str, Any]:
        return cast(dict[str, Any], self._shell.user_ns)

    @property
    def policy(self) -> Policy:
        return Terms(self._layout.setup).policy

    def receive(self, cell: CellRequest) -> None:
        self._stored = None
        sources: dict[str, Path | bytes] = {
            n: self._blobs / blob for n, blob in cell.inputs.items()
        }
        sources |= {name: blobs.inline_data(blob) for name, blob in cell.small_inputs.items()}
        for name, source in sources.items():
            self.variables[name] = unpack(source, name, self.variables)

    def send(self, cell: CellRequest) -> dict[str, Blob]:
        if missing := [name for name in cell.outputs if name not in self._shell.user_ns]:
            raise TransferError(
                f"The cell ran, but defined no {', '.join(map(repr, missing))}, so nothing was "
                "fetched.",
                remedy("Correct the names in {}. An empty cell can fetch them.", outputs=None),
            )
        return {name: self._write(name, cell) for name in cell.outputs}

    def capture(
        self, running_locals: Mapping[str, object] | None, stood_still: Callable[[], bool]
    ) -> Snapshot | BaseException:
        """Take a capture. `stood_still` says whether the cell has stayed paused throughout."""
        work = functools.partial(self._snapshot, running_locals, stood_still, True)
        return self._runner.take(work, self.policy.variable_seconds)

    def save(self) -> Variables:
        self.session.note_thread()
        with SupervisedGuard(self._name_file, self.policy.variable_seconds, {}) as watch:
            snapshot = self._snapshot(None, lambda: True, False, watch.guard)
        self._runner.hung = watch.refused
        with self._capture_files.holding_state():
            snapshot.commit()
        doubtful = {}
        with logged(OSError), self._shell.builtin_trap:
            doubtful = doubtful_variables(self._folder, self.variables)
        saved = Variables(**vars(snapshot.report), doubtful=doubtful)
        self._stored = _whole(saved)
        return saved

    def roll_back(self, seconds: float, refused: Mapping[str, str]) -> Variables:
        """Load in place of the present session, and keep only what no checkpoint could give back.

        A later variable that stayed might refer to a discarded one, as an optimizer to its model.
        """
        if not self.policy.save_variables:
            return Variables()
        if self._stored is not None:
            self.session.start_over()
            for name in self._stored:
                self.variables.pop(name, None)
        unsaved = list(user_variables(self._shell))
        loaded = self.load(seconds, refused)
        kept = [name for name in unsaved if name not in loaded.names]
        return replace(
            loaded,
            skipped={name: why for name, why in loaded.skipped.items() if name not in kept},
            kept=(*kept, *self.session.not_as_restored()),
            overwritten=tuple(name for name in unsaved if name in loaded.names),
        )

    def load(self, seconds: float, refused: Mapping[str, str]) -> Variables:
        if not self.policy.save_variables:
            return Variables()
        self.session.restored.clear()
        unloaded: dict[str, Placeholder | None] = {}
        # Libraries look for `get_ipython` as they are imported, and else assume a terminal.
        with self._shell.builtin_trap, SupervisedGuard(self._name_file, seconds, refused) as watch:
            report = load_namespace(
                self._shell,
                self._folder,
                watch.guard,
                self.session.apply,
                unloaded.__setitem__,
            )
        self.unloaded.remember(unloaded)
        self._stored = {*report.names, LOCALS, SALVAGE}
        return Variables(**vars(report), settings=tuple(self.session.restored))

    def warn_of_size(self, cell_seconds: float) -> tuple[str, ...]:
        """Name the variables that a cell has put over the limit, if there is one."""
        policy, began = self.policy, time.monotonic()
        is_affordable = self._sizing_seconds < max(_SIZING_SECONDS, cell_seconds / 10)
        if not (policy.save_variables and policy.max_variables_gib and is_affordable):
            return ()
        with SupervisedGuard(self._name_file, policy.variable_seconds, self._runner.hung) as watch:
            found = over_the_limit(self._shell, self._capture_files.limits(), watch.guard)
        new, self._oversize = sorted(found.keys() - self._oversize), set(found)
        self._sizing_seconds = time.monotonic() - began
        text = Advice(
            f"Checkpoints will leave out {format_names(new)}, since the variables are over the "
            f"limit of {policy.max_variables_gib:g} GiB.",
            "Raise max_variables_gib, or delete what you do not need.",
            kind="variables_over_limit",
        )
        return (text,) if new else ()

    def _snapshot(
        self,
        running_locals: Mapping[str, object] | None,
        stood_still: Callable[[], bool],
        is_timed: bool,
        guard: Guard,
    ) -> Snapshot:
        others_have_run, generators = self._threads.watch(), {}
        with logged(RuntimeError):  # A GPU that has failed has no random state to read.
            generators = take_random()
        snapshot = Snapshot(
            user_variables(self._shell),
            self._folder,
            self._capture_files.limits(logs.hidden.searched()),
            session=self.session.entries(),
            running_locals=running_locals,
            unloaded=self.unloaded.current(),
            guard=guard,
            others_have_run=others_have_run,
            staging=self._capture_files.new_staging(),
            is_brief=is_timed,
            trusts_hub=is_timed,
        )
        # A variable's own pickling may have drawn numbers that the program was going to get.
        if stood_still() and not others_have_run():
            try:
                # The guard raises if this capture was abandoned and the cell has gone on.
                with guard("the random generators"):
                    put_back_random(generators)
            except BaseException:
                snapshot.discard()
                raise
        return snapshot

    def _write(self, name: str, cell: CellRequest) -> Blob:
        major, minor = cell.client_python
        parcel = pack(name, self._shell.user_ns[name], (major, minor))
        path = self._blobs / f"{output_lease(cell.id)}-{os.urandom(8).hex()}"
        if parcel.size <= blobs.INLINE_BYTES:
            return blobs.wrap(path.name, b"".join(parcel.parts))[0]
        plain_size = None
        if blobs.compresses(parcel.parts):
            plain_size, parcel = (
                parcel.size,
                replace(parcel, parts=list(blobs.deflate(parcel.parts))),
            )
        with ThreadPoolExecutor(1) as pool, path.open("wb") as file:
            # Hashing takes as long as writing, so the two overlap.
            sha256 = pool.submit(parcel.digest)
            file.writelines(parcel.parts)
        return Blob(path.name, parcel.size, sha256.result(), plain_size)


def _whole(saved: Variables) -> set[str]:
    """The variables that a load is expected to give back with all their parts."""
    partial = {re.split(r"\W", path)[0] for path in saved.missing_parts}
    return set(saved.names) - partial - saved.doubtful.keys()
