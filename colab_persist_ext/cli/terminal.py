"""Shows events as they come. Results go to stdout, and progress and warnings to stderr."""

import shutil
import sys
import threading
from dataclasses import dataclass
from typing import TextIO

from colab_persist_ext.advice import Advice
from colab_persist_ext.events import (
    ConsentNeeded,
    Event,
    Notice,
    Output,
    Progress,
    Receipt,
    StageEnded,
)
from colab_persist_ext.presentation.remedies import for_terminal
from colab_persist_ext.presentation.text import progress_text


@dataclass(frozen=True)
class Answer:
    """How a command ends: `data` is printed under --json, and `text` otherwise."""

    data: object
    text: str = ""
    exit_code: int = 0


class Terminal:
    def __init__(self, stdout_is_data: bool) -> None:
        self._results = sys.stderr if stdout_is_data else sys.stdout
        self._lock = threading.RLock()
        self._progress_width = 0
        self._mid_line = False

    def listen(self, event: Event) -> None:
        match event:
            case Progress("wait", text) if not sys.stderr.isatty():  # Else it would be silent.
                self.say(f"{text}.")
            case Progress():
                self._draw(progress_text(event))
            case StageEnded():
                self.clear()
            case Receipt(ok=False, text=text) | Notice(warning=True, text=text):
                self.say(Advice("Warning:", text))
            case Receipt(text=text) | Notice(text=text):
                self.say(text)
            case ConsentNeeded(url, resource):
                self.say(
                    f"Open this link and allow {resource}. The work then goes on by itself.\n{url}"
                )
            case Output("stream", content):
                self.write(self._results, content["text"])

    def report(self, event: Event) -> None:
        """The listener of a command whose receipts are its result."""
        if type(event) is Receipt and event.ok:
            self.write(self._results, f"{for_terminal(event.text)}\n")
        else:
            self.listen(event)

    def show_progress(self, event: Event) -> None:
        """A listener that shows only progress, for a command that prints its own result."""
        self.listen(event if isinstance(event, Progress | ConsentNeeded) else StageEnded("verify"))

    def say(self, text: str) -> None:
        self.write(sys.stderr, "\n" * self._mid_line + f"{for_terminal(text)}\n")

    def fail(self, kind: str, message: str, exit_code: int) -> Answer:
        self.say(Advice("Error:", message))
        return Answer({"error": {"type": kind, "message": for_terminal(message)}}, "", exit_code)

    def write(self, stream: TextIO, text: str) -> None:
        encoding = stream.encoding or "utf-8"
        with self._lock:
            self.clear()
            stream.write(text.encode(encoding, "backslashreplace").decode(encoding))
            stream.flush()
            self._mid_line = not text.endswith("\n")

    def clear(self) -> None:
        self._draw("")

    def _draw(self, text: str) -> None:
        with self._lock:
            if not (sys.stderr.isatty() and (text or self._progress_width)):
                return
            text = text[: shutil.get_terminal_size().columns - 1]
            # Erase with spaces, since an older Windows console would print an escape code.
            blank = f"\r{' ' * self._progress_width}\r"
            sys.stderr.write("\n" * self._mid_line + blank + text)
            sys.stderr.flush()
            self._progress_width, self._mid_line = len(text), False
