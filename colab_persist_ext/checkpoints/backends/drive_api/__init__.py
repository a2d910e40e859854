"""A store that uses Drive's REST API, and so needs no mount and no consent for each runtime."""

from colab_persist_ext.checkpoints.backends.drive_api.access import AccessLapsedError, DriveAccess
from colab_persist_ext.checkpoints.backends.drive_api.store import DriveApiStore

__all__ = ["AccessLapsedError", "DriveAccess", "DriveApiStore"]
