"""Real IPython shells, each in an interpreter of its own."""

import json
import os
import subprocess
import textwrap
from pathlib import Path

from colab_persist_ext import errors
from colab_persist_ext.vm.values import NamespaceReport

CHECKOUT = Path(__file__).parents[2]


class Notebook:
    def __init__(self, python, folder):
        self.folder = folder
        self._process = subprocess.Popen(
            [python, "-m", "tests.values.shell_process"],
            cwd=folder,
            env=os.environ
            | {
                "PYTHONPATH": os.pathsep.join([os.environ["PYTHONPATH"], str(CHECKOUT)]),
                "IPYTHONDIR": str(folder / "ipython"),
            },
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._process.kill()
        self._process.communicate()

    def __getitem__(self, expression):
        return self._ask("evaluate", expression)

    @property
    def python(self):
        return self["__import__('sys').version_info[:2]"]

    def run(self, *cells):
        for cell in cells:
            self._ask("run", textwrap.dedent(cell).strip())

    def reset(self):
        self._ask("reset")
        return self

    def pack(self, name, python=None):
        path = self.folder / "parcel"
        self._ask("pack", name, python, path)
        return path

    def unpack(self, name, path):
        self._ask("unpack", name, path)

    def send(self, receiver, *names):
        for name in names:
            receiver.unpack(name, self.pack(name, receiver.python))

    def save(self, folder, max_bytes=1 << 30, secrets=()):
        return _report(**self._ask("save", folder, max_bytes, secrets))

    def load(self, folder):
        return _report(**self._ask("load", folder))

    def _ask(self, *request):
        print(json.dumps(request, default=str), file=self._process.stdin, flush=True)
        line = self._process.stdout.readline()
        if not line:
            raise EOFError("the shell has died")
        reply = json.loads(line)
        if "error" in reply:
            raise (getattr(errors, reply["error"]) if reply["error"] else AssertionError)(
                reply["message"]
            )
        return reply["result"]


def _report(**fields):
    return NamespaceReport(**{k: tuple(v) if isinstance(v, list) else v for k, v in fields.items()})
