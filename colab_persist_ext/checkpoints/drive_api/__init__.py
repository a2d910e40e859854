"""A store that uses Drive's REST API, and so needs no mount and no consent for each runtime."""

from .access import AccessLapsedError, DriveAccess
from .client import Backoff
from .store import DriveApiStore

__all__ = ["AccessLapsedError", "Backoff", "DriveAccess", "DriveApiStore"]
