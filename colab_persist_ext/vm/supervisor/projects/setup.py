"""A project's setup cells, which each new kernel runs before it gets the session back."""

import json

from colab_persist_ext.advice import Advice
from colab_persist_ext.base.drafts import write_atomically
from colab_persist_ext.errors import KernelCrashedError
from colab_persist_ext.events import Listener
from colab_persist_ext.protocol import calls, wire
from colab_persist_ext.protocol.layout import Layout
from colab_persist_ext.protocol.records import SetupCell, label_of
from colab_persist_ext.vm.kernels import Kernel
from colab_persist_ext.vm.supervisor.projects.variables import KernelVariables, Step

_SECONDS = 900  # How long a cell may go without any headway.


class SetupCells:
    def __init__(self, project: str, layout: Layout) -> None:
        self._project, self._in_hand = project, layout.variable_in_hand(project)
        self._file = layout.state(project) / "setup-cells.json"
        self._fatal: dict[str, str] = {}  # Code that has ended a kernel here, and how.

    def edit(self, cell: SetupCell | None, remove: bool) -> tuple[SetupCell, ...]:
        stored = json.loads(self._file.read_bytes()) if self._file.exists() else []
        cells = [wire.decode(SetupCell, fields) for fields in stored]
        if cell:
            same = (n for n, c in enumerate(cells) if c.key == cell.key or c.code == cell.code)
            place = next(same, len(cells))
            cells[place : place + 1] = [] if remove else [cell]
            write_atomically(self._file, wire.dumps(cells))
        return tuple(cells)

    def run(
        self, kernel: Kernel, variables: KernelVariables, listener: Listener
    ) -> tuple[str, ...]:
        """Raises `KernelLostError` if one ends the kernel. The next kernel passes it over."""
        failures = []
        for cell in self.edit(None, False):
            label, failure = label_of(cell.code), self._fatal.get(cell.code)
            title = f"Running setup cell `{label}`"
            step = Step("restore", self._project, kernel, self._in_hand, listener, title)
            try:
                with variables.showing(step):
                    failure = failure or step.run(calls.RunSetupCell(cell.code), _SECONDS)
            except KernelCrashedError as error:
                kernel.kill()
                self._fatal[cell.code] = str(error)
                raise wire.KernelLostError(f"A setup cell ended the kernel: {error}.") from None
            if failure:
                text = f"The setup cell `{label}` failed ({failure}). The rest goes on without it."
                failures.append(Advice(text, kind="setup_failed"))
        return tuple(failures)
