"""Fixtures that give a test somewhere to run: the local provider, or the stand-in for Colab."""

import os
import signal
import threading
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import psutil
import pytest

from colab_persist_ext import SessionManager
from colab_persist_ext.events import Notice, Output, Receipt
from colab_persist_ext.manager.lifecycle.handover import Address
from colab_persist_ext.providers.local import LocalProvider
from tests.standin import ColabStandIn
from tests.support.waiting import until


class Events(list):
    """A listener that keeps what it hears."""

    def __call__(self, event):
        self.append(event)

    def of(self, kind):
        return [event for event in self if isinstance(event, kind)]

    @property
    def printed(self):
        return "".join(e.content["text"] for e in self.of(Output) if e.kind == "stream")

    @property
    def told(self):
        """With the details that a notebook folds away."""
        said = ((e.text, *getattr(e, "details", ())) for e in self.of(Notice | Receipt))
        return "\n".join(text for texts in said for text in texts if text)


@dataclass
class Site:
    """One computer's home, and the provider that it uses. `colab` is None for the local one."""

    home: Path
    colab: ColabStandIn | None = None
    managers: list = field(default_factory=list)

    @property
    def settings(self):
        if self.colab is None:
            return {"provider": "local", "home": str(self.home)}
        account = {"colab_url": self.colab.url, "credentials": str(self.colab.credentials)}
        return {"provider": "colab", "home": str(self.home), **account}

    def manager(self, **settings):
        self.managers.append(SessionManager(**self.settings | settings))
        return self.managers[-1]

    def environment(self, **settings):
        """For a kernel, a server or a command that is to use this site."""
        chosen = self.settings | settings
        return os.environ | {f"COLAB_PERSIST_{k.upper()}": str(v) for k, v in chosen.items()}

    def machines(self):
        """The endpoints that exist, whatever the ledger believes."""
        found = self.colab.vms if self.colab else LocalProvider(self.home).machines()
        return [machine.endpoint for machine in found]

    def content(self):
        """The `content` folder of the one machine."""
        if self.colab:
            return self.colab.vm.content
        (endpoint,) = self.machines()
        return self.home / "runtimes" / endpoint / "root" / "content"

    def workspace(self, project="default"):
        return self.content() / "workspaces" / project

    def reclaim(self):
        """Take the one machine away without warning."""
        if self.colab:
            self.colab.vm.reclaim()
        else:
            LocalProvider(self.home).release(*self.machines())

    def processes(self):
        """Those of this site's local runtimes."""
        return [
            process
            for process in psutil.process_iter(["environ"])
            if (process.info["environ"] or {})
            .get("COLAB_LOCAL_RUNTIME", "")
            .startswith(str(self.home))
        ]

    def watcher(self):
        """The process of this site's watcher, if one is running."""
        address = Address.of(self.home)
        return address and psutil.Process(address.process.pid)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for manager in self.managers:
            manager.close()
        with suppress(psutil.NoSuchProcess):
            if watcher := self.watcher():
                watcher.kill()
        for folder in self.home.glob("runtimes/local-*"):
            LocalProvider(self.home).release(folder.name)
        assert not self.processes()


@pytest.fixture
def local(sandbox, tmp_path):
    with Site(tmp_path / "home") as site:
        yield site


@pytest.fixture
def cloud(colab, tmp_path):
    with Site(tmp_path / "home", colab) as site:
        yield site


@pytest.fixture(params=["local", "cloud"])
def site(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="module")
def shared_local(sandbox, tmp_path_factory):
    """One local site for a whole module, since a runtime takes seconds to start."""
    with Site(tmp_path_factory.mktemp("shared") / "home") as site:
        yield site


@pytest.fixture(scope="module")
def shared_cloud(sandbox, tmp_path_factory):
    """Likewise, on the stand-in."""
    with ColabStandIn() as colab, Site(tmp_path_factory.mktemp("shared") / "home", colab) as site:
        yield site


@pytest.fixture
def events():
    return Events()


def printed(manager, code, **options):
    heard = Events()
    manager.run_cell(code, listener=heard, **options)
    return heard.printed


def detached(manager, code, **options):
    """The log of a cell that ran as a job, and completed."""
    job = manager.job(manager.detach_cell(code, **options).id, follow=True)
    assert job.status == "completed", job
    return job.log_tail


def interrupted(call, when):
    """Make a call on the main thread, and interrupt it as Ctrl-C does once `when()` holds."""

    def interrupt():
        until(when)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    threading.Thread(target=interrupt, daemon=True).start()
    with pytest.raises(KeyboardInterrupt):
        call()
