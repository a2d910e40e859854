"""The magics that run code."""

import builtins
import getpass
import re
import sys
from argparse import SUPPRESS, Namespace
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from IPython.core.magic import line_cell_magic, magics_class, needs_local_scope, no_var_expand

from colab_persist_ext.errors import CellError, InvalidRequestError, RemoteError
from colab_persist_ext.events import Output
from colab_persist_ext.manager.arguments import is_notebook
from colab_persist_ext.manager.results import Job, Sweep
from colab_persist_ext.manager.session import SessionManager
from colab_persist_ext.notebook.base import ManagerMagics, magic
from colab_persist_ext.notebook.context import NotebookContext
from colab_persist_ext.notebook.outputs import framed
from colab_persist_ext.notebook.project_magics import show_sweep
from colab_persist_ext.notebook.queued import key_of
from colab_persist_ext.notebook.routing import help_wanted, queued_cells
from colab_persist_ext.notebook.view import CellView
from colab_persist_ext.notebook.widget_relay import WidgetRelay
from colab_persist_ext.presentation import flags, style
from colab_persist_ext.presentation.flags import (
    Flag,
    name_list,
    parameters_of,
    run_of,
    switch,
    where_of,
)
from colab_persist_ext.presentation.remedies import for_notebook, worded
from colab_persist_ext.presentation.stories import curves_of
from colab_persist_ext.presentation.tables import jobs_table
from colab_persist_ext.presentation.text import job_text, log_text, setup_text

_RUN = (
    flags.RUN,
    name_list("-i", dest="inputs", help="variables to send"),
    name_list("-o", dest="outputs", help="variables to fetch, or a notebook's executed copy"),
    switch("--stop", "save and release afterwards, also after a failure"),
    Flag("script", nargs="?", metavar="SCRIPT", help="with %%colab_run; its arguments follow --"),
    Flag("--first-line", type=int, default=2, help=SUPPRESS),  # `CellRouter` adds these three.
    switch("--automatic", SUPPRESS),
    switch("--is-last", SUPPRESS),  # Nothing of its cell is left to run here afterwards.
)


