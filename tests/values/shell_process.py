"""An IPython shell that runs one cell for each line of JSON that it reads."""

import gc
import json
import sys
import traceback
from pathlib import Path

from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

from colab_persist_ext.errors import ColabPersistError
from colab_persist_ext.vm import values


class Commands:
    def __init__(self):
        self.shell = InteractiveShell.instance(config=Config(HistoryManager={"enabled": False}))
        self.shell.showtraceback = lambda *arguments, **options: None
        self.unloaded = {}

    def run(self, cell):
        self.shell.run_cell(cell, store_history=True).raise_error()

    def evaluate(self, expression):
        return self.shell.ev(expression)

    def reset(self):
        """As good as a new process, at a fraction of the time."""
        gc.freeze()  # IPython collects on reset, which is slow once pandas is imported.
        self.shell.reset()
        self.unloaded.clear()
        self.shell.compile.reset_compiler_flags()
        values.classes._travelled.clear()

    def pack(self, name, python, path):
        parcel = values.pack(name, self.shell.user_ns[name], python and tuple(python))
        with open(path, "wb") as file:
            file.writelines(parcel.parts)

    def unpack(self, name, path):
        self.shell.user_ns[name] = values.unpack(Path(path), name, self.shell.user_ns)

    def save(self, folder, max_bytes, secrets):
        variables, limits = values.user_variables(self.shell), values.Limits(max_bytes, secrets)
        snapshot = values.Snapshot(variables, Path(folder), limits, unloaded=self.unloaded)
        snapshot.commit()
        return vars(snapshot.report)

    def load(self, folder):
        return vars(
            values.load_namespace(self.shell, Path(folder), set_aside=self.unloaded.__setitem__)
        )


def serve():
    replies, sys.stdout = sys.stdout, sys.stderr
    commands = Commands()
    for line in sys.stdin:
        name, *arguments = json.loads(line)
        try:
            reply = {"result": getattr(commands, name)(*arguments)}
        except ColabPersistError as error:
            reply = {"error": type(error).__name__, "message": str(error)}
        except Exception:
            reply = {"error": None, "message": traceback.format_exc()}
        print(json.dumps(reply, default=repr), file=replies, flush=True)


if __name__ == "__main__":
    # The shell is about to become `__main__`, so this code must live under another name.
    from tests.values import shell_process

    shell_process.serve()
