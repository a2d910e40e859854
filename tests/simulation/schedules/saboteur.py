"""The faults of a schedule, and the provider through which some of them strike."""

import errno
from dataclasses import replace

from colab_persist_ext import AllocationRefusedError, ProviderError, providers
from colab_persist_ext.providers.hardware import Hardware
from tests.simulation.world import SimulatedProvider, World
from tests.support.bucket_proxy import FULL, THROTTLED

FOREIGN = "someone-elses"
# These strike at one message of a step.
SUDDEN = ("interrupt", "interrupt_after", "lost_reply", "nap", "reclaim", "server_restart")
# These last for a whole step.
LASTING = ("slow_line", "full_disk", "listing_down", "release_ignored", "other_hardware")


class Saboteur:
    def __init__(self, world, referee):
        self._world, self.referee = world, referee
        self.fault, self._countdown = None, 0
        self._struck = set()

    def arm(self, fault, moment):
        self.fault, self._countdown = fault, moment

    def __call__(self, deliver):
        world, fault = self._world, self.fault
        if fault == "slow_line":
            world.clock.advance(4)
        self._countdown -= 1
        if self._countdown != -1:
            fault = None
        if fault == "interrupt":
            raise KeyboardInterrupt
        self.strike(fault)
        reply = deliver()
        world.settle()
        if fault == "interrupt_after":
            raise KeyboardInterrupt
        if fault == "nap":
            world.clock.advance(2000)
        if fault in ("lost_reply", "nap", "server_restart"):
            raise ConnectionError
        return reply

    def finish(self):
        """What needs no message strikes now, if the step had too few."""
        if self._countdown >= 0:
            self.strike(self.fault)
        self.fault = None

    def strike(self, fault):
        for machine in self._world.live:
            if fault == "reclaim":
                machine.end("reclaimed")
            elif fault == "server_restart":
                machine.restart_server()
        self._world.settle()

    def copy_unless_full(self, source, file, size):
        file.write(source.read(100 if self.fault == "full_disk" else -1))
        if self.fault == "full_disk":
            raise OSError(errno.ENOSPC, "No space left on device")

    def meddle(self, proxy, request):
        """On the way to a bucket. A bad line strikes the first try of each request."""
        if self.fault == "full_disk" and request.method == "PUT":
            return FULL
        identity = request.method, request.path, request.headers.get("range")
        if self.fault in ("lost_reply", "slow_line") and identity not in self._struck:
            self._struck.add(identity)
            return THROTTLED if self.fault == "slow_line" else proxy.lose_reply(request)
        return proxy.forward(request)


class UnreliableProvider(SimulatedProvider):
    stores = ("folder", "bucket")

    def allocate(self, key, hardware, timeout):
        def grant():
            saboteur.referee.note_request(key)
            if key not in World.current.machines:
                is_other = saboteur.fault == "other_hardware"
                granted = replace(hardware, accelerator="G4") if is_other else hardware
                SimulatedProvider().allocate(key, granted, timeout)
            if World.current.machines[key].fate:
                raise AllocationRefusedError("The machine of this request has come and gone.")
            return SimulatedProvider().find(key, hardware)

        saboteur = World.current.saboteur
        return _over_the_line(grant)

    def machines(self):
        if World.current.saboteur.fault == "listing_down":
            raise ProviderError("The listing is down.")
        return [
            *_over_the_line(super().machines),
            providers.Machine(FOREIGN, Hardware("T4"), "", {}),
        ]

    def release(self, endpoint):
        saboteur = World.current.saboteur
        saboteur.referee.note_release(endpoint)
        if saboteur.fault != "release_ignored" and endpoint != FOREIGN:
            _over_the_line(lambda: SimulatedProvider().release(endpoint))


def _over_the_line(call):
    try:
        return World.current.send(call)
    except ConnectionError:
        raise ProviderError("The provider gave no answer.") from None
