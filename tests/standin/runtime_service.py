"""What a VM finds at `$TBE_RUNTIME_ADDR`: Colab's release route, and our stand-in for DriveFS."""

import asyncio
import threading
from pathlib import Path

from tornado.web import HTTPError

from tests.standin.web import Handler


class RuntimeService(Handler):
    service = "runtime"

    @property
    def vm(self):
        return self.settings["vm"]


class Unassign(RuntimeService):
    async def post(self):
        await self.finish()
        if not self.faults.release_ignored:
            await asyncio.to_thread(self.vm.destroy, "self-released")


class Mount(RuntimeService):
    async def post(self):
        if not self.vm.has_drive_credentials or self.faults.occurs("mount_failures"):
            raise HTTPError(500)
        if self.faults.second_mount_failing and self.vm.mount.path:
            raise HTTPError(500)
        await asyncio.to_thread(self.vm.mount.attach, Path(self.request.body.decode()))
        if self.faults.occurs("mount_drops"):
            threading.Thread(target=self.vm.mount.die_with_a_checkpoint, daemon=True).start()


class Flush(RuntimeService):
    async def post(self):
        await self.wait_while("flush_held")
        lag = self.faults.unmount_lag
        if self.faults.flush_failing or not await asyncio.to_thread(self.vm.mount.flush, lag):
            raise HTTPError(500)


class Kill(RuntimeService):
    async def post(self):
        await asyncio.to_thread(self.vm.mount.make_way, Path(self.request.body.decode()))


class UserCredentials(RuntimeService):
    def post(self):
        if "auth_user_ephemeral" not in self.vm.credentials:
            raise HTTPError(404)


ROUTES = [
    ("/unassign", Unassign),
    ("/drivefs/mount", Mount),
    ("/drivefs/flush", Flush),
    ("/drivefs/kill", Kill),
    ("/user-credentials", UserCredentials),
]
