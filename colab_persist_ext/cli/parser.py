"""Builds the command line from the commands that this package's modules define, and parses it."""

from argparse import Action, ArgumentParser, Namespace
from collections.abc import Sequence
from typing import Any

from colab_persist_ext.cli import datasets, files, jobs, projects, runtimes, setup, streams
from colab_persist_ext.cli.command import Command
from colab_persist_ext.presentation.flags import Flag, add_flags, near_flag, switch

COMMANDS = {
    found.name: found
    for module in (jobs, runtimes, projects, files, streams, setup, datasets)
    for found in vars(module).values()
    if isinstance(found, Command)
}
# Words that are no command by themselves, and only lead to their actions.
_GROUPS = {"kernel": "Add or remove a Jupyter kernel whose cells run on Colab."}
_EVERYWHERE = (
    Flag("--provider", help="colab, or local to rehearse on this computer"),
    Flag("-v", "--verbose", action="store_true", help="show the log"),
)
_JSON = switch("--json", "print the result as JSON")


def parse(arguments: Sequence[str]) -> Namespace:
    parser, ours, theirs = build(), list(arguments), []
    named = COMMANDS.get(ours[0]) if ours else None
    if named and named.takes_arguments and "--" in ours:
        cut = ours.index("--")  # argparse would drop a second "--", a script's own.
        ours, theirs = ours[:cut], ours[cut + 1 :]
    has_action = named and any(f"{named.name} {word}" in COMMANDS for word in ours[2:])
    for word in ours[bool(has_action) :][:1]:  # argparse would ignore a flag before an action.
        if word.startswith(("--provider", "--json", "-v", "--verbose")):
            parser.error(f"{word} goes after the command, as in: status --json")
    options, unknown = parser.parse_known_args(ours)
    if unknown:
        if hint := near_flag(unknown[0], options.flags):
            parser.exit(2, f"Error: {hint}\n")
        hint = " Put the script's own arguments after --." if "script" in options else ""
        parser.error(f"unknown arguments: {' '.join(unknown)}.{hint}")
    options.arguments = theirs
    return options


def build() -> ArgumentParser:
    root = ArgumentParser(
        prog="colab-persist",
        description="Run work on Colab, keep it in checkpoints, and release the runtime.",
    )
    root.add_argument("--version", action=_ShowVersion, nargs=0, help="show the release")
    parsers: dict[str, ArgumentParser] = {}
    menus = {"": root.add_subparsers(metavar="COMMAND", required=True)}

    def add(name: str, summary: str | None) -> ArgumentParser:
        group, _, word = name.rpartition(" ")
        if group not in menus:
            above = parsers.get(group) or add(group, _GROUPS[group])
            menus[group] = above.add_subparsers(metavar="ACTION", required=group in _GROUPS)
        parsers[name] = menus[group].add_parser(
            word, help=summary, description=summary, allow_abbrev=False
        )
        return parsers[name]

    for command in COMMANDS.values():
        parser = add(command.name, command.run.__doc__)
        parser.usage = f"%(prog)s {command.usage}" if command.usage else None
        add_flags(parser, (_EVERYWHERE, _JSON if command.has_json else (), command.flags))
        parser.set_defaults(
            command=command, json=False, runtime="default", flags=parser._option_string_actions
        )
    return root


class _ShowVersion(Action):
    """Looks the version up only when asked. argparse's own action would slow every command."""

    def __call__(self, parser: ArgumentParser, *_: Any, **__: Any) -> None:
        from colab_persist_ext.about import version

        print(version())
        parser.exit()
