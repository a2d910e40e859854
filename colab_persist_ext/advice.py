"""Messages whose next steps are data, so that each front end can put them in its own words."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self


@dataclass(frozen=True)
class Remedy:
    """A next step: the `SessionManager` method `call`, with these `arguments`.

    With no `call`, the arguments belong to the call that has just been made. An argument that is
    `None` is only named. `sentence` has `{}` where the step goes.
    """

    sentence: str
    call: str
    arguments: dict[str, Any]


def remedy(sentence: str, call: str = "", /, **arguments: Any) -> Remedy:
    if arguments.get("runtime") == "default":
        del arguments["runtime"]
    return Remedy(sentence, call, arguments)


def as_python(step: Remedy) -> str:
    arguments = ", ".join(
        name if value is None else f"{name}={value!r}" for name, value in step.arguments.items()
    )
    return f"{step.call}({arguments})" if step.call else arguments


class Advice(str):
    """Sentences and remedies, joined as text. A part that is advice or an error keeps its own.

    `kind` names what happened, for code that must tell one message from another.
    """

    parts: tuple[str | Remedy, ...]
    kind: str

    def __new__(
        cls, *parts: object, kind: str = "", spell: Callable[[Remedy], str] = as_python
    ) -> Self:
        flat: list[str | Remedy] = []
        for part in filter(None, parts):
            part = part if isinstance(part, Remedy) else str(part)
            flat += part.parts if isinstance(part, Advice) else [part]
            kind = kind or getattr(part, "kind", "")
        text = (p.sentence.replace("{}", spell(p)) if isinstance(p, Remedy) else p for p in flat)
        self = super().__new__(cls, " ".join(text))
        self.parts, self.kind = tuple(flat), kind
        return self

    def __str__(self) -> str:
        return self  # So that `str(error)` loses nothing.

    @property
    def cause(self) -> str:
        """The text without its remedies."""
        return " ".join(part for part in self.parts if isinstance(part, str))

    @property
    def remedies(self) -> tuple[Remedy, ...]:
        return tuple(part for part in self.parts if isinstance(part, Remedy))
