"""Cells that define `x` as code, each with a probe that must agree wherever `x` goes."""

CODE = {
    "function": (
        """
        import math
        SCALE = 3
        def helper(n): return math.floor(n) * SCALE
        def x(n: float, /, k=[1], *, more=2) -> int:
            "Documented."
            return helper(n) + k[0] + more
        """,
        "x(2.5), x.__doc__, x.__name__, x.__annotations__",
    ),
    "defaults keep their value": ("n = 1\ndef x(a=n, b=lambda: 5): return a + b()\nn = 9", "x()"),
    "recursion": ("def x(n): return 1 if n < 2 else n * x(n - 1)", "x(5)"),
    "mutual recursion": (
        "def x(n): return n == 0 or odd(n - 1)\ndef odd(n): return n != 0 and x(n - 1)",
        "x(4), x(5)",
    ),
    "lambdas on one line": (
        "x = [lambda a: a + 1, lambda a: a - 1, lambda a: lambda b: a * b]",
        "x[0](5), x[1](5), x[2](2)(3)",
    ),
    "lambdas in a comprehension": (
        "x = [lambda: i for i in range(2)] + [lambda i=i: i for i in range(2)]",
        "[f() for f in x]",
    ),
    "lambda over lines": ("x = dict(f=lambda a:\n   a +\n 1, é='é')", "x['f'](1)"),
    "closures share a variable": (
        '''
        def counter():
            n = 0
            def bump(by):
                nonlocal n
                n += by
            def read():
                return """a
          b""", n
            return bump, read
        x = counter()
        ''',
        "x[0](2), x[1](), x[0](-2)",
    ),
    "recursive closure": (
        "def make():\n  def f(n): return n and n + f(n - 1)\n  return f\nx = make()",
        "x(4), x.__qualname__",
    ),
    "decorated": (
        """
        import functools
        def times(k):
            def decorate(f):
                @functools.wraps(f)
                def wrapper(*a): return k * f(*a)
                return wrapper
            return decorate
        @times(2)
        @times(
            3)
        def x(n): return n + 1
        """,
        "x(1), x.__name__, x.__wrapped__(1)",
    ),
    "cached": (
        "import functools\n@functools.lru_cache(7)\ndef x(n): return n and n + x(n - 1)",
        "x(5), x.cache_parameters()",
    ),
    "context manager": (
        "import contextlib\n@contextlib.contextmanager\ndef x(): yield 4",
        "x().__enter__()",
    ),
    "single dispatch": (
        """
        import functools
        @functools.singledispatch
        def x(a): return "any"
        @x.register
        def _(a: int): return "int"
        """,
        "x(1), x('')",
    ),
    "single dispatch method": (
        """
        import functools
        class A:
            @functools.singledispatchmethod
            def f(self, a): return "any"
            @f.register
            def _(self, a: int): return "int"
        x = A()
        """,
        "x.f(1), x.f('')",
    ),
    "not a number": ("def x(): return 1e999 - 1e999", "repr(x())"),
    "hints of a library": (
        "import numpy.typing as npt\ndef x(a: npt.ArrayLike) -> list[int]: return a",
        "x(1), x.__annotations__['return']",
    ),
    "generator and coroutine": (
        "import asyncio\ndef g(): yield 1\nasync def x(): return [*g()]",
        "__import__('asyncio').run(x())",
    ),
    "submodule": (
        "import xml.dom.minidom\ndef x(): return xml.dom.minidom.parseString('<a/>').toxml()",
        "x()",
    ),
    "under a cell magic": ("%%time\ndef x(): return 8", "x()"),
    "using a magic": ("def x():\n    found = %who_ls function\n    return 'x' in found", "x()"),
    "lazy annotations": (
        """
        from __future__ import annotations
        from dataclasses import dataclass, InitVar, fields
        from typing import ClassVar
        @dataclass
        class A:
            a: Unknown
            seed: InitVar[int] = 0
            kind: ClassVar[str] = "k"
            def f(self):
                def inner(a: Unknown): return a
                return inner([f.type for f in fields(self)])
        x = A(1)
        """,
        "x, x.f(), x.kind",
    ),
    "class": (
        """
        import functools
        class Base:
            def name(self): return "base"
        class A(Base):
            size = 2
            class Inner:
                def f(self): return 1
            def __init__(self): self.__hidden = 5
            def name(self): return super().name() + super(A, self).name()
            @property
            def hidden(self): return self.__hidden
            @functools.cached_property
            def slow(self): return 6
            @classmethod
            def make(cls): return cls()
            @staticmethod
            def plain(): return 7
        A.patched = lambda self: 8
        x = A()
        """,
        "x.name(), x.hidden, x.slow, x.make().size, x.plain(), x.Inner().f(), x.patched()",
    ),
    "slots": (
        "class A:\n  __slots__ = ('a', '__b')\nx = A(); x.a = 1",
        "x.a, hasattr(x, '__dict__')",
    ),
    "dataclass": (
        """
        import dataclasses as dc
        @dc.dataclass(order=True)
        class Base:
            a: int
            tags: list[str] = dc.field(default_factory=lambda: ["t"], metadata={"m": 1})
        @dc.dataclass
        class A(Base):
            seed: dc.InitVar[int] = 0
            _: dc.KW_ONLY
            rate: float | None = dc.field(default=0.5, repr=False)
            def __post_init__(self, seed): self.a += seed
        x = A(1), dc
        """,
        "x[0], x[1].replace(x[0], seed=2), x[0].rate, dict(x[1].fields(x[0])[1].metadata)",
    ),
    "frozen dataclass with slots": (
        """
        from dataclasses import dataclass
        @dataclass(frozen=True, slots=True)
        class A:
            a: int = 1
            def __repr__(self): return f"<{self.a}>"
        x = {A(2): "found"}
        """,
        "repr(x), x[A(2)], A(), hasattr(A(), '__dict__')",
    ),
    "enums": (
        """
        import enum
        class Planet(enum.Enum):
            EARTH = 5, 6
            HOME = 5, 6
            def __init__(self, mass, radius): self.mass = mass
            def heavy(self): return self.mass > 1
            @classmethod
            def _missing_(cls, value): return cls.EARTH
        class Mode(enum.IntFlag):
            R = enum.auto()
            W = enum.auto()
        class Word(str, enum.Enum):
            A = "a"
        x = Planet.HOME, Mode.R | Mode.W, Word.A, enum.StrEnum("Made", "b c").c
        """,
        "repr(x), x[0].heavy(), Planet(0) is x[0], x[1] & 1, x[2] == 'a', str(x[3])",
    ),
    "named tuples": (
        """
        import collections, typing
        class A(typing.NamedTuple):
            a: int
            b: "list[A]" = None
            def twice(self): return self.a * 2
        x = A(1), collections.namedtuple("B", "p q")(1, 2)
        """,
        "repr(x), x[0].twice(), repr(A(3)), x[1]._replace(p=4)._asdict()",
    ),
    "typing": (
        """
        import abc, typing as t
        T = t.TypeVar("T", bound=int)
        Id = t.NewType("Id", int)
        class Row(t.TypedDict, total=False):
            a: t.Optional[Id]
        @t.runtime_checkable
        class Sized(t.Protocol):
            def size(self) -> int: ...
        class Shape(abc.ABC, t.Generic[T]):
            @abc.abstractmethod
            def size(self) -> T: ...
        class Box(Shape[int]):
            def size(self): return 1
        x = Box(), Sized, Row
        """,
        "isinstance(x[0], Sized), isinstance(1, Sized), [*Shape.__abstractmethods__], "
        "Shape[int], Row(a=1), [*Row.__optional_keys__]",
    ),
    "hooks do not run again": (
        """
        class Meta(type):
            def __new__(meta, name, bases, body):
                return super().__new__(meta, name, bases, {**body, "loud": body["word"].upper()})
        class Base:
            known = {}
            def __init_subclass__(cls, key): Base.known[key] = cls
        class A(Base, key="a"): pass
        class B(metaclass=Meta): word = "b"
        x = A, B
        """,
        "x[0].known['a'] is x[0], len(x[0].known), x[1].loud",
    ),
    "class from a factory": (
        """
        def make(k):
            class A:
                def f(self): return k
            return A
        x = make(1)(), make(2)(), make(2)()
        """,
        "[a.f() for a in x], type(x[1]) is type(x[2])",
    ),
    "exception": ("class Oops(ValueError): pass\nx = Oops('no')", "x, isinstance(x, ValueError)"),
    "state that needs a global": (
        """
        import math
        class A:
            def __getstate__(self): return 9
            def __setstate__(self, state): self.root = math.sqrt(state)
        x = A(); x.root = 3.0
        """,
        "x.root",
    ),
    "standard library": (
        """
        import collections, datetime, decimal, functools, io, pathlib, re, types, zoneinfo
        x = [
            pathlib.Path("a/b"), pathlib.PurePosixPath("c"), re.compile("a+"), decimal.Decimal(1),
            datetime.datetime(2024, 1, 1, tzinfo=zoneinfo.ZoneInfo("Asia/Tokyo")), {1: 2}.keys(),
            types.SimpleNamespace(a=1), types.FunctionType, type(None), range(3), {3, 1},
            collections.defaultdict(lambda: 4), functools.partial(max, 5), io.StringIO("text"),
        ]
        """,
        "repr(x[:-3]), x[-3]['new'], x[-2](1), x[-1].getvalue()",
    ),
}
