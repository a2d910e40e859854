"""The commands that sign in, check the set-up, install the Jupyter kernel, and serve agents."""

import getpass
import sys
from argparse import Namespace

from colab_persist_ext.cli.command import Manager, command
from colab_persist_ext.cli.terminal import Answer, Terminal
from colab_persist_ext.errors import InvalidRequestError, SignInError
from colab_persist_ext.manager.arguments import check_name
from colab_persist_ext.presentation import flags
from colab_persist_ext.presentation.flags import Flag, hardware_of, retries_of, switch, wait_of
from colab_persist_ext.presentation.remedies import for_terminal
from colab_persist_ext.providers.hardware import Hardware


@command("login", flags.LOGIN, has_json=False)
def login(options: Namespace, manager: Manager, terminal: Terminal) -> Answer:
    """Sign in to Google."""

    def ask(prompt: str) -> str:
        try:
            return getpass.getpass(prompt) if sys.stdin.isatty() else input(prompt)
        except EOFError:
            raise SignInError("Signing in needs an answer. Run it in a terminal.") from None

    def show(line: str) -> None:
        terminal.write(sys.stdout, f"{line}\n")

    manager.login(show=show, ask=ask, client_file=options.client_file)
    return Answer(None)


@command(
    "doctor",
    switch("--live", "also try it all on a CPU runtime"),
    switch("--report", "add the logs, for a bug report"),
    Flag(
        "--unwatched",
        metavar="MINUTES",
        type=float,
        nargs="?",
        const=45,
        help="with --live, see if a job keeps its runtime this long with no client (default: 45)",
    ),
)
def doctor(options: Namespace, manager: Manager, terminal: Terminal) -> Answer:
    """Check the set-up. Only --live spends anything."""
    checks = manager.doctor(
        live=options.live,
        unwatched=options.unwatched,
        redact=options.report,
        listener=terminal.show_progress,
    )
    healthy = all(check.outcome != "failed" for check in checks)
    lines = [f"{check.outcome:8} {check.name:17} {for_terminal(check.detail)}" for check in checks]
    data: dict[str, object] = {"ok": healthy, "checks": checks}
    if options.report:
        data["logs"] = found = manager.logs()
        lines += [f"\n{title}:\n{log}" for title, log in found.items()]
    return Answer(data, "\n".join(lines), int(not healthy))


@command("kernel install", flags.WORK, flags.RETRIES)
def kernel_install(options: Namespace, manager: Manager, terminal: Terminal) -> Answer:
    """Add a Jupyter kernel whose cells run on Colab."""
    from colab_persist_ext.kernel.spec import install_spec

    hardware = hardware_of(options, manager.accelerator) or Hardware.parse(manager.accelerator)
    chosen = {
        "--project": options.project and check_name("project", options.project),
        "--runtime": options.runtime != "default" and check_name("runtime", options.runtime),
        "--provider": options.provider and check_name("provider", options.provider),
    }
    flags = [f"{flag}={value}" for flag, value in chosen.items() if value]
    if not all(name.isidentifier() for name in options.secret):
        raise InvalidRequestError("Give --secret the name of an environment variable.")
    flags += [f"--secret={name}" for name in options.secret]
    flags += [f"--wait={wait_of(options):.0f}"] * bool(options.wait)
    flags += [f"--retries={options.retries}"] * bool(retries_of(options))
    name, title = install_spec(hardware, list(filter(None, chosen.values())), flags)
    text = f'Installed the kernel {name}. Choose "{title}" in JupyterLab or VS Code.'
    return Answer({"name": name, "display_name": title}, text)


@command("kernel remove", Flag("name", metavar="NAME"))
def kernel_remove(options: Namespace, manager: Manager, terminal: Terminal) -> Answer:
    """Remove a Jupyter kernel that `kernel install` added. Its projects stay."""
    from colab_persist_ext.kernel.spec import remove_spec

    remove_spec(options.name)
    return Answer({"name": options.name}, f"Removed the kernel {options.name}.")


@command("mcp", flags.MCP, has_json=False)
def mcp(options: Namespace, manager: Manager, terminal: Terminal) -> Answer:
    """Serve agents over MCP, on stdin and stdout."""
    from colab_persist_ext.mcp_server.server import serve_stdio  # It takes a second to import.

    serve_stdio(manager, options.root)
    return Answer(None)
