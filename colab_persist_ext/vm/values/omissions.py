"""Notices when a class's own pickling brings an object back as less than it was.

It works for any library: the object's class and public attributes are noted at the save, and
looked for once it is loaded.
"""

from typing import Any

from colab_persist_ext.events import format_names
from colab_persist_ext.vm.reduction import Receiver, Reduction, Remark, attributes_of


def checked(value: object, reduction: Reduction) -> Reduction:
    """`reduction`, which is the class's own, with a last step that looks for what it lost."""
    padded: Reduction = (*reduction, None, None, None, None)
    build, arguments, state, items, entries, setter = padded[:6]
    kind, held = type(value), state if type(state) is dict else {}
    at_risk = sorted(
        name
        for name, part in attributes_of(value).items()
        if not (part is None or name.startswith("_") or hasattr(kind, name))
        and held.get(name) is None
    )
    if not at_risk and kind in (build, *(part for part in arguments if isinstance(part, type))):
        return reduction
    expected = Receiver, kind.__name__, at_risk
    return build, arguments, (state, setter, expected), items, entries, _fill_and_check


def _fill_and_check(value: Any, filling: tuple[Any, Any, tuple[Receiver, str, list[str]]]) -> None:
    state, setter, (receiver, kind, at_risk) = filling
    if state is not None:
        (setter or _set_state)(value, state)
    now = attributes_of(value)
    if type(value).__name__ != kind:
        text = f"its own pickling turns a {kind} into a {type(value).__name__}"
    elif lost := [name for name in at_risk if now.get(name) is None]:
        text = f"its own pickling leaves out {format_names(lost)}"
    else:
        return
    receiver.caveats[id(value)] = Remark(value, text)


def _set_state(value: Any, state: Any) -> None:
    """Set an object's state in the way that pickle does."""
    if hasattr(type(value), "__setstate__"):
        value.__setstate__(state)
        return
    attributes, slots = state if isinstance(state, tuple) else (state, None)
    if attributes:
        vars(value).update(attributes)
    for name, part in (slots or {}).items():
        setattr(value, name, part)
