"""Reads a running `for` statement from its bytecode, since `%%time` and `exec` keep no source."""

import dis
import functools
import hashlib
import inspect
import linecache
import re
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from types import CodeType, FrameType, FunctionType

from colab_persist_ext.vm.loops.bindings import locals_in

_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
_NOT_USERS = re.compile(r"-packages/|\.zip/|/colab_persist_ext/|^<frozen ")
_JUMPS = frozenset(dis.hasjrel)
_NAMING = re.compile(r"(LOAD|STORE|DELETE)_(NAME|GLOBAL|FAST|DEREF|CLOSURE)")
_SEEDING = re.compile(r"(manual_|set_|set_random_)?seed(_all|_everything)?|set(_rng_|_)?state")
_COLLECTING = ("LIST_APPEND", "SET_ADD", "MAP_ADD")

_IN_A_WRAPPER = (
    "it is not what a `for` statement loops over, so the work around it would be lost. Put it "
    "outermost, as in `for i, x in resumable(enumerate(xs))`"
)
_IN_A_COMPREHENSION = (
    "a comprehension's items cannot be restored. Write a `for` statement that appends to a list"
)
_IN_A_GENERATOR = (
    "the loop yields or awaits, and what runs meanwhile cannot be restored. Loop over the "
    "generator instead, as in `for x in resumable(batches())`"
)


@dataclass(frozen=True)
class Site:
    header: str
    code: str  # A digest that changes with the loop's statements, but not with its comments.
    names: frozenset[str] = frozenset()  # The variables that it mentions.
    last_line: int = 0
    may_seed: bool = False


class UnresumableError(Exception):
    """The message says why, and which rewrite works."""


def loop_at(frame: FrameType, iterable: object) -> tuple[Site, FrameType]:
    """The `for` statement that has asked `iterable` for an iterator, in `frame` or through tqdm."""
    is_in_bar = False
    while is_tqdms(frame) and frame.f_back:
        is_in_bar |= getattr(locals_in(frame).get("self"), "iterable", None) is iterable
        frame = frame.f_back
    site, source = _loop_at(frame.f_code, frame.f_code.co_filename, frame.f_lasti, is_in_bar)
    if is_in_bar and source != "tqdm":
        bar = (frame.f_globals | locals_in(frame)).get(source)
        if getattr(bar, "iterable", None) is not iterable:
            raise UnresumableError(_IN_A_WRAPPER)
    return site, frame


def lead_in(frame: FrameType | None, last_line: int = 0) -> str:
    """A digest of the user's code that has led to `frame`, and of the numbers passed on the way."""
    described: list[object] = []
    while frame:
        code = frame.f_code
        if is_users(frame.f_globals) and code.co_flags & inspect.CO_NEWLOCALS:
            values = locals_in(frame)
            passed = map(values.get, code.co_varnames[: code.co_argcount + code.co_kwonlyargcount])
            described += digest_of_code(code), [n for n in passed if type(n) in (int, float, bool)]
        elif is_users(frame.f_globals):
            lines = linecache.getlines(code.co_filename)[: max(last_line, frame.f_lineno)]
            described += "".join(re.sub(r"(^|\s)#.*", "", line) for line in lines).split()
            if frame.f_globals.get("__name__") == "__main__":
                break
        frame, last_line = frame.f_back, 0
    return _digest(described)


def line_at(frame: FrameType) -> str:
    return _line(frame.f_code, frame.f_lineno)


def is_users(scope: dict[str, object]) -> bool:
    """Whether these are the globals of a notebook or a script, or of a module beside it."""
    file = scope.get("__file__")
    return scope.get("__name__") == "__main__" or (isinstance(file, str) and _is_users_file(file))


def is_tqdms(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).partition(".")[0] == "tqdm"


def may_seed(function: FunctionType) -> bool:
    return is_users(function.__globals__) and any(
        map(_SEEDING.fullmatch, function.__code__.co_names)
    )


def is_users_class(kind: type) -> bool:
    return is_users(getattr(sys.modules.get(kind.__module__), "__dict__", {}))


@functools.lru_cache(maxsize=4096)
def digest_of_code(code: CodeType) -> str:
    return _digest(list(_behaviour(_steps_of(code))))