@magics_class
class RunMagics(ManagerMagics):
    def __init__(self, shell: Any, manager: SessionManager, context: NotebookContext) -> None:
        super().__init__(shell, manager, context)
        self._debug_here = shell.find_line_magic("debug")
        self._failed: Namespace | None = None  # The options of the last cell that raised.
        self._relays: dict[tuple[str, str], WidgetRelay] = {}
        shell.events.register("post_run_cell", self._drop_queue_after_failure)

    @magic(_RUN, has_cell=True, takes_arguments=True)
    def colab_run(self, options: Namespace, view: CellView, cell: str | None = None) -> None:
        """Run a cell in the project's remote kernel, or a script or a notebook as a job.

        A runtime is started, and the project's newest checkpoint restored, when need be.

            %%colab_run --gpu L4 -i config -o history
            model, history = train(config)

            %colab_run --gpu A100 --source . --stop train.py -- --epochs 10
        """
        common: dict[str, Any] = run_of(options) | {
            "hardware": options.hardware,
            "stop": options.stop,
            "wait": options.wait,
            "in_content": options.in_content,
            "caller": self.context.caller,
            "listener": view,
        }
        if cell is None:
            self._run_script(options, view, common)
            return
        if options.script and (options.inputs or options.outputs or options.secret):
            raise InvalidRequestError(
                f"{options.script!r} belongs to no option. Join names without spaces, as in -i a,b."
            )
        if options.script or options.arguments or options.param:
            raise InvalidRequestError(
                "A script and its arguments go with %colab_run. Use one % and no cell."
            )
        if missing := [name for name in options.inputs if name not in self.shell.user_ns]:
            raise InvalidRequestError(
                f"There is no variable {missing[0]!r} to send. Define it first."
            )
        common["inputs"] = {name: self.shell.user_ns[name] for name in options.inputs}
        if options.automatic and (wanted := help_wanted(cell)):
            self._show_help(*wanted, options, view)
            return
        for prepare in self.context.before_cell:
            prepare(options, view)
        # Tracebacks then have the page's line numbers.
        cell = "\n" * (options.first_line - 1) + cell
        if not options.detach:
            self._run_cell(cell, options, view, common)
        elif options.outputs:
            raise InvalidRequestError("A detached cell takes no -o. Fetch them in a later cell.")
        else:
            _announce(self.manager.detach_cell(cell, retries=options.retries, **common), view)

    @magic(
        flags.WORK, switch("--remove", "take this cell out of the project's setup"), has_cell=True
    )
    def colab_setup(self, options: Namespace, view: CellView, cell: str | None = None) -> None:
        """Run a cell now, and in each new kernel of the project before its variables come back.

        It is for what cannot be saved, such as a program that a script installs. Run it again after
        an edit to replace it. With one %, this lists the project's setup cells.

            %%colab_setup
            !bash install_tools.sh
        """
        where: dict[str, Any] = where_of(options) | {"listener": view}
        if cell is None and options.remove:
            raise InvalidRequestError("Put %%colab_setup --remove above the cell to remove.")
        if cell is None:
            print(setup_text(self.manager.setup_cells(**where)))
            return
        request = self.shell.kernel.get_parent() if view.has_widgets else {}
        try:
            self.manager.setup(
                cell,
                key=request.get("metadata", {}).get("cellId"),
                remove=options.remove,
                hardware=options.hardware,
                wait=options.wait,
                secrets=options.secret,
                **where,
            )
        except RemoteError as error:
            raise _as_if_local(error, {}) from None

    @magic(flags.RESUME)
    def colab_resume(self, options: Namespace, view: CellView) -> None:
        """Go on with the newest cell, job or sweep that was cut off, or with the one that you name.

        It runs again with the options and the hardware that it had, from its last save.

            %colab_resume --retries 3
        """
        scope, caller = self.shell.user_ns, self.context.caller
        try:
            done = self.manager.resume(
                options.id,
                retries=options.retries,
                namespace=scope,
                ask=_ask,
                caller=caller,
                listener=view,
            )
        except RemoteError as error:
            raise _as_if_local(error, {}) from None
        if isinstance(done, Job):
            _follow(view, lambda: done)
        elif isinstance(done, Sweep):
            show_sweep(done, view)
        else:
            scope.update(done.variables)
            if done.stop:
                done.stop.check_release()

    @magic(flags.JOB, flags.FOLLOW, flags.CANCEL)
    def colab_job(self, options: Namespace, view: CellView) -> None:
        """List jobs and recent cells, or show, follow or cancel one. `last` is the newest.

        Following goes on from the last line that any follower has shown.

            %colab_job 3f9a1c02be --follow
        """
        if options.id is None and (options.follow or options.cancel):
            raise InvalidRequestError("Name the job, as in %colab_job ID. %colab_job lists them.")
        if options.id is None:
            view.show(
                jobs_table(worded(self.manager.jobs(cells=True, listener=view), for_notebook))
            )
        elif options.cancel:
            job = self.manager.cancel(options.id, listener=view)
            view.say(
                job_text(worded(job, for_notebook)) if job else f"Cell {options.id} has ended."
            )
        elif options.follow:
            follow = partial(self.manager.job, options.id, follow=True, listener=view)
            _follow(view, lambda: self._show_displays(follow(), view))
        else:
            job = self.manager.job(options.id, listener=view)
            print(log_text(job), end="")
            self._show_displays(job, view)
            view.say(job_text(worded(job, for_notebook)))
            view.draw(curves_of(job))

    @line_cell_magic
    @needs_local_scope
    @no_var_expand
    def debug(self, line: str = "", cell: str | None = None, local_ns: Any = None) -> Any:
        """IPython's debugger. After a remote error, it opens the remote frame."""
        failed = self._failed
        if (
            line
            or cell
            or not (failed and isinstance(getattr(sys, "last_value", None), RemoteError))
        ):
            return self._debug_here(line, cell, local_ns=local_ns)
        with CellView(self.shell) as view:
            self.manager.run_cell(
                "%debug", start=False, ask=_ask, listener=view, **where_of(failed)
            )
        return None

    def _show_displays(self, job: Job, view: CellView) -> Job:
        for display in self.manager.job_displays(job.id):
            view(display)
        return job

    def _show_help(self, name: str, detail: int, options: Namespace, view: CellView) -> None:
        reply = self.manager.inspect(name, len(name), detail, **where_of(options))
        if reply and reply.get("found"):
            view(Output("page", reply["data"]))
        elif reply or name in vars(builtins):
            self.shell.run_line_magic("pinfo", name)
        else:
            view.say(
                f"No runtime is up to ask about {name}, and help starts none. Run a cell first."
            )

    def _run_cell(
        self, code: str, options: Namespace, view: CellView, common: dict[str, Any]
    ) -> None:
        project = options.project or self.manager.project
        self.context.is_in_cell = True
        view.frame = partial(framed, self.manager, options.runtime)
        if self._may_lead_queue(options):
            kernel = self.shell.kernel
            common["caller"] = replace(
                common["caller"],
                request=key_of(kernel.get_parent("shell")),
                queued=partial(queued_cells, self.context, kernel),
            )
        try:
            result = self.manager.run_cell(
                code,
                outputs=options.outputs,
                retries=options.retries,
                namespace=self.shell.user_ns,
                ask=_ask,
                comms=self._relay(options.runtime, project) if view.has_widgets else None,
                **common,
            )
        except RemoteError as error:
            self._failed = options
            raise _as_if_local(error, {} if options.automatic else self.shell.user_ns) from None
        finally:
            self.context.is_in_cell = self.context.closing.is_set()
        self.shell.user_ns.update(result.variables)
        if result.stop:
            result.stop.check_release()

    def _may_lead_queue(self, options: Namespace) -> bool:
        """Whether the next cells can follow this one on its runtime with no step here between."""
        ends_there = options.is_last and not (options.stop or options.outputs)
        return options.is_where_cells_go and ends_there and hasattr(self.shell, "kernel")

    def _drop_queue_after_failure(self, result: Any) -> None:
        """Jupyter drops its queue then, also for an interrupt that our own code never saw."""
        if not (result and result.success):
            self.manager.drop_queued_cells()

    def _run_script(self, options: Namespace, view: CellView, common: dict[str, Any]) -> None:
        if options.script is None:
            raise InvalidRequestError("Name a script, or use %%colab_run above a cell of code.")
        output = None
        if is_notebook(options.script) and not options.inputs:
            output = ",".join(options.outputs)
            common["project"] = options.project if options.project_was_named else None
        elif options.inputs or options.outputs:
            raise InvalidRequestError(
                "A script is its own process, so it takes no -i or -o. Pass arguments after --."
            )

        def run() -> Job:
            return self.manager.run_script(
                options.script,
                options.arguments,
                parameters=parameters_of(options),
                output=output,
                follow=not options.detach,
                retries=options.retries,
                **common,
            )

        if options.detach:
            _announce(run(), view)
        else:
            _follow(view, run)

    def _relay(self, runtime: str, project: str) -> WidgetRelay:
        def send(message: Output) -> None:
            with CellView(self.shell) as view:
                if not self.manager.send_comm(
                    message, project=project, runtime=runtime, listener=view
                ):
                    view.say("This widget's runtime is gone. Run its cell again.", style.WARN)

        return self._relays.setdefault((runtime, project), WidgetRelay(self.shell, send))


