"""The progress bar of one stage."""

import time
from html import escape

import ipywidgets

from colab_persist_ext.events import ConsentNeeded, Progress, format_bytes, format_duration
from colab_persist_ext.presentation import style

_REDRAW_SECONDS = 0.1
_RATE_SECONDS = 0.5  # A rate over a shorter time would be noise.


class StageBar:
    def __init__(self) -> None:
        self._bar = ipywidgets.FloatProgress(0, max=1, layout={"width": "180px", "flex": "none"})
        self._label = ipywidgets.HTML()
        self.widget = ipywidgets.HBox([self._bar, self._label], layout={"align_items": "center"})
        self._step: Progress | None = None
        self._steps = 0
        self._step_began = self._drawn = 0.0

    def update(self, progress: Progress) -> None:
        now = time.monotonic()
        if self._step is None or progress.text != self._step.text:
            self._step, self._step_began = progress, now
            self._steps += 1
        elif progress.bytes_total and now - self._drawn < _REDRAW_SECONDS:
            return
        self._drawn = now
        if progress.bytes_total:
            self._bar.value = progress.bytes_done / progress.bytes_total
        elif progress.files_total:
            self._bar.value = (progress.files_done + 1) / (progress.files_total + 1)
        else:  # Nobody knows how many steps remain, so each covers part of the rest.
            self._bar.value = max(self._bar.value, 1 - 0.75**self._steps)
        details = " · ".join(self._details(progress, self._step, now - self._step_began))
        self._show(f'{escape(progress.text)} <span style="{style.MUTED}">{details}</span>')

    def ask_for_consent(self, consent: ConsentNeeded) -> None:
        self._bar.bar_style = "warning"
        self._show(
            f'<a href="{escape(consent.url)}" target="_blank" rel="noopener" '
            f'style="color: {style.ACCENT}; '
            'font-weight: 600; text-decoration: underline">'
            f"Allow this runtime to use {consent.resource}</a>"
            ". Each new runtime asks once, and this goes on by itself."
        )

    def close(self) -> None:
        for widget in (self.widget, self._bar, self._label):
            for part in (widget.layout, getattr(widget, "style", None), widget):
                if part is not None:
                    part.close()

    def _show(self, html: str) -> None:
        self._label.value = f'<div style="{style.TEXT}; padding: 4px">{html}</div>'

    @staticmethod
    def _details(progress: Progress, first: Progress, seconds: float) -> list[str]:
        if not progress.bytes_total:
            return []
        details = [f"{format_bytes(progress.bytes_done)} of {format_bytes(progress.bytes_total)}"]
        if progress.files_total:
            details.insert(0, f"{progress.files_done:,} of {progress.files_total:,} files")
        if seconds > _RATE_SECONDS and progress.bytes_done > first.bytes_done:
            rate = (progress.bytes_done - first.bytes_done) / seconds
            left = format_duration((progress.bytes_total - progress.bytes_done) / rate)
            details += [f"{format_bytes(rate)}/s", f"{left} left"]
        return details
