"""A look at everything that some variables lead to, from which digests of them are made."""

import hashlib
import marshal
import numbers
import types
from collections import deque
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from colab_persist_ext.vm import libraries
from colab_persist_ext.vm.libraries.library import Contents
from colab_persist_ext.vm.loops import sites
from colab_persist_ext.vm.loops.bindings import Binding, key_of
from colab_persist_ext.vm.loops.contents import ATOMS, contents_of

Path = tuple[str, ...]
"""The key of a root, and the label of each part on the way from there to an object."""

_SAMPLED = 1024


@dataclass(eq=False, slots=True)
class Node:
    value: Any
    path: Path
    contents: Contents
    own: bytes = b""  # A digest of all that it holds, but for `children`.
    children: dict[str, "Node"] = field(default_factory=dict)

    @property
    def form(self) -> str:
        """What must be alike in two objects for one to take the other's contents."""
        return f"{type(self.value).__name__} {self.contents.size}"


class Survey:
    """It holds every object that it has seen, so it must not be kept while the program runs.

    The objects `apart` are not looked into. With `grows`, the globals that the user's functions
    mention are added to `roots`.
    """

    def __init__(
        self, roots: dict[str, object], apart: Collection[object] = (), grows: bool = False
    ) -> None:
        self.nodes: dict[int, Node] = {}
        self.roots: dict[str, Node] = {}
        self._apart = {id(value) for value in apart}
        while keys := [key for key in roots if key not in self.roots]:
            known = len(self.nodes)
            self.roots |= zip(keys, self.add((roots[key], (key,)) for key in keys), strict=True)
            for node in islice(self.nodes.values(), known, None) if grows else ():
                if type(node.value) is types.FunctionType:
                    for key, binding in _globals_of(node.value):
                        roots.setdefault(key, binding)

    def add(self, starts: Iterable[tuple[object, Path]]) -> list[Node]:
        """Breadth first, so that each object gets the shortest of its paths."""
        pending: deque[Node] = deque()

        def node_of(value: object, path: Path) -> Node:
            if id(value) not in self.nodes:
                contents = Contents() if id(value) in self._apart else contents_of(value)
                pending.append(Node(value, path, contents))
                self.nodes[id(value)] = pending[-1]
            return self.nodes[id(value)]

        found = [node_of(*start) for start in starts]
        while pending:
            node, atoms = pending.popleft(), []
            for label, part in node.contents.parts.items():
                if type(part) in ATOMS:
                    atoms.append((label, part))
                else:
                    atoms.append((label, ...))
                    node.children[label] = node_of(part, (*node.path, label))
            form = None if node.contents.is_disposable else node.form
            described = form, node.contents.data, atoms
            node.own = hashlib.blake2b(marshal.dumps(described, 2), digest_size=16).digest()
        return found

    def follow(self, path: Iterable[str]) -> Node | None:
        key, *labels = path
        node = self.roots.get(key)
        for label in labels:
            node = node and node.children.get(label)
        return node

    def digests(self) -> dict[str, str]:
        """Of each root. It tells shared objects from equal ones, and is alike in any process."""
        return {key: _digest(root) for key, root in self.roots.items()}

    def reach(self, keys: Iterable[str]) -> set[Node]:
        found, pending = set(), [self.roots[key] for key in keys if key in self.roots]
        while pending:
            if (node := pending.pop()) not in found:
                found.add(node)
                pending += node.children.values()
        return found


def digest_of(value: object) -> str:
    return Survey({"": (value,)}).digests()[""]


def sample_of(item: Any, depth: int = 4) -> Any:
    """Enough of a batch to tell it from another, at a cost that does not grow with its size."""
    if type(item) in ATOMS:
        return item
    if issubclass(type(item), libraries.array_types()):
        try:
            flat = item.reshape(-1)
            return repr(flat[:: len(flat) // _SAMPLED + 1].tolist())
        except (AttributeError, RuntimeError, TypeError):  # Such as a sparse tensor.
            return None
    if isinstance(item, numbers.Number):
        return repr(item)
    is_mapping, attributes = isinstance(item, Mapping), getattr(item, "__dict__", {})
    parts = (
        item if isinstance(item, list | tuple) else (item if is_mapping else attributes).values()
    )
    return [sample_of(part, depth - 1) for part in islice(parts, _SAMPLED if depth else 0)]


def _digest(root: Node) -> str:
    digest, pending = hashlib.blake2b(digest_size=12), [root]
    seen: dict[Node, int] = {}
    while pending:
        if (node := pending.pop()) in seen:
            digest.update(b"%d" % seen[node])
            continue
        if not (node.contents.is_value or node.contents.is_disposable):
            seen[node] = len(seen)
        digest.update(node.own)
        pending += node.children.values()
    return digest.hexdigest()


def _globals_of(function: types.FunctionType) -> Iterator[tuple[str, Binding]]:
    if sites.is_users(scope := function.__globals__):
        for name in sorted(sites.globals_of(function.__code__)):
            yield key_of(scope, name), Binding(scope, name)
