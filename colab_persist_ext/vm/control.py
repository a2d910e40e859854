"""What the control kernel and the keeper kernel are asked to do."""

import os
import sys
import threading
from contextlib import closing
from typing import Any

from IPython.core.getipython import get_ipython

from colab_persist_ext.base.drafts import write_atomically
from colab_persist_ext.base.logs import logged
from colab_persist_ext.errors import ColabPersistError, TransferError
from colab_persist_ext.protocol import calls, envelopes, layout
from colab_persist_ext.protocol.records import Frame, Setup, Turn, Welcome
from colab_persist_ext.protocol.terms import Terms
from colab_persist_ext.protocol.wire import Router, dumps
from colab_persist_ext.stores.drive_mount import MOUNTING_KERNEL, mount_drive
from colab_persist_ext.vm.kernels import own_address
from colab_persist_ext.vm.link import Link

_here = layout.current()
_link = Link(_here)
_published: set[str] = set()


def _boot(setup: Setup) -> Welcome:
    """Make sure that a supervisor runs. The first client's setup stands."""
    _here.create()
    is_first = Terms.propose(_here.setup, setup)
    return Welcome(
        **vars(_link.call(calls.Hello())),
        python=sys.version_info[:2],
        is_first=is_first,
        kernel_module=type(_kernel()).__module__,
    )


def _relay(id: str, method: str, arguments: dict[str, Any]) -> Turn:
    turn = _link.call(calls.Operate(id, method, arguments))
    if turn.reply is None and id not in _published:
        _published.add(id)
        parent = _kernel().get_parent("shell")
        threading.Thread(target=_publish_turns, args=(id, parent), daemon=True).start()
    return turn


def _publish_turns(id: str, parent: dict[str, Any]) -> None:
    """On a thread, since all clients share this kernel."""
    kernel, last = _kernel(), None
    with closing(Link(_here)) as link, logged(ColabPersistError):
        while turn := link.call(calls.WatchOperation(id)):
            if turn != last:
                content = envelopes.display_of(envelopes.TURN, {id: (last := turn)})
                kernel.session.send(kernel.iopub_socket, "display_data", content, parent)
            if turn.reply is not None:
                break
    _published.discard(id)


def _put_blob(name: str, offset: int, length: int) -> None:
    buffers = _kernel().get_parent("shell").get("buffers") or []
    if list(map(len, buffers)) != [length]:
        raise TransferError("The data did not arrive.")
    with open(os.open(_here.blobs / name, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
        file.seek(offset)
        file.write(buffers[0])


def _kernel() -> Any:
    shell: Any = get_ipython()
    return shell.kernel


def _exchange(
    session: str, turn: int, frames: tuple[Frame, ...], paused: tuple[int, ...]
) -> tuple[Frame, ...]:
    return _link.call(calls.ExchangeFrames(session, turn, frames, paused))


def _mount(seconds: float) -> None:
    """Only a kernel can mount Drive, since Colab asks the client for credentials through it."""
    from google.colab import drive

    _link.call(calls.Hello())  # Any call makes room on a full disk.
    write_atomically(_here.home / MOUNTING_KERNEL, dumps(own_address()))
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
router.add(calls.PutBlob, _put_blob)
router.add(calls.Mount, _mount)
router.add(calls.Enlist, _enlist)
router.add(calls.Hold, lambda: _link.call(calls.WaitForRest()))