@functools.lru_cache(maxsize=4096)
def globals_of(code: CodeType) -> frozenset[str]:
    """Those that a function mentions, also in the functions inside it."""
    return frozenset(_names(_steps_of(code), are_global=True))


@functools.lru_cache(maxsize=256)
def _loop_at(code: CodeType, file: str, offset: int, has_begun: bool) -> tuple[Site, str]:
    """Also the name of what it loops over or calls for that. Equal code may be in two `file`s."""
    steps = _steps_of(code)
    at = max(number for number, step in enumerate(steps) if step.offset <= offset) - has_begun
    if [step.opname for step in steps[at : at + 2]] != ["GET_ITER", "FOR_ITER"]:
        is_collected = steps[at].opname == "GET_ITER"
        raise UnresumableError(_IN_A_COMPREHENSION if is_collected else _IN_A_WRAPPER)
    span = range(steps[at + 1].offset, steps[at + 1].argval)
    body = [step for step in steps[at + 2 :] if step.offset in span]
    if _fills_a_comprehension(body):
        raise UnresumableError(_IN_A_COMPREHENSION)
    # Python may move an `except` clause to the function's end, from where it jumps back.
    inside = body + [step for step in steps if step.opcode in _JUMPS and step.argval in span]
    lines = [line for step in inside if (line := _start(step)[0])]
    statement = [step for step in steps if min(lines) <= _start(step)[0] <= max(lines)]
    if any(step.opname == "YIELD_VALUE" for step in statement):
        raise UnresumableError(_IN_A_GENERATOR)
    # What follows the loop may share its last line, in the form of an implicit return.
    own = [step for step in statement if step.offset < span.stop]
    names = frozenset(_names(statement, are_global=False))
    seeds = any(_SEEDING.fullmatch(step.argval) for step in body if step.opcode in dis.hasname)
    site = Site(_line(code, min(lines)), _digest(list(_behaviour(own))), names, max(lines), seeds)
    loads = (
        s for s in steps[:at] if s.opname[:5] == "LOAD_" and _start(s) == _start(steps[at - 1])
    )
    return site, str([None, *(step.argval for step in loads)][-1])


@functools.lru_cache(maxsize=64)
def _steps_of(code: CodeType) -> list[dis.Instruction]:
    return [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]


def _fills_a_comprehension(body: list[dis.Instruction]) -> bool:
    """Whether it adds to a collection that lies deeper on the stack than the loop's iterator."""
    inner = [range(step.offset, step.argval) for step in body if step.opname == "FOR_ITER"]
    return any(
        step.opname in _COLLECTING and step.argval > 1 + sum(step.offset in span for span in inner)
        for step in body
    )


def _names(steps: Iterable[dis.Instruction], are_global: bool) -> Iterator[str]:
    for step in steps:
        if isinstance(step.argval, CodeType):
            yield from globals_of(step.argval)
        elif (naming := _NAMING.match(step.opname)) and (
            not are_global or naming[2] in ("NAME", "GLOBAL")
        ):
            yield from step.argval if isinstance(step.argval, tuple) else [step.argval]


def _behaviour(steps: Iterable[dis.Instruction]) -> Iterator[object]:
    """What they do, without what depends on the rest of their file or on the process."""
    for step in steps:
        argument = step.argval
        if isinstance(argument, CodeType):
            argument = digest_of_code(argument)
        elif isinstance(argument, frozenset):
            argument = sorted(map(repr, argument))
        elif step.opcode in _JUMPS:
            argument = None
        if step.opname not in ("NOP", "PUSH_NULL"):
            yield step.opname.replace("LOAD_METHOD", "LOAD_ATTR"), argument, step.is_jump_target


def _start(step: dis.Instruction) -> tuple[int, int | None]:
    """The line and column at which its source begins."""
    return (step.positions.lineno or 0, step.positions.col_offset) if step.positions else (0, None)


def _line(code: CodeType, number: int) -> str:
    return linecache.getline(code.co_filename, number).strip().rstrip(":") or f"line {number}"


@functools.lru_cache(maxsize=4096)
def _is_users_file(file: str) -> bool:
    return not (file.startswith(_STANDARD_LIBRARY) or _NOT_USERS.search(file))


def _digest(described: object) -> str:
    return hashlib.sha256(ascii(described).encode()).hexdigest()[:16]
