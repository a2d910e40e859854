"""The dashboard's markup. Every string that is not ours is escaped."""

from collections.abc import Iterable
from html import escape

from colab_persist_ext.events import format_age, format_bytes, format_durability, format_duration
from colab_persist_ext.manager.results import Checkpoint, RuntimeStatus, Status
from colab_persist_ext.presentation import style
from colab_persist_ext.presentation.stories import curves_html
from colab_persist_ext.presentation.text import risk_text, sign_in_text

_CARD = "border: 1px solid #8884; padding: 10px 12px; margin-bottom: 6px"
_SERIES = (
    ("gpu", "GPU", style.GOOD),
    ("gpu_memory", "GPU memory", style.WARN),
    ("ram", "RAM", style.ACCENT),
)
_LIVE_SECONDS = 45  # A look at a runtime that does not answer takes a while.
_EXPIRED = "This is no longer being updated. %colab_status shows how things stand now."
_STATE_COLOURS = {"running": style.GOOD, "unreachable": style.BAD}


def static_copy(status: Status, moment: str, mark: str) -> str:
    """The dashboard as plain HTML, for a saved notebook. It hides the dead widget below it."""
    cards = "".join(f'<div style="{_CARD}">{title(r)}{details(r)}</div>' for r in status.runtimes)
    dead = f".jp-OutputArea-child:has(.{mark}) + .jp-OutputArea-child:not(:has(.widget-vbox))"
    return (
        f'<div class="{mark} mathjax_ignore" style="max-width: 760px">{cards}'
        f"{account(status, f'As of {moment}')}</div><style>{dead} {{display: none}}</style>"
    )


def hide_static_copy(mark: str) -> str:
    """A style that the live widget carries, so that the page shows only one dashboard."""
    return f"<style>.{mark} {{display: none}}</style>"


def expire(mark: str, beat: int) -> str:
    """Take the buttons away and say why, unless the next beat replaces this in time.

    The page does it by itself, since a kernel that was restarted or killed can tell it nothing.
    """
    hide, show = f"{mark}-hide-{beat}", f"{mark}-show-{beat}"
    later, dead = f"1ms {_LIVE_SECONDS}s forwards", ".jupyter-widgets-disconnected"
    return (
        f"<style>@keyframes {hide} {{from, to {{visibility: hidden}}}} "
        f"@keyframes {show} {{to {{max-height: 9em}}}} "
        f".{mark} button {{animation: {hide} {later}}} "
        # ipywidgets marks each part of a dead widget with an icon, and leaves its buttons on.
        f".{mark}{dead}::before, .{mark} {dead}::before, .{mark} button{dead} "
        f"{{display: none}} .{mark}{dead} .expired {{max-height: 9em !important}}</style>"
        '<div class="expired" style="max-height: 0; overflow: hidden; '
        f'animation: {show} {later}">'
        f"{style.line(_EXPIRED, style.WARN)}</div>"
    )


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
    if runtime.seconds_at_risk is not None:
        rows.append(("A reclaim", f"would cost {risk_text(runtime)}"))
    if runtime.release_in is not None:
        rows.append(("Release", f"by itself in {format_duration(runtime.release_in)}"))
    warnings = "".join(style.line(text, style.WARN) for text in runtime.warnings)
    curves = "".join(map(curves_html, runtime.curves.values()))
    body = curves + _meters(runtime) + _plot(runtime) + _table(rows) + warnings
    return f'<div style="{style.TEXT}">{body}</div>'


def account(status: Status, freshness: str) -> str:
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
    rows.append(("Figures", freshness))
    warnings = "".join(style.line(text, style.WARN) for text in status.warnings)
    return f'<div style="{style.TEXT}; padding-left: 13px">{_table(rows)}{warnings}</div>'


def _checkpoint(found: Checkpoint) -> str:
    stale = " · stale" if found.stale else ""
    age = format_age(found.created_at)
    return (
        f"{found.project} · {found.snapshot} · {age} · {format_durability(found.durability)}{stale}"
    )


def _plot(runtime: RuntimeStatus) -> str:
    if len(runtime.samples) < 2:
        return ""
    span = max(runtime.samples[0].age, 1)

    def line(points: Iterable[tuple[float, float]], colour: str, more: str = "") -> str:
        path = " ".join(
            f"{100 - 100 * age / span:.1f},{99 - 98 * share:.0f}" for age, share in points
        )
        look = f"fill: none; stroke: {colour}; stroke-width: 1.5; vector-effect: non-scaling-stroke"
        return f'<polyline points="{path}" style="{look}; {more}"/>'

    lines = [
        line([(age, 0), (age, 1)], "#888a", "stroke-dasharray: 2 3") for age in runtime.save_ages
    ]
    legend = []
    for field, name, colour in _SERIES:
        values = ((sample.age, getattr(sample, field)) for sample in runtime.samples)
        if points := [(age, share) for age, share in values if share is not None]:
            lines.append(line(points, colour))
            legend.append(f'<span style="color: {colour}">━</span> {name}')
    legend += ["┊ checkpoint", f"0 to 100%, over {format_duration(span)}"]
    return (
        '<svg viewBox="0 0 100 100" preserveAspectRatio="none" style="display: block; width: 100%; '
        f'height: 70px; background: #8881">{"".join(lines)}</svg>'
        f'<div style="{style.MUTED}; margin-bottom: 8px">{" &nbsp; ".join(legend)}</div>'
    )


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
    return f'<div style="display: flex; gap: 14px; margin: 6px 0 10px">{"".join(meters)}</div>'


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
