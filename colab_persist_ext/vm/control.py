"""What the control kernel and the keeper kernel are asked to do."""

import sys
from typing import Any

from IPython.core.getipython import get_ipython

from colab_persist_ext.protocol import calls, layout
from colab_persist_ext.protocol.records import Frame, Setup, Turn, Welcome
from colab_persist_ext.protocol.wire import Router
from colab_persist_ext.stores.drive_mount import mount_drive
from colab_persist_ext.vm.kernels import own_address
from colab_persist_ext.vm.link import Link
from colab_persist_ext.vm.terms import Terms

_here = layout.current()
_link = Link(_here)


def _boot(setup: Setup) -> Welcome:
    """Make sure that a supervisor runs. The first client's setup stands."""
    _here.create()
    is_first = Terms.propose(_here.setup, setup)
    shell: Any = get_ipython()
    return Welcome(
        **vars(_link.call(calls.Hello())),
        python=sys.version_info[:2],
        is_first=is_first,
        kernel_module=type(shell.kernel).__module__,
    )


def _relay(id: str, method: str, arguments: dict[str, Any]) -> Turn:
    return _link.call(calls.Operate(id, method, arguments))


def _exchange(
    session: str, turn: int, frames: tuple[Frame, ...], paused: tuple[int, ...]
) -> tuple[Frame, ...]:
    return _link.call(calls.ExchangeFrames(session, turn, frames, paused))


def _mount(seconds: float) -> None:
    """Only a kernel can mount Drive, since Colab asks the client for credentials through it."""
    from google.colab import drive

    _link.call(calls.Hello())  # Any call makes room on a full disk.
    mount_drive(_here.drive, seconds, drive.mount)
    _link.call(calls.WriteReport())


def _enlist() -> None:
    """Become the kernel that shows Colab when the supervisor is at work."""
    _link.call(calls.EnlistKeeper(own_address()))
    _link.call(calls.WriteReport())


router = Router()
router.add(calls.Boot, _boot)
router.add(calls.Relay, _relay)
router.add(calls.Exchange, _exchange)
router.add(calls.Mount, _mount)
router.add(calls.Enlist, _enlist)
router.add(calls.Hold, lambda: _link.call(calls.WaitForRest()))
