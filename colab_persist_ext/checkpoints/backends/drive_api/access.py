"""The short-lived permission to use Drive that a client hands to a runtime."""

import json
import os
from dataclasses import asdict, dataclass, field
from pathlib import Path

from colab_persist_ext.advice import remedy
from colab_persist_ext.base.drafts import write_atomically
from colab_persist_ext.errors import StoreError


class AccessLapsedError(StoreError):
    """The Drive token is missing or expired, until a client renews it."""

    def __init__(self, cause: str) -> None:
        renewal = remedy("Run {} on a computer that is signed in.", "status")
        super().__init__(f"{cause}, so saves are paused until a client renews it.", renewal)
        self.cause = cause


@dataclass(frozen=True)
class DriveAccess:
    """`url` is the API's origin, and `expires_at` is in seconds since the epoch."""

    url: str
    token: str = field(repr=False)
    expires_at: float
    quota_project: str | None = None

    def write(self, path: str | os.PathLike[str]) -> None:
        """Write the token atomically, to a file that only this user can read."""
        target = Path(path)
        target.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        write_atomically(target, json.dumps(asdict(self)))

    @classmethod
    def read(cls, path: str | os.PathLike[str]) -> "DriveAccess":
        try:
            saved = json.loads(Path(path).read_bytes())
            expires_at = float(saved["expires_at"])
            return cls(saved["url"], saved["token"], expires_at, saved.get("quota_project"))
        except (OSError, ValueError, KeyError, TypeError):
            pass  # A JSON error carries the file's text, so it must not be chained.
        raise AccessLapsedError(f"There is no readable Drive token in {path}")
