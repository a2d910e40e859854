"""The dashboard's markup. Every string that is not ours is escaped."""

from html import escape

from colab_persist_ext.events import format_age, format_bytes, format_duration
from colab_persist_ext.manager.results import Checkpoint, RuntimeStatus, Status
from colab_persist_ext.presentation import style
from colab_persist_ext.presentation.text import sign_in_text

_STATE_COLOURS = {"running": style.GOOD, "unreachable": style.BAD}


def title(runtime: RuntimeStatus) -> str:
    colour = _STATE_COLOURS.get(runtime.state, style.WARN)
    spent = "unknown" if runtime.units_spent is None else f"{runtime.units_spent:.2f}"
    facts = f"{runtime.state} · up {format_duration(runtime.uptime)} · units spent: {spent}"
    return (
        f'<div style="{style.TEXT}"><span style="color: {colour}">●</span> '
        f"<b>{escape(runtime.name)}</b> &nbsp;{escape(str(runtime.hardware))} &nbsp;"
        f'<span style="{style.MUTED}">{facts}</span></div>'
    )


def details(runtime: RuntimeStatus) -> str:
    rows = [("Checkpoint", _checkpoint(found)) for found in runtime.checkpoints]
    rows += [("Busy with", work) for work in runtime.work]
    if runtime.checkpoint_seconds and runtime.store:
        rows.append(("Saves", f"every {format_duration(runtime.checkpoint_seconds)}, if changed"))
    if runtime.release_in is not None:
        rows.append(("Release", f"by itself in {format_duration(runtime.release_in)}"))
    warnings = "".join(style.line(text, style.WARN) for text in runtime.warnings)
    return f'<div style="{style.TEXT}">{_meters(runtime)}{_table(rows)}{warnings}</div>'


def account(status: Status) -> str:
    rows = [] if status.runtimes else [("Runtimes", "none running")]
    if status.last_checkpoint and not any(runtime.checkpoints for runtime in status.runtimes):
        rows.append(("Checkpoint", _checkpoint(status.last_checkpoint)))
    rows += [("Job", f"{job.id} · {job.label} · {job.status}") for job in status.jobs]
    if not status.bills:
        rows.append(("Provider", f"{status.provider}: a free rehearsal on this computer"))
    else:
        rows.append(("Sign-in", sign_in_text(status.sign_in)))
        rows.append(
            ("Units left", "unknown" if status.balance is None else f"{status.balance:.1f}")
        )
    warnings = "".join(style.line(text, style.WARN) for text in status.warnings)
    return f'<div style="{style.TEXT}; padding-left: 13px">{_table(rows)}{warnings}</div>'


def _checkpoint(found: Checkpoint) -> str:
    stale = " · stale" if found.stale else ""
    age = format_age(found.created_at)
    return f"{found.project} · {found.snapshot} · {age} · {found.durability}{stale}"


def _meters(runtime: RuntimeStatus) -> str:
    if (use := runtime.resources) is None:
        return ""
    meters = [
        _meter("RAM", use.ram_used, use.ram_total),
        _meter("Disk", use.disk_used, use.disk_total),
    ]
    if use.gpu_total:
        label = f"GPU {use.gpu_percent or 0:.0f}%"
        meters.insert(0, _meter(label, use.gpu_used or 0, use.gpu_total))
    return f'<div style="display: flex; gap: 20px; margin: 6px 0 10px">{"".join(meters)}</div>'


def _meter(label: str, used: int, total: int) -> str:
    share = used / total if total else 0
    colour = style.BAD if share > 0.9 else style.ACCENT
    return (
        f'<div style="flex: 1">{label} <span style="{style.MUTED}">{format_bytes(used)} of '
        f'{format_bytes(total)}</span><div style="height: 5px; border-radius: 3px; '
        f'background: #8884"><div style="height: 100%; border-radius: 3px; width: {share:.0%}; '
        f'background: {colour}"></div></div></div>'
    )


def _table(rows: list[tuple[str, str]]) -> str:
    cells = "".join(
        f'<span style="{style.MUTED}">{name}</span><span>{escape(text)}</span>'
        for name, text in rows
    )
    return f'<div style="display: grid; grid-template-columns: 90px 1fr">{cells}</div>'
