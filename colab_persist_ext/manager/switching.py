"""Moves a runtime's projects to other hardware."""

from colab_persist_ext.errors import (
    CheckpointError,
    ConsentError,
    KernelStartError,
    ProviderError,
    ReleaseUnverifiedError,
)
from colab_persist_ext.events import Listener, Notice
from colab_persist_ext.manager.connection.runtime import Runtime
from colab_persist_ext.manager.lifecycle.runtimes import Target
from colab_persist_ext.manager.parts import Parts
from colab_persist_ext.providers.hardware import Hardware


def switch(parts: Parts, name: str, hardware: Hardware, listener: Listener) -> None:
    old = parts.context.running(name)
    if old and old.hardware == hardware:
        listener(Notice(f"Runtime {name!r} already has {hardware}."))
    elif old:
        parts.context.provider.check(hardware)
        if parts.stopping.stop(name, False, listener).runtime_cleanup != "verified":
            raise ReleaseUnverifiedError(
                f"Everything is saved, but the {old.hardware} runtime was not seen to be gone. "
                f"Run %colab_start {hardware.flags}, which retries its release first."
            )

    def restore(runtime: Runtime) -> None:
        for project in old.projects if old else ():
            try:
                parts.workspaces.prepare(runtime, project, listener, kernel=True)
            except (KeyboardInterrupt, CheckpointError, KernelStartError):
                text = f"Runtime {name!r} is up, on {hardware}. %colab_stop releases it."
                listener(Notice(text, warning=True))
                raise

    try:
        parts.runtimes.with_runtime(Target(name, hardware=hardware, start=True), restore, listener)
    except (ProviderError, ConsentError) as error:
        if old is None:
            raise
        raise type(error)(
            f"{error} Nothing is lost: %colab_start {old.hardware.flags} takes you back."
        ) from None
