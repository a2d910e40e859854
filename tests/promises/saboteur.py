"""Carries out the faults of a schedule. Each public method but `mend` is one of them."""

import os
import signal
import threading
from contextlib import suppress

import requests

from tests.promises.evidence import supervisor_pid
from tests.standin.faults import Faults
from tests.standin.switches import PLAINEST

_NAP_SECONDS = 2.5


class Saboteur:
    def __init__(self, colab, chance):
        self.victim = None
        self._colab = colab
        self._faults = colab.faults
        self._chance = chance
        self._from_earlier_steps = []

    def mend(self):
        for name in set(Faults.__slots__) - set(PLAINEST):  # The proxy stays as it is.
            setattr(self._faults, name, getattr(Faults(), name))
        self._colab.drive.full = False
        for vm in self._vms():
            (vm.disk / "hog").unlink(missing_ok=True)
        self._from_earlier_steps = list(self._colab.access_tokens.issued)

    def kill(self):
        self.victim.kill()

    def interrupt(self):
        self.victim.signal(signal.SIGINT)

    def nap(self):
        self.victim.signal(signal.SIGSTOP)
        self.drop_websockets()
        threading.Timer(_NAP_SECONDS, self.victim.signal, [signal.SIGCONT]).start()

    def slow_line(self):
        self._faults.latency = 0.15

    def fill_disk(self):
        for vm in self._vms():
            with suppress(OSError), open(vm.disk / "hog", "wb", 0) as file:
                while True:
                    file.write(bytes(1 << 20))

    def restart_server(self):
        for vm in self._vms():
            with suppress(requests.RequestException):  # It has been released meanwhile.
                vm.server.lose_kernels()
        self.drop_websockets()

    def reclaim(self):
        for vm in self._vms():
            with self._colab.drive.lock:  # Drive has got some of what was not flushed.
                vm.mount.upload(only=lambda path: self._chance.random() < 0.8)
            vm.reclaim()

    def lose_replies(self):
        self._faults.replies_lost = self._chance.randint(1, 2)

    def drop_websockets(self):
        for vm in self._vms():
            vm.drop_websockets(replay=self._chance.random() < 0.5)

    def expire_tokens(self):
        self._faults.stale_token_status = self._chance.choice([401, 404])
        self._colab.proxy_tokens.expire_all()
        # Google's refusal of an access token that is moments old would mean a bad sign-in.
        self._colab.access_tokens.expire(self._from_earlier_steps)
        self.drop_websockets()  # A socket shows its token only once.

    def fail_flush(self):
        self._faults.flush_failing = True

    def kill_mount(self):
        with self._colab.drive.lock:
            for vm in self._vms():
                if vm.mount.state == "mounted":
                    vm.mount.die()

    def fill_drive(self):
        self._colab.drive.full = True

    def kill_supervisor(self):
        for vm in self._vms():
            with suppress(FileNotFoundError, KeyError, ProcessLookupError):
                os.kill(supervisor_pid(vm), signal.SIGKILL)

    def break_listing(self):
        self._faults.listing_down = True

    def omit_from_listing(self):
        self._faults.listing_omissions = 1

    def ignore_release(self):
        self._faults.release_ignored = True

    def lose_assignment(self):
        self._faults.assign_reply_lost = True

    def grant_other_hardware(self):
        self._faults.granted_accelerator = "G4"

    def _vms(self):
        return [vm for vm in self._colab.vms if vm.notebook_hash]
