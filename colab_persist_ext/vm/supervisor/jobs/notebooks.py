"""Runs a notebook's cells in the project's kernel, and keeps their outputs as Jupyter would."""

import json
import math
import time
from dataclasses import replace
from typing import Any

from colab_persist_ext.advice import Advice
from colab_persist_ext.base.drafts import write_atomically
from colab_persist_ext.base.logs import logged
from colab_persist_ext.protocol.job_files import downloads_of
from colab_persist_ext.protocol.records import NotebookPlan
from colab_persist_ext.vm.supervisor.cells import Cells
from colab_persist_ext.vm.supervisor.jobs.runners import Run, run_cell

_WRITE_SECONDS = 10  # So that a checkpoint has the notebook as far as it came.
_WIDGET = "application/vnd.jupyter.widget-view+json"  # Its model lives only in the kernel.


def run_notebook(run: Run, plan: NotebookPlan, cells: Cells) -> tuple[int | None, str]:
    """Run the cells up to the first that fails, unless that is tagged `raises-exception`.

    As in papermill, `sys.exit(0)` ends the notebook, and is no failure.
    """
    template, executed = run.request.cell, ExecutedNotebook(run, plan)
    assert template is not None
    to_run = [pair for pair in zip(plan.document["cells"], plan.codes, strict=True) if pair[1]]
    try:
        for number, (cell, code) in enumerate(to_run, 1):
            if run.stopped:
                break
            executed.begin(cell, number)
            request = replace(
                template,
                id=f"{template.id}-{number}",
                code=code,
                number=number,
                job=template.id,
                starts_over=number == 1,
            )
            status, detail = run_cell(run, request, cells, executed.add)
            if status != 0 and not (
                status and "raises-exception" in cell["metadata"].get("tags", ())
            ):
                outcome = cells.outcome_of(request.id)
                if outcome and outcome.ename == "SystemExit" and outcome.evalue in ("", "0"):
                    break
                return status, Advice(f"Cell In[{number}] failed.", detail)
            run.check_timeout()
        return 0, ""
    finally:
        executed.write()


class ExecutedNotebook:
    """Turns a kernel's messages into the outputs of an nbformat document."""

    def __init__(self, run: Run, plan: NotebookPlan) -> None:
        self._run, self._plan = run, plan
        self._displays: dict[str, list[dict[str, Any]]] = {}
        self._written_at = -math.inf

    def begin(self, cell: dict[str, Any], number: int) -> None:
        self._cell, self._is_clearing = cell, False
        cell["execution_count"] = number
        self._write_if_due()

    def add(self, kind: str, content: dict[str, Any]) -> None:
        outputs, display = self._cell["outputs"], (content.get("transient") or {}).get("display_id")
        data = {mime: value for mime, value in content.get("data", {}).items() if mime != _WIDGET}
        rich = {"data": data, "metadata": content.get("metadata") or {}}
        for shown in self._displays.get(display or "", ()):
            shown.update(rich)
        if kind == "update_display_data":
            return
        if self._is_clearing or (kind == "clear_output" and not content.get("wait")):
            outputs.clear()
        self._is_clearing = kind == "clear_output" and bool(content.get("wait"))
        if kind == "stream":
            if not (outputs and outputs[-1].get("name") == content["name"]):
                outputs.append({"output_type": kind, "name": content["name"], "text": []})
            outputs[-1]["text"].append(content["text"])
        elif kind == "error":
            fields = {name: content[name] for name in ("ename", "evalue", "traceback")}
            outputs.append({"output_type": kind, **fields})
        elif kind != "clear_output":
            outputs.append({"output_type": kind, **rich})
            if kind == "execute_result":
                outputs[-1]["execution_count"] = self._cell["execution_count"]
            if display:
                self._displays.setdefault(display, []).append(outputs[-1])
        self._write_if_due()

    def write(self) -> None:
        self._written_at = time.monotonic()
        with logged(OSError):  # The log has the text, and a full disk must not end the job.
            folder = downloads_of(self._run.project.folder, self._run.request.id)
            write_atomically(
                folder / self._plan.name, json.dumps(self._plan.document, indent=1), 0o666
            )

    def _write_if_due(self) -> None:
        if time.monotonic() > self._written_at + _WRITE_SECONDS:
            self.write()
