"""What a command is: a function, with its name and its flags."""

from argparse import Namespace
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeAlias

from colab_persist_ext.cli.terminal import Answer, Terminal
from colab_persist_ext.presentation.flags import Flags

if TYPE_CHECKING:
    from colab_persist_ext.manager.session import SessionManager

Manager: TypeAlias = "SessionManager"  # Only named, since it is slow to import.
Function = Callable[[Namespace, Manager, Terminal], Answer]


@dataclass(frozen=True)
class Command:
    name: str
    run: Function
    flags: Flags
    usage: str
    has_json: bool
    takes_arguments: bool


def command(
    name: str, *flags: Flags, usage: str = "", has_json: bool = True, takes_arguments: bool = False
) -> Callable[[Function], Command]:
    """Make a function a command, with its docstring as the help.

    A name of two words, such as "projects copy", is an action of the first word. With
    `takes_arguments`, whatever follows `--` arrives unparsed, as `options.arguments`.
    """
    return lambda run: Command(name, run, flags, usage, has_json, takes_arguments)
