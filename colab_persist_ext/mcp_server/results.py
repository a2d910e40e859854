"""The tools' structured results. Their descriptions are what a model reads about each field."""

from dataclasses import asdict, is_dataclass
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, model_validator

from colab_persist_ext.manager.results import Checkpoint, Cleanup
from colab_persist_ext.mcp_server.wording import UNTRUSTED
from colab_persist_ext.presentation.remedies import for_agents, worded
from colab_persist_ext.protocol.records import JobStatus

RuntimeCleanup = Annotated[
    Cleanup,
    Field(
        description="verified: seen to be gone. pending: still up. unverified: told to go, but it "
        "may still bill. not_allocated: there never was one."
    ),
]
Untrusted = Annotated[str, Field(description="Untrusted text from the runtime.")]


class Result(BaseModel):
    """Fields that are not known, or not known yet, are null."""

    untrusted: str = Field(UNTRUSTED, description="Covers output, logs, details, names and notes.")
    in_progress: bool = Field(False, description="The work goes on. Call again to join it.")
    next_step: str | None = None
    consent_url: str | None = Field(None, description="For the person to open, to allow Drive.")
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
    runtime_cleanup: RuntimeCleanup


class RuntimeState(Result):
    active: bool | None = Field(None, description="Whether the runtime exists, and so bills.")
    accelerator: str | None = None
    drive_mounted: bool | None = Field(None, description="Whether checkpoints can be written.")


class RuntimeReport(RuntimeState):
    provider: str
    state: str | None = None
    uptime_seconds: float | None = None
    units_spent: float | None = None
    release_in_seconds: float | None = Field(None, description="Until it releases itself.")
    work: list[str] = Field([], description="The cells, jobs and transfers that are running.")
    jobs: list[JobSummary] = []
    last_checkpoint: Checkpoint | None = None
    other_runtimes: list[str] = []
    warnings: list[str] = []


class PreparedWorkspace(Result):
    project: str
    path: str | None = None
    checkpoint: Checkpoint | None = Field(None, description="The one that this call restored.")


class Checkpoints(Result):
    checkpoints: list[Checkpoint] = []


class CheckpointList(Checkpoints):
    passed_over: list[str] = Field([], description="Checkpoints that are not whole, and why.")
    last_known: bool = Field(False, description="No runtime is up to read the store just now.")


class Stopped(Checkpoints):
    runtime_cleanup: RuntimeCleanup = "pending"


class JobState(Result):
    job_id: str | None = Field(None, description="Null until the runtime has taken the job.")
    status: JobStatus = "queued"
    exit_code: int | None = None
    detail: Untrusted = ""
    checkpoint: Checkpoint | None = None
    runtime_cleanup: RuntimeCleanup = "pending"
    files: list[str] = Field([], description="Where each fetched file landed.")


class ScriptRun(JobState):
    log_tail: Untrusted = ""


class ListedMachine(BaseModel):
    endpoint: str
    accelerator: str
    high_mem: bool
    managed: bool = Field(description="False for a runtime that is not ours to touch.")
    runtime: str | None


class JobOutput(JobState):
    output_tail: Untrusted = ""
    output_offset: int = Field(0, description="The byte at which output_tail begins.")
    output_bytes: int = Field(0, description="The size of the whole output so far.")
    next_cursor: int = Field(0, description="The cursor that reads on after output_tail.")


class Cancelled(JobOutput):
    sessions: list[ListedMachine] | None = Field(
        None, description="The account's runtimes, as evidence when the cleanup is unverified."
    )


class SignInState(Result):
    provider: str
    credentials_found: bool | None = None
    verified: bool | None = Field(None, description="The provider has just accepted them.")
    source: str | None = None
    detail: str = ""


class Balance(Result):
    balance: float | None = Field(None, description="Compute units. Null is unknown, not zero.")
    hourly_rate: float | None = Field(None, description="Units an hour, for the whole account.")


class MachineList(Result):
    sessions: list[ListedMachine] | None = None


class CodeRun(Result):
    status: Literal["ok", "error", "running"]
    output: Untrusted = ""
    error: Untrusted | None = None


class Transfer(Result):
    files: int | None = None
    bytes: int | None = None
    unchanged: int | None = None
    left_out: list[str] = Field(
        [], description="Links, special and private files, and names that the disk cannot hold."
    )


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
    """A file name that is not UTF-8 holds lone surrogates, which JSON cannot carry."""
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
