"""Starts the supervisor as a daemon, and exits once one listens."""

import fcntl
import os
import signal
import sys

from colab_persist_ext.vm import layout


def main() -> None:
    here = layout.current()
    ready, announce = os.pipe()
    if os.fork():
        os.close(announce)
        sys.exit(0 if os.read(ready, 1) else 1)
    # An idle kernel ignores SIGINT, and jobs would inherit that through us.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with (here.home / "starting.lock").open("w") as starting:
        fcntl.flock(starting, fcntl.LOCK_EX)
        running = (here.home / "running.lock").open("w")
        try:
            fcntl.flock(running, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.write(announce, b"1")
            return
        from colab_persist_ext.vm.supervisor.service import Supervisor

        supervisor = Supervisor(here)
    os.write(announce, b"1")
    supervisor.serve()


if __name__ == "__main__":
    main()