def _ask(prompt: str, is_secret: bool) -> str:
    return getpass.getpass(prompt) if is_secret else input(prompt)


def _announce(job: Job, view: CellView) -> None:
    view.say(f"Job {job.id} has started. Watch it with %colab_job {job.id} --follow")


def _follow(view: CellView, wait: Callable[[], Job]) -> None:
    try:
        job = wait()
    except KeyboardInterrupt:
        raise KeyboardInterrupt(
            "a job that has begun goes on. %colab_job lists it, to --follow or --cancel."
        ) from None
    view.draw(curves_of(job))
    if job.status != "completed":
        raise CellError(job_text(worded(job, for_notebook)))
    view.say(job_text(worded(job, for_notebook)), style.GOOD)
    job.check_release()


def _as_if_local(error: RemoteError, namespace: dict[str, Any]) -> RemoteError:
    """Give the error the remote class name and text, since those are what a notebook stores."""
    traceback = error._render_traceback_()
    name = re.match(r"name '(\w+)' is not defined", error.evalue)
    if error.ename == "NameError" and name and name[1] in namespace:
        traceback = [*traceback, f"{name[1]} exists in this notebook. Send it with -i {name[1]}"]
    kind = type(error.ename, (RemoteError,), {"__str__": lambda self: self.evalue})
    return kind(error.ename, error.evalue, traceback)  # type: ignore[no-any-return]
