"""The manager's results as plain text, for terminals and for notebooks without widgets."""

from collections.abc import Iterator, Sequence
from textwrap import indent

from colab_persist_ext.advice import Advice, remedy
from colab_persist_ext.datasets import Plan
from colab_persist_ext.events import (
    Progress,
    format_bytes,
    format_count,
    format_date,
    format_durability,
    format_duration,
    format_names,
)
from colab_persist_ext.manager.results import (
    Checkpoint,
    Job,
    RuntimeStatus,
    SetupCell,
    SignIn,
    Status,
    Sweep,
)
from colab_persist_ext.presentation.stories import story_lines
from colab_persist_ext.presentation.tables import jobs_table, trials_table
from colab_persist_ext.protocol.records import ACTIVE, PENDING, Resources

_UNKNOWN = "unknown"
_TAIL_LINES = 20
_CLEANUP = {
    "verified": "Its runtime is gone: cleanup verified.",
    "unverified": "Its runtime was not seen to be gone, and may still bill.",
}


def status_text(status: Status) -> str:
    heading = f"Provider: {status.provider}"
    if status.bills:
        heading += f". Sign-in: {sign_in_text(status.sign_in)}. Balance: {_units(status.balance)}"
    lines = [heading]
    for runtime in status.runtimes:
        lines.append(
            f"Runtime {runtime.name!r}: {runtime.state}, {runtime.hardware}, "
            f"up {format_duration(runtime.uptime)}"
        )
        lines += [f"  {fact}" for fact in _facts(runtime, billed=status.bills)]
    if not status.runtimes:
        lines.append("No runtime is running.")
    if status.last_checkpoint:
        lines.append(f"Last checkpoint: {checkpoint_text(status.last_checkpoint)}")
    if status.jobs:
        lines.append(jobs_table(status.jobs).text)
    return "\n".join([*lines, *(f"Warning: {warning}" for warning in status.warnings)])


def risk_text(runtime: RuntimeStatus) -> str:
    seconds = runtime.seconds_at_risk or 0
    cost = f"{format_duration(seconds)} of work" if seconds >= 0.5 else "nothing"
    is_pending = any(found.durability == PENDING for found in runtime.checkpoints)
    return f"{cost}, once Drive has taken the last save" if is_pending else cost


def sign_in_text(sign_in: SignIn) -> str:
    if sign_in.verified:
        return "accepted by Google"
    return "a file exists, but Google has not accepted it" if sign_in.found else "none"


def setup_text(cells: Sequence[SetupCell]) -> str:
    blocks = (
        f"Setup cell {n}:\n{indent(cell.code.strip(), '    ')}" for n, cell in enumerate(cells, 1)
    )
    return "\n".join(blocks) or "This project has no setup cells."


def job_text(job: Job) -> str:
    exit_code = "" if job.exit_code is None else f", exit code {job.exit_code}"
    headline = f"Job {job.id} ({job.label}): {job.status}{exit_code}. {job.detail}".rstrip()
    lines, saved = [headline], job.checkpoint
    where = saved and f"Checkpoint {saved.snapshot}, {format_durability(saved.durability)}."
    if aftermath := Advice(where, _CLEANUP.get(job.runtime_cleanup)):
        lines.append(f"  {aftermath}")
    if job.trials:
        lines.append(trials_table(job.trials).text)
    if job.files:
        lines.append(f"  Brought back: {format_names(job.files)}")
    return "\n".join([*lines, *(f"  {line}" for line in story_lines(job))])


def sweep_notes(sweep: Sweep) -> Iterator[str]:
    """The warnings and next steps of a sweep, which its table of trials does not show."""
    for job in sweep.jobs:
        if job.status in ACTIVE:
            yield Advice(
                f"Job {job.id} runs the trials.",
                remedy("Follow it with {}.", "job", id=job.id, follow=True),
            )
        elif job.troubles or job.status not in ("completed", "failed"):
            yield Advice(
                f"Job {job.id} is {job.status}.",
                job.detail,
                "Run the same sweep again to finish it.",
            )
        if job.runtime_cleanup == "unverified":
            yield Advice(
                f"Runtime {job.runtime!r} may still bill.",
                remedy("Run {}.", "stop", runtime=job.runtime),
            )


