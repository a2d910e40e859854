"""Builds the command line from the commands that this package's modules define, and parses it."""

from argparse import SUPPRESS, Action, ArgumentParser, Namespace, RawDescriptionHelpFormatter
from collections.abc import Sequence
from difflib import get_close_matches
from textwrap import wrap
from typing import Any

from colab_persist_ext.cli import (
    datasets,
    files,
    first_steps,
    jobs,
    projects,
    runtimes,
    setup,
    streams,
)
from colab_persist_ext.cli.command import Command
from colab_persist_ext.presentation.flags import Flag, add_flags, near_flag, switch

_SECTIONS = {  # The headings of --help, and the modules whose commands go under each.
    "Set up": (first_steps, setup),
    "Run work": (jobs,),
    "Runtimes and checkpoints": (runtimes,),
    "Files, terminals and ports": (files, streams),
    "Projects and costs": (projects,),
    "Datasets larger than the disk": (datasets,),
}
_COMMANDS_UNDER = {
    heading: [c for module in modules for c in vars(module).values() if isinstance(c, Command)]
    for heading, modules in _SECTIONS.items()
}
COMMANDS = {found.name: found for section in _COMMANDS_UNDER.values() for found in section}
_INTRODUCTION = """\
Run work on Colab, keep it in checkpoints, and release the runtime.

Examples:
  colab-persist init                                 set up, once
  colab-persist run --gpu L4 --source . train.py     rent, run, save, release
  colab-persist run --detach --retries 3 train.py    a night, through reclaims"""
# Words that are no command by themselves, and only lead to their actions.
_GROUPS = {"kernel": "Add or remove a Jupyter kernel whose cells run on Colab."}
_EVERYWHERE = (
    Flag("--provider", help="colab, or local to rehearse on this computer"),
    Flag("-v", "--verbose", action="store_true", help="show the log"),
)
_JSON = switch("--json", "print the result as JSON")


def parse(arguments: Sequence[str]) -> Namespace:
    parser, ours, theirs = build(), list(arguments), []
    if not ours:
        parser.exit(2, parser.format_help())
    if not (ours[0].startswith("-") or ours[0] in COMMANDS or ours[0] in _GROUPS):
        near = "".join(f" Did you mean {name}?" for name in get_close_matches(ours[0], COMMANDS, 1))
        parser.exit(2, f"Error: There is no command {ours[0]!r}.{near} --help lists them.\n")
    named = COMMANDS.get(ours[0])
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
        usage="%(prog)s COMMAND [options]",
        description=_overview(),
        epilog="Each command has its own --help.",
        formatter_class=RawDescriptionHelpFormatter,
    )
    root.add_argument("--version", action=_ShowVersion, nargs=0, help="show the release")
    parsers: dict[str, ArgumentParser] = {}
    menus = {
        "": root.add_subparsers(metavar="COMMAND", required=True, prog=root.prog, help=SUPPRESS)
    }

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


def _overview() -> str:
    lines = [_INTRODUCTION]
    for heading, commands in _COMMANDS_UNDER.items():
        lines.append(f"\n{heading}:")
        for word in dict.fromkeys(found.name.split()[0] for found in commands):
            summary = _GROUPS.get(word) or COMMANDS[word].run.__doc__ or ""
            lines += wrap(
                f"  {word:18}{summary}", 79, subsequent_indent=" " * 20, break_on_hyphens=False
            )
    return "\n".join(lines)


class _ShowVersion(Action):
    """Looks the version up only when asked. argparse's own action would slow every command."""

    def __call__(self, parser: ArgumentParser, *_: Any, **__: Any) -> None:
        from colab_persist_ext.about import version

        print(version())
        parser.exit()
