"""Loads a pickle that has failed once, with a placeholder for each part that fails.

Only the unpickler that is written in Python lets its steps be replaced. It is slow, so it is the
second to be tried.
"""

import pickle
from collections.abc import Callable
from typing import IO, Any, ClassVar

from colab_persist_ext.vm.reduction import Receiver, UnfitError, explain
from colab_persist_ext.vm.values.placeholders import (
    Placeholder,
    Recipe,
    find_global,
    new_object,
    stand_in,
)

_Stock: Any = vars(pickle)["_Unpickler"]
_Step = Callable[[Any], None]
_LARGE_BYTES = 1 << 20


def _adding(opcode: bytes, depth: int | None, where: str) -> _Step:
    """Wrap an opcode that adds items, so that a placeholder's items go into its recipe.

    The target lies at `depth` on the stack, or below the mark if `depth` is None.
    """

    def step(self: Any) -> None:
        stack, at = (self.stack, depth) if depth else (self.metastack[-1], -1)
        at += len(stack)
        if type(target := stack[at]) is Placeholder:
            stack[at] = getattr(target._recipe, where)
        _Stock.dispatch[opcode[0]](self)
        stack[at] = target

    return step


class ForgivingUnpickler(_Stock):  # type: ignore[misc]
    """`resolve` loads data that lies outside the pickle. `lacking` says why any was missing."""

    def __init__(self, file: IO[bytes], resolve: Callable[[Any], Any], receiver: Receiver) -> None:
        super().__init__(file)
        self._resolve, self._receiver = resolve, receiver
        self._recipes: dict[int, tuple[object, Recipe]] = {}
        self.lacking: str | None = None

    def persistent_load(self, reference: Any) -> Any:
        try:
            return self._resolve(reference)
        except UnfitError as error:
            self.lacking = str(error)
            return stand_in(self._receiver, self.lacking, None)

    def find_class(self, module: str, name: str) -> Any:
        return self._make(Recipe(find_global, (module, name)))

    def _reduce(self) -> None:
        arguments, build = self.stack.pop(), self.stack.pop()
        self.append(self._make(Recipe(build, arguments), needs=(build, *arguments)))

    def _new(self) -> None:
        self.append({})
        self._new_with_options()

    def _new_with_options(self) -> None:
        options, arguments, cls = self.stack.pop(), self.stack.pop(), self.stack.pop()
        self.append(self._make(Recipe(new_object, (cls, arguments, options)), needs=(cls,)))

    def _build(self) -> None:
        state = self.stack[-1]
        kept = dict(state) if type(state) is dict else state  # `__setstate__` may take it apart.
        if type(self.stack[-2]) is Placeholder:
            self.stack.pop()
            return self._give_up_top("", kept, None)
        try:
            _Stock.load_build(self)
        except Exception as error:
            self._give_up_top(explain(error), kept, None)

    def _pop(self) -> None:
        """Notice a failed state setter. A pickle calls one as a function, and pops its result."""
        dropped = self.stack[-1] if self.stack else None
        _Stock.load_pop(self)
        if type(dropped) is Placeholder and (call := dropped._recipe) and len(call.arguments) == 2:
            target, state = call.arguments
            if self.stack and target is self.stack[-1]:
                self._receiver.placeholders.pop(id(dropped))
                self._give_up_top(dropped._why, state, call.build)

    def _make(self, recipe: Recipe, needs: tuple[Any, ...] = ()) -> Any:
        for part in needs:
            if type(part) is Placeholder and (part._recipe or self.lacking):
                return stand_in(self._receiver, part._why, recipe)
        try:
            made = recipe.build(*recipe.arguments)
        except Exception as error:
            if any(type(part) is bytearray and len(part) > _LARGE_BYTES for part in needs):
                raise  # Probably the GPU is full, and a recipe would keep all this data in memory.
            return stand_in(self._receiver, explain(error), recipe)
        self._recipes.setdefault(id(made), (made, recipe))
        return made

    def _give_up_top(self, why: str, state: Any, set_state: Any) -> None:
        """Make the top of the stack a placeholder, since it cannot be given this state."""
        if type(broken := self.stack[-1]) is not Placeholder:
            recipe = self._recipes[id(broken)][1]
            if isinstance(broken, list):
                recipe.items = list.copy(broken)
            elif isinstance(broken, dict):
                recipe.entries = dict(dict.items(broken))
            self.stack[-1] = new = stand_in(self._receiver, why, recipe, half_built=broken)
            if new is not broken:
                self.memo.update({key: new for key, old in self.memo.items() if old is broken})
        recipe = self.stack[-1]._recipe
        recipe.state, recipe.set_state = state, set_state

    dispatch: ClassVar[dict[int, _Step]] = _Stock.dispatch | {
        pickle.REDUCE[0]: _reduce,
        pickle.NEWOBJ[0]: _new,
        pickle.NEWOBJ_EX[0]: _new_with_options,
        pickle.BUILD[0]: _build,
        pickle.POP[0]: _pop,
        pickle.APPEND[0]: _adding(pickle.APPEND, -2, "items"),
        pickle.APPENDS[0]: _adding(pickle.APPENDS, None, "items"),
        pickle.SETITEM[0]: _adding(pickle.SETITEM, -3, "entries"),
        pickle.SETITEMS[0]: _adding(pickle.SETITEMS, None, "entries"),
    }
