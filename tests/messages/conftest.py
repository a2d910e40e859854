import os
import re
from pathlib import Path

import pytest

from colab_persist_ext import ColabPersistError
from colab_persist_ext.events import Notice, Receipt
from colab_persist_ext.presentation.remedies import for_notebook

_VARYING = {
    r"\d{4}-\d\d-\d\d \d\d:\d\d": "YYYY-MM-DD hh:mm",
    r"\b([0-9a-f]{16}|[0-9a-f]{10})\b": lambda id: "#" * len(id[0]),
}
_MEASURED = {
    r"\b[\d.]+ (s|min)\b": "TIME",
    r"\b[\d.]+ (B|KiB)\b": "SIZE",
    r"\d+\.\d\d units": "N units",
}


class Screen:
    """A listener that writes down what a notebook would show. `!` marks a warning, `>` a fold."""

    def __init__(self):
        self.lines = []

    def __call__(self, event):
        if isinstance(event, Notice | Receipt) and event.text:
            is_warning = event.warning if isinstance(event, Notice) else not event.ok
            self.show(event.text, "! " * is_warning)
            for detail in getattr(event, "details", ()):
                self.show(detail, "    > ")

    def show(self, text, mark=""):
        self.lines.append(mark + _masked(for_notebook(text), _MEASURED))

    def step(self, title, call, *arguments, **options):
        self.lines.append(f"\n## {title}")
        try:
            return call(*arguments, **options, listener=self)
        except ColabPersistError as error:
            self.show(error, f"{type(error).__name__}: ")


def _masked(text, patterns):
    for pattern, replacement in patterns.items():
        text = re.sub(pattern, replacement, text)
    return text


@pytest.fixture
def screen():
    return Screen()


@pytest.fixture
def check_snapshot(request):
    """Compares lines with the file that is named after the test. UPDATE_SNAPSHOTS=1 rewrites it."""

    def check(lines):
        name = request.node.name.removeprefix("test_")
        file = Path(__file__).parent / "snapshots" / f"{name}.txt"
        text = _masked("\n".join(lines), _VARYING).strip() + "\n"
        if os.environ.get("UPDATE_SNAPSHOTS"):
            file.write_text(text, "utf-8")
        assert text == file.read_text("utf-8")

    return check
