import os

from google.colab import _service


class RuntimeManagementError(Exception):
    """The runtime could not ask for its own release."""


def unassign():
    if "TBE_RUNTIME_ADDR" not in os.environ or not _service.post("/unassign"):
        raise RuntimeManagementError("The runtime could not be unassigned.")
