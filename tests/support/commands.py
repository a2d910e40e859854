import json
import os
from dataclasses import dataclass

import pytest

from colab_persist_ext.cli import main


@dataclass
class Ran:
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Runs `colab-persist` for a site, in `tmp_path`. In this process, which saves its imports."""
    monkeypatch.chdir(tmp_path)

    def run(site, line, *more, **settings):
        with monkeypatch.context() as patch:
            for name, value in site.environment(**settings).items() - os.environ.items():
                patch.setenv(name, value)
            try:
                code = main([*line.split(), *map(str, more)])
            except SystemExit as exit:
                code = exit.code
        return Ran(code, *capsys.readouterr())

    return run
