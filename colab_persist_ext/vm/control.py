"""What the control kernel and the keeper kernel are asked to do."""

import functools
import sys
import time
from typing import Any

from colab_persist_ext.drafts import write_atomically
from colab_persist_ext.protocol import layout, wire
from colab_persist_ext.vm.drive import mount_drive
from colab_persist_ext.vm.kernels import KernelAddress
from colab_persist_ext.vm.link import Link


@functools.cache
def _link() -> Link:
    return Link(layout.current())


def boot(setup: dict[str, Any]) -> dict[str, object]:
    """Make sure that a supervisor runs. The first client's setup stands."""
    here = layout.current()
    here.create()
    if is_first := not here.setup.exists():
        born = time.time() - setup["age"]
        write_atomically(here.setup, wire.dumps({"setup": setup, "born": born}))
    from IPython.core.getipython import get_ipython

    shell: Any = get_ipython()
    return {
        "python": sys.version_info[:2],
        "is_first": is_first,
        "kernel_module": type(shell.kernel).__module__,
        **_link().call("hello"),
    }


def relay(**request: object) -> Any:
    return _link().call("operate", **request)


def mount(seconds: float = 120) -> None:
    """Only a kernel can mount Drive, since Colab asks the client for credentials through it."""
    from google.colab import drive

    _link().call("hello")  # Any call makes room on a full disk.
    mount_drive(layout.current().drive, seconds, drive.mount)
    _link().call("write_report")


def enlist() -> None:
    """Become the kernel that shows Colab when the supervisor is at work."""
    _link().call("enlist_keeper", kernel=KernelAddress.of_this_kernel())
    _link().call("write_report")


def hold() -> None:
    _link().call("wait_for_rest")
