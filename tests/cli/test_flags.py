"""A magic and the command of the same name take the same flags, and read them alike."""

import argparse

import pytest

from colab_persist_ext.cli import parser as cli
from colab_persist_ext.notebook.base import ManagerMagics

MAGICS = {
    name.removeprefix("colab_"): method.parser
    for family in ManagerMagics.__subclasses__()
    for name, method in vars(family).items()
    if hasattr(method, "parser")
}
OTHER_NAMES = {"plan": "dataset-plan", "use": "kernel install"}
PAIRS = {name: OTHER_NAMES.get(name, name) for name in MAGICS}
PAIRS = {magic: command for magic, command in PAIRS.items() if command in cli.COMMANDS}
# What only the magic takes, and what only the command takes. Each of these is meant.
DIFFERENCES = {
    "run": (
        "-i -o --stop --first-line --automatic --is-last",
        "-o/--output --keep --checkpoint-seconds",
    ),
    "sweep": ("-o", ""),
    "use": ("--source", ""),
    "start": ("-p/--project", ""),
    "forward": ("--stop", ""),
    "mcp": ("--stop", ""),
    "save": ("", "-p/--project --from --store"),
    "checkpoints": ("", "--store"),
    "restore": ("", "--store"),
    "put": ("local remote", "paths"),
}


def command_parser(name):
    parser = cli.build()
    for word in name.split():
        (menu,) = (a for a in parser._actions if isinstance(a, argparse._SubParsersAction))
        parser = menu.choices[word]
    return parser


def flags_of(parser):
    ignored = ("help", "provider", "verbose", "json", argparse.SUPPRESS)
    actions = (action for action in parser._actions if action.dest not in ignored)
    return {"/".join(action.option_strings) or action.dest: action for action in actions}


@pytest.mark.parametrize("name", PAIRS)
def test_a_magic_and_its_command_agree(name):
    magic, command = flags_of(MAGICS[name]), flags_of(command_parser(PAIRS[name]))
    only_magic, only_command = DIFFERENCES.get(name, ("", ""))
    assert magic.keys() - command.keys() == set(only_magic.split())
    assert command.keys() - magic.keys() == set(only_command.split())
    for flag in magic.keys() & command.keys():
        if (name, flag) == ("run", "script"):  # The magic may have a cell in its place.
            continue
        ours, theirs = (vars(found[flag]) | {"container": None} for found in (magic, command))
        if flag == "-r/--runtime":  # A magic falls back on its notebook's default.
            assert (ours.pop("default"), theirs.pop("default")) == (None, "default")
        assert (type(magic[flag]), ours) == (type(command[flag]), theirs)


def test_few_magics_have_no_command():
    assert MAGICS.keys() - PAIRS.keys() == {"auto", "setup", "switch"}


@pytest.mark.parametrize(("name", "script"), [("run", "a.py"), ("sweep", "a.py"), ("use", "")])
def test_secrets_may_be_joined_by_commas_or_repeated(name, script):
    words = f"--secret A,B --secret C {script}".split()
    assert MAGICS[name].parse(words).secret == ["A", "B", "C"]
    assert cli.parse([*PAIRS[name].split(), *words]).secret == ["A", "B", "C"]


@pytest.mark.parametrize("name", ["run", "sweep"])
def test_a_scripts_own_arguments_arrive_untouched(name):
    words = ["a.py", "--", "--gpu", "--", "x"]
    assert MAGICS[name].parse(words).arguments == words[2:]
    assert cli.parse([name, *words]).arguments == words[2:]
