"""The tools' structured results. `wording` explains their fields once, for all tools."""

from dataclasses import asdict, is_dataclass
from typing import Any, Literal

from pydantic import BaseModel, model_validator

from colab_persist_ext.manager.results import (
    Checkpoint,
    Cleanup,
    ListedFile,
    ProjectInfo,
    SpendingRow,
    TrialRecord,
    VariableInfo,
)
from colab_persist_ext.mcp_server.wording import UNTRUSTED
from colab_persist_ext.presentation.remedies import for_agents, worded
from colab_persist_ext.protocol.records import JobStatus


class Result(BaseModel):
    """Fields that are not known, or not known yet, are null."""

    untrusted: str = UNTRUSTED
    in_progress: bool = False
    next_step: str | None = None
    consent_url: str | None = None
    notes: list[str] = []

    @model_validator(mode="before")
    @classmethod
    def _make_encodable(cls, fields: Any) -> Any:
        return _encodable(fields)


class JobSummary(BaseModel):
    job_id: str
    label: str
    runtime: str
    project: str
    status: JobStatus
    exit_code: int | None
    runtime_cleanup: Cleanup


class RuntimeState(Result):
    active: bool | None = None
    accelerator: str | None = None
    drive_mounted: bool | None = None


class RuntimeReport(RuntimeState):
    provider: str
    state: str | None = None
    uptime_seconds: float | None = None
    units_spent: float | None = None
    release_in_seconds: float | None = None
    work: list[str] = []
    jobs: list[JobSummary] = []
    last_checkpoint: Checkpoint | None = None
    other_runtimes: list[str] = []
    warnings: list[str] = []


class PreparedWorkspace(Result):
    project: str
    path: str | None = None
    checkpoint: Checkpoint | None = None


class Checkpoints(Result):
    checkpoints: list[Checkpoint] = []


class CheckpointList(Checkpoints):
    passed_over: list[str] = []
    last_known: bool = False


class Stopped(Checkpoints):
    runtime_cleanup: Cleanup = "pending"


class JobState(Result):
    job_id: str | None = None
    status: JobStatus = "queued"
    exit_code: int | None = None
    detail: str = ""
    story: list[str] = []
    checkpoint: Checkpoint | None = None
    runtime_cleanup: Cleanup = "pending"
    files: list[str] = []
    trials: list[TrialRecord] = []


class ScriptRun(JobState):
    log_tail: str = ""
    next_cursor: int = 0


class ListedMachine(BaseModel):
    endpoint: str
    accelerator: str
    high_mem: bool
    managed: bool
    runtime: str | None


class JobOutput(JobState):
    output_tail: str = ""
    output_offset: int = 0
    output_bytes: int = 0
    next_cursor: int = 0


class Cancelled(JobOutput):
    sessions: list[ListedMachine] | None = None


class SignInState(Result):
    provider: str
    credentials_found: bool | None = None
    verified: bool | None = None
    source: str | None = None
    detail: str = ""


class Balance(Result):
    balance: float | None = None
    hourly_rate: float | None = None
    spending: list[SpendingRow] = []
    month_units: float | None = None
    budget_units: float | None = None


class ListedProjects(Result):
    projects: list[ProjectInfo] = []
    last_known: bool = False


class MachineList(Result):
    sessions: list[ListedMachine] | None = None


class CodeRun(Result):
    status: Literal["ok", "error", "running"]
    output: str = ""
    next_cursor: int = 0
    error: str | None = None


class Transfer(Result):
    files: int | None = None
    bytes: int | None = None
    unchanged: int | None = None
    paths: list[str] = []
    left_out: list[str] = []


class FileList(Result):
    files: list[ListedFile] = []
    checkpoint: Checkpoint | None = None
    last_known: bool = False
    is_partial: bool = False


class VariableList(Result):
    variables: list[VariableInfo] = []


class DatasetPlan(Result):
    name: str | None = None
    version: str | None = None
    shard_count: int | None = None
    total_bytes: int | None = None
    unique_bytes: int | None = None
    largest_shard_bytes: int | None = None
    cache_bytes: int | None = None
    reserve_bytes: int | None = None
    manifest_sha256: str | None = None
    not_checked: list[str] = []


def fields_of(record: Any) -> dict[str, Any]:
    """A dataclass's fields, or none for a result that is not there yet."""
    return {} if record is None else asdict(worded(record, for_agents))


def _encodable(value: Any) -> Any:
    """Replace lone surrogates, which JSON cannot carry. A file name that is not UTF-8 has them."""
    if is_dataclass(value):
        return _encodable(fields_of(value))
    match value:
        case str():
            return value.encode(errors="replace").decode()
        case dict():
            return {key: _encodable(item) for key, item in value.items()}
        case list() | tuple():
            return [_encodable(item) for item in value]
    return value
