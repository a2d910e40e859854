"""What long calls report while they run. Front ends render these; nothing below them prints."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from colab_persist_ext.advice import Advice, Remedy

Stage = Literal["provision", "restore", "checkpoint", "verify", "transfer", "cleanup", "wait"]


@dataclass(frozen=True)
class Progress:
    """A stage is under way. A total of zero means that it is unknown."""

    stage: Stage
    text: str
    files_done: int = 0
    files_total: int = 0
    bytes_done: int = 0
    bytes_total: int = 0


@dataclass(frozen=True)
class Receipt:
    """A stage has ended, and `text` says how. `details` need no action, and are folded away."""

    stage: Stage
    text: str
    ok: bool = True
    details: tuple[str, ...] = ()


@dataclass(frozen=True)
class StageEnded(Receipt):
    """A stage has ended with nothing to tell, so its progress can be taken off the screen."""

    text: str = ""


@dataclass(frozen=True)
class Notice:
    """Something that the user should know, outside any stage."""

    text: str
    warning: bool = False

    @property
    def kind(self) -> str:
        return Advice(self.text).kind

    @property
    def remedies(self) -> tuple[Remedy, ...]:
        return Advice(self.text).remedies


@dataclass(frozen=True)
class ConsentNeeded:
    """A person must open `url` before the runtime can use `resource` of theirs."""

    url: str
    resource: str = "Drive"


@dataclass(frozen=True)
class Output:
    """One Jupyter output message of remote code, such as `stream` or `display_data`."""

    kind: str
    content: dict[str, Any]
    buffers: tuple[bytes, ...] = field(default=(), repr=False)


Event = Progress | Receipt | Notice | ConsentNeeded | Output
Listener = Callable[[Event], None]


def ignore(event: Event) -> None:
    """The listener of a caller that does not watch."""


def notice(kind: str, *parts: object) -> Notice:
    return Notice(Advice(*parts, kind=kind))


def warning(kind: str, *parts: object) -> Notice:
    return Notice(Advice(*parts, kind=kind), warning=True)


def format_bytes(count: float) -> str:
    """`1536` reads as `1.5 KiB`."""
    if count < 1024:
        return f"{count:.0f} B"
    for unit in ("KiB", "MiB", "GiB"):
        count /= 1024
        if count < 1024:
            return f"{count:.1f} {unit}"
    return f"{count / 1024:.1f} TiB"


def format_duration(seconds: float) -> str:
    """`135` reads as `2 min`."""
    if seconds < 90:
        return f"{max(seconds, 0):.0f} s"
    if seconds < 90 * 60:
        return f"{seconds / 60:.0f} min"
    if seconds < 48 * 3600:
        return f"{seconds / 3600:.1f} h"
    return f"{seconds / 86400:.0f} days"


def format_count(count: int, noun: str) -> str:
    """`(2, "file")` reads as `2 files`."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_names(names: Sequence[str], most: int = 6) -> str:
    """Eight names read as `a, b, c, d, e, f and 2 more`."""
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest


def format_reasons(reasons: Mapping[str, str], most: int = 6) -> str:
    """Names that share a reason go together, as in `a, b (it hung); c (it is too large)`."""
    names: dict[str, list[str]] = {}
    for name, why in reasons.items():
        names.setdefault(why, []).append(name)
    return "; ".join(f"{format_names(group, most)} ({why})" for why, group in names.items())


def format_age(moment: float) -> str:
    return f"{format_duration(time.time() - moment)} ago"


def format_date(moment: float) -> str:
    """In local time. Unlike an age, it is still true when a saved notebook is opened."""
    return time.strftime("%Y-%m-%d %H:%M", time.localtime(moment))


def format_durability(durability: str | None) -> str:
    words = {
        "pending_drive_flush": "on its way to Drive",
        "drive_flush_confirmed": "on Drive, confirmed",
        "drive_upload_verified": "on Drive, verified",
        "bucket_verified": "in the bucket, verified",
        "local_synced": "on this computer",
    }
    return words.get(durability or "", "durability unknown")
