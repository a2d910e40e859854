"""What stands where a part of a value could not be saved or loaded."""

import importlib
import operator
from dataclasses import dataclass, field
from typing import Any, NoReturn

from colab_persist_ext.errors import MissingPartError
from colab_persist_ext.vm.reduction import Receiver, Reduction, Remark


@dataclass
class Recipe:
    """The steps by which a pickle builds one object."""

    build: Any
    arguments: tuple[Any, ...]
    state: Any = None
    items: list[Any] = field(default_factory=list)
    entries: dict[Any, Any] = field(default_factory=dict)
    set_state: Any = None

    def reduction(self) -> Reduction:
        items, entries = iter(self.items), iter(self.entries.items())
        return self.build, self.arguments, self.state, items, entries, self.set_state


class Placeholder:
    """Raises `MissingPartError` when it is used.

    One for a part that did not load keeps that part's recipe, and is saved as that recipe. So the
    part comes back whole on a runtime that can load it.
    """

    _path: str
    _why: str
    _recipe: Recipe | None

    def __repr__(self) -> str:
        return f"<{self._path} was not restored: {self._why}>"

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):  # Python and libraries probe for these.
            raise AttributeError(name)
        self._refuse()

    def __bool__(self) -> bool:
        return True  # So that `if writer: writer.add(...)` fails rather than does nothing.

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        text = f"{self._path} was not restored: {self._why}. Make it anew, and assign it."
        error = MissingPartError(text)
        error.why = self._why
        raise error

    __call__ = __enter__ = __exit__ = __iter__ = __next__ = __len__ = __contains__ = _refuse
    __getitem__ = __setitem__ = __setattr__ = __str__ = __fspath__ = __array__ = _refuse
    __add__ = __radd__ = __mul__ = __rmul__ = __lt__ = __gt__ = __index__ = __float__ = _refuse


def stand_in(receiver: Receiver, why: str, recipe: Recipe | None, half_built: Any = None) -> Any:
    """A new placeholder. If possible, `half_built` is turned into it, as others may refer to it."""
    placeholder = half_built
    try:
        object.__setattr__(placeholder, "__class__", Placeholder)
        object.__setattr__(placeholder, "__dict__", {})
    except (TypeError, AttributeError):
        placeholder = Placeholder()
    vars(placeholder).update(_path="A part of this value", _why=why, _recipe=recipe)
    receiver.placeholders[id(placeholder)] = Remark(placeholder, why)
    return placeholder


def reduce_left_out(why: str) -> Reduction:
    return _left_out, (Receiver, str(why))


def _left_out(receiver: Receiver, why: str) -> Any:
    return stand_in(receiver, why, None)


def find_global(module: str, name: str) -> Any:
    try:
        return operator.attrgetter(name)(importlib.import_module(module))
    except (ModuleNotFoundError, AttributeError):
        # Private modules come and go: Python 3.13 alone has `pathlib._local`.
        public, is_private, _ = module.partition("._")
        if not is_private:
            raise
        return find_global(public, name)


def new_object(cls: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
    return cls.__new__(cls, *arguments, **options)
