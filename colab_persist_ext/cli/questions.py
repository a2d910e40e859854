"""Asks the person at the terminal."""

import getpass
import sys
from collections.abc import Mapping

from colab_persist_ext.cli.terminal import Terminal


class Questions:
    """The end of input raises `EOFError`."""

    def __init__(self, terminal: Terminal) -> None:
        self._terminal = terminal

    def text(self, question: str, default: str = "") -> str:
        self._terminal.clear()
        return input(f"{question}{f' [{default}]' if default else ''}: ").strip() or default

    def secret(self, question: str) -> str:
        return getpass.getpass(f"{question} (not shown): ").strip()

    def yes(self, question: str, default: bool) -> bool:
        answers = {"": default, "y": True, "yes": True, "n": False, "no": False}
        hint = "[Y/n]" if default else "[y/N]"
        while (answer := self.text(f"{question} {hint}").lower()) not in answers:
            self.tell("Answer y or n.")
        return answers[answer]

    def choice(self, question: str, choices: Mapping[str, str], default: str) -> str:
        """`choices` has a line about each name. The answer may be a name, or its number."""
        answers = {str(number): name for number, name in enumerate(choices, 1)}
        for number, name in answers.items():
            self.tell(f"  {number}. {name:{max(map(len, choices))}}  {choices[name]}")
        answers |= {name: name for name in choices}
        while (answer := self.text(question, default).lower()) not in answers:
            self.tell(f"Answer with a name, or a number from 1 to {len(choices)}.")
        return answers[answer]

    def tell(self, line: str = "") -> None:
        self._terminal.write(sys.stdout, f"{line}\n")
