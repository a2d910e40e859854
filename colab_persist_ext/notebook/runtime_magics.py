"""The magics that start, move, show and release runtimes."""

from argparse import Namespace

from IPython.core.magic import magics_class

from colab_persist_ext.errors import InvalidRequestError
from colab_persist_ext.events import Event, Output, Receipt
from colab_persist_ext.notebook.base import ManagerMagics, magic
from colab_persist_ext.notebook.dashboard import Dashboard
from colab_persist_ext.notebook.outputs import page_bundle
from colab_persist_ext.notebook.view import CellView
from colab_persist_ext.presentation import flags
from colab_persist_ext.presentation.flags import switch, where_of
from colab_persist_ext.presentation.remedies import for_notebook, worded
from colab_persist_ext.presentation.text import status_text


@magics_class
class RuntimeMagics(ManagerMagics):
    _dashboard: Dashboard | None = None  # The newest, which is the only one that is refreshed.

    @magic(flags.START, flags.PROJECT)
    def colab_start(self, options: Namespace, view: CellView) -> None:
        """Start a runtime, or reuse the running one. With -p, also restore that project.

        %colab_start --gpu T4
        """
        heard = []

        def listen(event: Event) -> None:
            heard.append(event)
            view(event)

        hardware = self.manager.start(
            options.hardware, wait=options.wait, listener=listen, **where_of(options)
        )
        if not any(type(event) is Receipt for event in heard):
            view.say(f"Runtime {options.runtime!r} ({hardware}) is already running.")
        if options.project is not None:
            self.manager.prepare(listener=view, **where_of(options))

    @magic(flags.HARDWARE, flags.RUNTIME)
    def colab_switch(self, options: Namespace, view: CellView) -> None:
        """Move to other hardware, with files, packages and variables.

        %colab_switch --gpu A100
        """
        hardware = options.asked_hardware
        if hardware is None:
            raise InvalidRequestError("Name the hardware to move to, with --gpu, --tpu or --cpu.")
        self.manager.switch(hardware, runtime=options.runtime, wait=options.wait, listener=view)
        if (
            self.context.defaults["hardware"]
            and options.runtime == self.context.defaults["runtime"]
        ):
            self.context.set_layer("switch", {"hardware": hardware})

    @magic(flags.RESTART)
    def colab_restart(self, options: Namespace, view: CellView) -> None:
        """Give the project a new kernel, with its variables. It loads newly installed versions."""
        self.manager.restart(fresh=options.fresh, listener=view, **where_of(options))

    @magic(flags.STOP)
    def colab_stop(self, options: Namespace, view: CellView) -> None:
        """Save every project, release the runtime, and prove that it is gone.

        If the save fails, the runtime stays up.
        """
        result = self.manager.stop(runtime=options.runtime, discard=options.discard, listener=view)
        result.check_release()

    @magic(flags.PROJECT)
    def colab_status(self, options: Namespace, view: CellView) -> None:
        """Show every runtime, its costs, jobs and checkpoints. Looking keeps none awake."""
        status = worded(self.manager.status(project=options.project, listener=view), for_notebook)
        if not view.has_widgets:
            print(status_text(status))
            return
        if self._dashboard:
            self._dashboard.close()
        self._dashboard = Dashboard(self.shell, self.manager, options.project, status)

    @magic(flags.FORWARD, switch("--stop", "stop serving it"))
    def colab_forward(self, options: Namespace, view: CellView) -> None:
        """Serve a port of the running runtime on this computer, and print its address.

        %colab_forward 6006
        """
        if not options.stop:
            forward = self.manager.forward(options.port, runtime=options.runtime)
            view(Output("display_data", {"data": page_bundle(forward)}))
        elif self.manager.stop_forwarding(options.port, runtime=options.runtime):
            view.say(f"Port {options.port} is no longer served here.")
        else:
            view.say(f"Port {options.port} was not being served.")
