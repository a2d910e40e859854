"""Shared looks. Colours are the notebook theme's own, so light and dark both read well."""

from collections.abc import Sequence
from html import escape

GOOD = "var(--jp-success-color1, #388e3c)"
BAD = "var(--jp-error-color1, #d32f2f)"
WARN = "var(--jp-warn-color1, #f57c00)"
ACCENT = "var(--jp-brand-color1, #1976d2)"
MUTED = "color: var(--jp-ui-font-color2, gray)"
TEXT = (
    "font: var(--jp-ui-font-size1, 13px)/1.5 var(--jp-ui-font-family, sans-serif); "
    "color: var(--jp-ui-font-color1, inherit)"
)


def line(text: str, colour: str, details: Sequence[str] = ()) -> str:
    """A receipt or a notice as HTML. The text may come from a runtime, so it is escaped."""
    body = escape(text)
    if details:
        folded = "".join(f'<div style="{MUTED}">{escape(detail)}</div>' for detail in details)
        body = f'<details><summary style="cursor: pointer">{body}</summary>{folded}</details>'
    return (
        f'<div class="mathjax_ignore" style="{TEXT}; white-space: pre-wrap; padding-left: 8px; '
        f'overflow-wrap: break-word; border-left: 3px solid {colour}">{body}</div>'
    )
