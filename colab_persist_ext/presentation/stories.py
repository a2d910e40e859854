"""The story of a night, as a few lines of text, and its curves as HTML."""

import itertools
import math
from collections.abc import Sequence
from html import escape

from colab_persist_ext.events import format_date, format_duration
from colab_persist_ext.manager.results import Curve, Job, Reclaim, Story
from colab_persist_ext.presentation import style

_LISTED_RECLAIMS = 5
_LOGARITHMIC_SPAN = 300  # On an even scale, a loss that falls by more is a flat line after a drop.


def story_lines(job: Job) -> list[str]:
    """What a job's status line does not say."""
    lines = _lines(job.story) if job.story else []
    if job.story and job.story.job != job.id:
        lines.insert(0, f"Its newest try is job {job.story.job}: {_status(job.story)}.")
    if before := job.cell_before:
        lines.append(f"Before it, job {before.job} ({before.label}): {_status(before)}.")
        lines += [f"  {line}" for line in _lines(before)]
    return lines


def curves_of(job: Job) -> tuple[Curve, ...]:
    return next((s.curves for s in (job.cell_before, job.story) if s and s.curves), ())


def curves_html(curves: Sequence[Curve]) -> str:
    """A small chart for each. Their names come from the runtime, so they are escaped."""
    if not curves:
        return ""
    has_marks = any(curve.went_on_at for curve in curves)
    legend = f'<span style="color: {style.WARN}">┊</span> went on from here after a reclaim'
    return (
        f'<div class="mathjax_ignore" style="{style.TEXT}; max-width: 760px; margin: 6px 0">'
        '<div style="display: grid; gap: 10px 18px; '
        'grid-template-columns: repeat(auto-fit, minmax(min(220px, 100%), 1fr))">'
        f"{''.join(map(_chart, curves))}</div>"
        f'<div style="{style.MUTED}">{legend * has_marks}</div></div>'
    )


def _status(story: Story) -> str:
    return story.status.replace("_", " ")


def _lines(story: Story) -> list[str]:
    latest = ", ".join(f"{curve.name} {_number(curve.y[-1])}" for curve in story.curves[:3])
    lines = [_span(story)]
    if story.step and story.step_at:
        is_final = story.status in ("completed", "failed")
        reached = "Reached" if is_final else f"Last seen {format_date(story.step_at)} at"
        lines.append(f"{reached} {story.step}{f', with {latest}' if latest else ''}.")
    if more := story.reclaims[:-_LISTED_RECLAIMS]:
        cost = format_duration(sum(reclaim.lost_seconds or 0 for reclaim in more))
        lines.append(f"Earlier reclaims: {len(more)}, which cost about {cost} of work.")
    lines += map(_reclaim, story.reclaims[-_LISTED_RECLAIMS:])
    return [*lines, story.next_step] if story.next_step else lines


def _span(story: Story) -> str:
    cost = f"about {story.units:.2f} units" if story.units else ""
    if story.ended_at is None:
        return f"Began {format_date(story.began_at)}{cost and f', and has cost {cost}'}."
    length = format_duration(story.ended_at - story.began_at)
    return f"Ended {format_date(story.ended_at)}, after {length}{cost and f' and {cost}'}."


def _reclaim(reclaim: Reclaim) -> str:
    when = f"{'' if reclaim.was_watched else 'unwatched, after '}{format_date(reclaim.at)}"
    seen = f", last seen at {reclaim.step}" if reclaim.step else ""
    sequel = f" It went on from {reclaim.went_on_from}." if reclaim.went_on_from else ""
    lost = reclaim.lost_seconds
    if lost is None or (lost < 1 and not reclaim.was_watched):
        cost = "the work after its last checkpoint"
    else:
        cost = f"{'about' if reclaim.was_watched else 'at least'} {format_duration(lost)} of work"
    return f"Reclaimed {when}{seen}.{sequel} That cost {cost}."


def _chart(curve: Curve) -> str:
    finite = [y for y in curve.y if y is not None] or [0]
    low, high = min(finite), max(finite)
    is_logarithmic = low > 0 and high > _LOGARITHMIC_SPAN * low and finite[-1] < finite[0] / 10
    scale = math.log if is_logarithmic else float
    first, last = curve.x[0], curve.x[-1]

    def across(x: float) -> str:
        return f"{1 + 98 * _share(x, first, last):.1f}"

    def down(y: float) -> str:
        return f"{96 - 92 * _share(scale(y), scale(low), scale(high)):.1f}"

    # Each stretch ends in `h0`, so that a point between two gaps is drawn too.
    pairs = zip(curve.x, curve.y, strict=False)
    points = ("" if y is None else f"{across(x)},{down(y)}" for x, y in pairs)
    stretches = (" ".join(run) for found, run in itertools.groupby(points, bool) if found)
    line = "".join(f"M{stretch}h0" for stretch in stretches)
    marks = "".join(f"M{across(x)},0V100" for x in curve.went_on_at)
    pen = "fill: none; vector-effect: non-scaling-stroke; stroke-linejoin: round; stroke:"
    width = 1.5 if len(curve.x) > 1 else 5
    ends = f"display: flex; justify-content: space-between; font-size: 11px; {style.MUTED}"
    return (
        '<div style="display: grid; grid-template-columns: auto 1fr; column-gap: 4px">'
        f'<div style="grid-column: 1 / 3; overflow-wrap: anywhere"><b>{escape(curve.name)}</b> '
        f"{_number(curve.y[-1])}"
        f'<span style="{style.MUTED}">{" · log scale" * is_logarithmic}</span></div>'
        f'<div style="{ends}; flex-direction: column; text-align: right">'
        f"<span>{high:.3g}</span><span>{low:.3g}</span></div>"
        '<svg viewBox="0 0 100 100" preserveAspectRatio="none" '
        'style="display: block; width: 100%; height: 96px; background: #8881">'
        f'<path d="{marks}" style="{pen} {style.WARN}; stroke-width: 1.5; stroke-dasharray: 3 3"/>'
        f'<path d="{line}" style="{pen} {style.ACCENT}; stroke-width: {width}; '
        'stroke-linecap: round"/></svg>'
        f'<div style="{ends}; grid-column: 2"><span>{first:,.0f}</span>'
        f"<span>{escape(curve.axis)}</span><span>{last:,.0f}</span></div></div>"
    )


def _share(value: float, low: float, high: float) -> float:
    """Halves, since the distance between two huge numbers may overflow."""
    return (value / 2 - low / 2) / span if (span := high / 2 - low / 2) else 0.5


def _number(value: float | None) -> str:
    return "not finite" if value is None else f"{value:.4g}"
