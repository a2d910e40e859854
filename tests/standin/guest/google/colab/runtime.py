import os

from google.colab import _service, errors


def unassign():
    if "TBE_RUNTIME_ADDR" not in os.environ or not _service.post("/unassign"):
        raise errors.RuntimeManagementError("The runtime could not be unassigned.")