def log_text(job: Job) -> str:
    """The end of a job's log: 20 lines of a script's, and all that is kept of a cell's."""
    lines = job.log_tail.splitlines()
    return "".join(f"{line}\n" for line in (lines if job.is_cell else lines[-_TAIL_LINES:]))


def plan_text(found: Plan) -> str:
    lines = [
        f"Dataset {found.name!r}, version {found.version}: "
        f"{format_count(found.shard_count, 'shard')}, {format_bytes(found.total_bytes)} "
        f"({format_bytes(found.unique_bytes)} unique).",
        f"The largest shard, of {format_bytes(found.largest_shard_bytes)}, fits the cache of "
        f"{format_bytes(found.cache_bytes)}. Disk to leave free: "
        f"{format_bytes(found.reserve_bytes)}.",
        f"Manifest SHA-256: {found.manifest_sha256}",
        f"Not checked: {'; '.join(found.not_checked)}.",
    ]
    return "\n".join(lines)


def checkpoint_text(checkpoint: Checkpoint) -> str:
    facts = [
        format_count(checkpoint.files, "file"),
        format_bytes(checkpoint.size),
        *[f"a session of {format_bytes(checkpoint.session_size)}"] * bool(checkpoint.session_size),
        format_date(checkpoint.created_at),
        format_durability(checkpoint.durability),
        *filter(None, [_staleness(checkpoint)]),
    ]
    return f"{checkpoint.snapshot} of project {checkpoint.project!r} ({', '.join(facts)})"


def progress_text(progress: Progress) -> str:
    if progress.bytes_total:
        done, total = format_bytes(progress.bytes_done), format_bytes(progress.bytes_total)
        return f"{progress.text}: {done} of {total}"
    if progress.files_total:
        return f"{progress.text}: {progress.files_done:,} of {progress.files_total:,}"
    return progress.text


def _facts(runtime: RuntimeStatus, billed: bool) -> Iterator[str]:
    if billed:
        yield f"Spent: {_units(runtime.units_spent)}"
    if runtime.state == "running":
        yield f"Work: {'; '.join(runtime.work) or 'none'}"
        if runtime.store:
            yield f"Store: {runtime.store}, {'ready' if runtime.drive_mounted else 'not mounted'}"
        if runtime.store and runtime.checkpoint_seconds is not None:
            yield f"Saves every {format_duration(runtime.checkpoint_seconds)}"
    if runtime.release_in is not None:
        yield f"Releases itself in {format_duration(runtime.release_in)}"
    if runtime.seconds_at_risk is not None:
        yield f"A reclaim now would cost {risk_text(runtime)}"
    if runtime.resources:
        yield _resources(runtime.resources)
    yield from (f"Checkpoint: {checkpoint_text(found)}" for found in runtime.checkpoints)
    yield from (f"Warning: {warning}" for warning in runtime.warnings)


def _resources(resources: Resources) -> str:
    shares = [
        ("RAM", resources.ram_used, resources.ram_total),
        ("Disk", resources.disk_used, resources.disk_total),
        ("GPU memory", resources.gpu_used, resources.gpu_total),
    ]
    facts = [
        f"{name}: {format_bytes(used)} of {format_bytes(total)}"
        for name, used, total in shares
        if used is not None and total is not None
    ]
    if resources.gpu_percent is not None:
        facts.append(f"GPU: {resources.gpu_percent:.0f}% busy")
    return ". ".join(facts)


def _staleness(checkpoint: Checkpoint) -> str:
    return f"stale: {', '.join(checkpoint.stale)}" if checkpoint.stale else ""


def _units(units: float | None) -> str:
    return _UNKNOWN if units is None else f"{units:.2f} compute units"
