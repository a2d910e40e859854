"""A VM of the stand-in with a kernel on it, for the tests of the stand-in itself."""

import uuid
import zipfile

import requests

from colab_persist_ext.providers.colab import ColabProvider
from colab_persist_ext.providers.hardware import Hardware
from tests.providers.kernel import Kernel

PRELUDE = """
import os, subprocess, sys, time
from pathlib import Path
from google.colab import drive

root = os.getcwd() + "/drive"
mine = Path(root, "MyDrive")

def mounted():
    in_table = f"{root} fuse.drive" in open("/proc/mounts").read()
    return os.path.ismount(root), in_table, os.path.isdir(mine)

def in_child(code):
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    print((done.stdout + done.stderr).strip().rpartition("\\n")[2])
"""
FLUSH = "in_child('from google.colab import drive; drive.flush_and_unmount()')"


class Rental:
    def __init__(self, colab, home):
        self.colab = colab
        self.provider = ColabProvider(home, colab.credentials, colab.url)
        self.machine = self.provider.allocate(str(uuid.uuid4()), Hardware("L4"), 30)
        self.vm = colab.vms[-1]
        self.kernel = Kernel(self.machine)
        self.run = self.kernel.run
        assert self.run(PRELUDE) == ""

    def mount(self):
        self.provider.authorize_drive(self.machine.endpoint)
        return self.run("drive.mount(root)")

    def sent(self, code, *kinds, answer=True):
        """The messages of these types that the code causes."""
        messages = self.kernel.messages(self.kernel.start(code), answer)
        return [message for message in messages if message["msg_type"] in kinds]

    def request(self, method, path, **options):
        headers = {**self.machine.headers, **options.pop("headers", {})}
        return requests.request(method, self.machine.url + path, headers=headers, **options)


def write_wheel(folder, name, version):
    wheel, info = folder / f"{name}-{version}-py3-none-any.whl", f"{name}-{version}.dist-info"
    with zipfile.ZipFile(wheel, "w") as archive:
        archive.writestr(f"{name}.py", f"__version__ = '{version}'")
        archive.writestr(f"{info}/METADATA", f"Name: {name}\nVersion: {version}")
        archive.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true")
        archive.writestr(f"{info}/RECORD", "")
    return wheel
