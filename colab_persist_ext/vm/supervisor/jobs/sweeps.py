"""A sweep is one job, whose queue of trials lives here, so it needs no client."""

import json
import math
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import replace
from pathlib import Path
from typing import Any

from colab_persist_ext.base.drafts import write_atomically
from colab_persist_ext.base.locks import Lock
from colab_persist_ext.base.logs import logged
from colab_persist_ext.base.masking import Secrets
from colab_persist_ext.protocol import wire
from colab_persist_ext.protocol.job_files import JobLog, as_text
from colab_persist_ext.protocol.records import FINISHED, SweepPlan, TrialPlan, TrialRecord
from colab_persist_ext.vm.supervisor.jobs.runners import Run, run_script
from colab_persist_ext.vm.supervisor.projects.project import Project

SWEEP_MARKER = "COLAB_SWEEP_ID"
_RESULT_BYTES = 1 << 20
_MOST_METRICS = 50


def finished_trials(project: Project, key: str) -> tuple[TrialRecord, ...]:
    """A trial's record is saved with its files, so after a reclaim both are there, or neither."""
    files = sorted((project.state / "sweeps" / key).glob("*.json"))
    return tuple(wire.decode(TrialRecord, json.loads(file.read_bytes())) for file in files)


class SweepRun:
    def __init__(self, run: Run, plan: SweepPlan, logs: Path, secrets: Secrets) -> None:
        self._run, self._plan, self._logs, self._secrets = run, plan, logs, secrets
        self._lock = Lock()  # Owns `run.trials`, and the writes to the sweep's log.
        self._running: list[Run] = []
        run.trials = plan.queued(run.project.name)

    def see_through(self) -> tuple[int | None, str]:
        run = self._run
        run.on_start()
        with ThreadPoolExecutor(self._plan.parallel) as pool:
            futures = [
                pool.submit(self._try, *pair)
                for pair in zip(self._plan.trials, run.trials, strict=True)
            ]
            while wait(futures, 0.1).not_done:
                for child in self._running if run.stopped else ():
                    child.stop(run.stopped or "cancelled", run.grace)
        counts = Counter(trial.status for trial in run.trials)
        summary = ", ".join(f"{count} {status}" for status, count in counts.items())
        return int(counts.keys() != {"completed"}), f"Trials: {summary}."

    def _try(self, plan: TrialPlan, record: TrialRecord) -> None:
        if self._run.stopped:
            return self._note(replace(record, status=self._run.stopped))
        self._note(replace(record, status="running"))
        began, project = time.monotonic(), self._run.project
        try:
            record = self._execute(plan, record)
        except OSError as error:
            record = replace(record, status="failed", detail=f"It could not be run: {error}")
        seconds, rate = time.monotonic() - began, project.hourly_rate
        sharing = min(self._plan.parallel, len(self._plan.trials))
        units = rate and rate * seconds / 3600 / sharing
        record = replace(record, seconds=seconds, units=units, job=self._run.request.id)
        if record.status in FINISHED:
            with logged(OSError):
                folder = project.state / "sweeps" / self._plan.key
                folder.mkdir(parents=True, exist_ok=True)
                write_atomically(folder / f"{record.id}.json", wire.dumps(record))
        return self._note(record)

    def _execute(self, plan: TrialPlan, record: TrialRecord) -> TrialRecord:
        parent, folder = self._run.request, self._run.project.folder / record.folder
        id = f"{parent.id}-{plan.id}"
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "result.json").unlink(missing_ok=True)  # An earlier try may have left one.
        child = Run(
            replace(parent, id=id, command=(*parent.command, *plan.arguments)),
            self._run.project,
            JobLog(self._logs / id, [folder / "run.log"], self._secrets, None),
            lambda: None,
            {"COLAB_OUTPUT_DIR": str(folder), SWEEP_MARKER: parent.id},
        )
        program = []
        if plan.codes is not None:
            cells = self._logs / f"{id}.json"
            cells.write_text(
                json.dumps(
                    {
                        "project": parent.project,
                        "codes": plan.codes,
                        "may_fail": plan.may_fail,
                        "secrets": list(parent.secrets),
                    }
                )
            )
            program = ["-m", "colab_persist_ext.vm.agent.standalone", str(cells)]
        self._running.append(child)
        code, _ = run_script(child, program)
        child.log.close()
        self._run.project.end_run(id, was_cut_off=child.stopped == "interrupted")
        metrics, detail = _read_result(folder / "result.json")
        if code != 0:
            detail = (
                as_text("error", {"traceback": [child.log.tail()]})
                .strip()
                .rpartition("\n")[2][-200:]
                or f"Exit code {code}."
            )
        status = child.stopped or ("completed" if code == 0 else "failed")
        metrics = self._secrets.mask(metrics)
        finite = {name: value for name, value in metrics.items() if math.isfinite(value)}
        others = {name: str(value) for name, value in metrics.items() if name not in finite}
        return replace(record, status=status, metrics=finite, not_finite=others, detail=detail)

    def _note(self, record: TrialRecord) -> None:
        run = self._run
        with self._lock:
            run.trials = tuple(record if old.id == record.id else old for old in run.trials)
            setting = " ".join(f"{name}={value}" for name, value in record.parameters.items())
            run.log.write(f"{setting}: {record.status}\n".encode(errors="replace"))
            run.on_start()


def _read_result(file: Path) -> tuple[dict[str, float], str]:
    """The numbers in a result.json, nested ones as `outer.inner`, or why it has none."""
    try:
        if file.stat().st_size > _RESULT_BYTES:
            return {}, "Its result.json is over 1 MiB."
        result = json.loads(file.read_bytes())
        flat: dict[str, Any] = {}
        for name, value in result.items():
            flat |= (
                {f"{name}.{k}": v for k, v in value.items()}
                if isinstance(value, dict)
                else {name: value}
            )
        numbers = [
            (name, value)
            for name, value in flat.items()
            if type(value) is float or (type(value) is int and abs(value) <= sys.float_info.max)
        ]
    except FileNotFoundError:
        return {}, "It wrote no result.json in $COLAB_OUTPUT_DIR."
    except (OSError, ValueError, AttributeError, RecursionError):
        return {}, "Its result.json is not a JSON object."
    return dict(numbers[:_MOST_METRICS]), ""
