"""What callers pass to the engine and get back. Every result is made of JSON-able fields."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

from colab_persist_ext.errors import InvalidRequestError

Kind = Literal["timed", "manual", "final"]


@dataclass(frozen=True)
class Checkpoint:
    """An immutable copy of a workspace. `files` counts regular files and links."""

    snapshot: str
    project: str
    parent: str | None
    sequence: int
    created_at: float
    kind: Kind
    message: str
    writer: str
    files: int
    size: int
    stale: tuple[str, ...]
    """Files that could not be read consistently. It holds their older version, if any."""
    left_out: tuple[str, ...]
    """A sample of the excluded paths, shallowest first. Folders end in a slash."""
    durability: str | None = None
    """Whether it has safely reached the store. The engine cannot know, so the caller sets it."""
    session_size: int = 0
    """The bytes of what is saved beside the files, which is mostly variables."""


@dataclass(frozen=True)
class SaveOptions:
    """What a save takes in, and how it shares the machine."""

    exclude: tuple[str, ...] = ()
    """Patterns as in `.gitignore`, applied after the defaults and `.colabignore`."""
    max_bytes: int = 50 << 30
    secrets: tuple[bytes, ...] = field(default=(), repr=False)
    """A file that holds one of these is left out."""
    low_priority: bool = False
    patience: float = 2.0
    """Seconds that a file which is open for writing must stay unchanged to be saved."""
    created_at: float | None = None
    """The time to record in place of now, for an imported checkpoint."""
    is_private: Callable[[str, bool], bool] = lambda path, is_folder: False
    """Picks paths that stay behind whatever the patterns say."""

    def __post_init__(self) -> None:
        # One string would pass for a list of one-letter patterns, and `*` excludes everything.
        if isinstance(self.exclude, str):
            raise InvalidRequestError(f"exclude takes several patterns. Use ({self.exclude!r},).")
        if not all(isinstance(secret, bytes) for secret in self.secrets):
            raise InvalidRequestError("secrets takes a tuple of bytes. Encode each as UTF-8.")
        if self.max_bytes <= 0 or self.patience < 0:
            raise InvalidRequestError("Make max_bytes positive, and patience zero or more.")


@dataclass(frozen=True)
class Headroom:
    """What the caller knows of the room that saves need, and how it can make more."""

    reserve: int = 0
    """Bytes that a timed save must leave free for a final save, besides those for its files."""
    usual: int = 0
    """The bytes that a save usually writes. A timed save needs this much room to begin."""
    make: Callable[[int], int] = lambda needed: 0
    """Tries to free this many bytes, and returns how many it has."""


@dataclass(frozen=True)
class Saved:
    """If not `created`, `checkpoint` is the earlier one that already holds the workspace."""

    checkpoint: Checkpoint
    created: bool
    bytes_written: int
    objects_written: int
    left_out: tuple[str, ...] = ()
    """What this save left out, which may be more than an earlier checkpoint names."""
    bytes_rewritten: int = 0
    """The part of `bytes_written` that replaces data of the previous checkpoint."""
    kept_for_files: int = 0
    """The bytes that this timed save left free for the files of a final save."""


@dataclass(frozen=True)
class Unsaved:
    """The files whose content is not in the last checkpoint."""

    written: tuple[str, ...]
    """The files that are new, rewritten or unreadable."""
    appended: dict[str, int]
    """For each file that has only grown, the bytes that it has gained."""


@dataclass(frozen=True)
class Restored:
    checkpoint: Checkpoint
    passed_over: tuple[str, ...]
    """Newer checkpoints that could not be used, each as `id: why`."""


@dataclass(frozen=True)
class Listing:
    checkpoints: tuple[Checkpoint, ...]
    """The checkpoints that are whole, newest first."""
    passed_over: tuple[str, ...]
    """The checkpoints that are not whole, each as `id: why`."""
    heads: tuple[str, ...]
    """Checkpoints that no other continues. Two mean that two writers forked the history."""


@dataclass(frozen=True)
class Verification:
    checked: int
    """The number of checkpoints."""
    damaged: tuple[str, ...]
    """The checkpoints that cannot be restored, each as `id: why`."""
    damaged_ids: tuple[str, ...] = ()


@dataclass(frozen=True)
class Pruned:
    """What was removed."""

    checkpoints: int
    bytes: int
