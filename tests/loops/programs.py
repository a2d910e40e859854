"""Random programs with resumable loops, cut off at random points and compared with plain Python.

python -m tests.loops.programs COUNT [FIRST_SEED]
"""

import importlib.util
import random
import sys
import tempfile
from collections import Counter
from pathlib import Path
from textwrap import indent

from colab_persist_ext import CheckpointError
from tests.loops.bench import Bench

EARLIER_CELL = """
import collections, io, itertools, random, numpy as np
from tqdm import tqdm
random.seed({seed}); np.random.seed(2)
own, rng, rate = random.Random(3), np.random.default_rng(4), {rate}
def mix(a, b): return (a * 31 + number(b)) % 1000003
def number(x):
    if isinstance(x, str): return len(x) + ord(x[0])
    if hasattr(x, "tolist"): x = x.tolist()
    return sum(n * number(y) for n, y in enumerate(x, 1)) if isinstance(x, list | tuple) else int(x)
class Model:
    made = 0
    def __init__(self, w): self.w, self.parts = w, [[0]]; Model.made += 1
    def step(self, x): self.w = mix(self.w, x) + rate
class Slots: __slots__ = ("w",)
class Epochs:
    def __init__(self): self.n = 0
    def __iter__(self):
        self.n += 1
        return iter(random.Random(self.n).sample(range(9), 4))
def counter():
    n = 0
    def count():
        nonlocal n
        n += 1
        return n
    return count
def bump(x):
    global hidden
    hidden = mix(hidden, x)
def drawing(source):
    for _ in range(4): yield int(source.random() * 99)
def reshuffling():
    for _ in range(2): yield from own.sample(range(3), 3)
def buffered():
    buffer = []
    for n in range(4):
        buffer.append(n)
        yield buffer
def following():
    for _ in range(4): yield model.w % 7
def until_even():
    for n in range(5):
        yield n
        if model.w % 2 == 0: return
def passing(items):
    for x in resumable(items, model):
        tick(); model.step(x)
        yield x
model, slots, epochs, count, hidden = Model(1), Slots(), Epochs(), counter(), 0
slots.w, table, log, weights = 0, {{"w": 0}}, [], np.zeros((2, 3), int)
row, part, recent = weights[1], model.parts[0], collections.deque(maxlen=3)
shared, endless, queue, best = iter(range(10**6)), (n * n for n in range(10**6)), [1, 2, 3], None
"""
TORCH = """
import torch
torch.manual_seed(5)
class Noisy(torch.utils.data.Dataset):
    def __len__(self): return 6
    def __getitem__(self, n): return n * 100 + int(torch.randint(99, ()))
Loader, generator = torch.utils.data.DataLoader, torch.Generator().manual_seed(6)
sampler = torch.utils.data.RandomSampler(range(6), generator=torch.Generator().manual_seed(7))
batches = torch.utils.data.BatchSampler(sampler, 2, False)
loader = Loader({data}, {options})
net = torch.nn.Linear(2, 1)
optimizer = torch.optim.SGD(net.parameters(), 0.1, momentum=0.9)
"""
LOADERS = (
    *("2, shuffle=True", "2, shuffle=True, generator=generator", "batch_sampler=batches") * 8,
    "2, shuffle=True, num_workers=1",
    "2, shuffle=True, num_workers=1, persistent_workers=True",
)
RESULT = """
result = [model.w, model.parts, part, Model.made, slots.w, table, log, weights.tolist(), hidden,
    row.tolist(), list(recent), count(), next(shared), next(endless), queue, total, epochs.n,
    best and best.w, best is model, random.random(), own.random(), rng.random(), np.random.rand()]
"""
ITERABLES = (
    *("range(2)", "range(3)", "range(4)", "range(5)", "[3, 1, 2]", "'abc'", "range(0)"),
    *("rng.permutation(4)", "np.random.permutation(3)", "own.sample(range(9), 3)", "epochs"),
    *("enumerate(epochs)", "zip(range(4), shared)", "itertools.islice(shared, 3)", "buffered()"),
    *("drawing(own)", "drawing(random)", "reshuffling()", "following()", "until_even()"),
    *("itertools.islice(endless, 3)", "map(number, 'abc')", "reversed(range(3))", "queue"),
    *("{1: 2, 3: 4}.items()", "tqdm(range(3), file=io.StringIO())", "range(model.w % 3 + 1)"),
    "io.StringIO('a\\nbb\\nccc')",
)
TORCH_ITERABLES = ("loader", "enumerate(loader)", "zip(loader, range(9))") * 6
STATEMENTS = (
    *("model.step(X)", "model.step(X)", "total = mix(total, X)", "total += scale", "bump(X)"),
    *("log.append(model.w)", "log.append([number(X)])", "table['w'] = mix(table['w'], X)"),
    *("table[number(X) % 3] = total", "table.pop(1, None)", "weights += number(X)", "row *= 2"),
    *("row = weights[number(X) % 2]", "part.append(number(X))", "model.parts.append(part := [1])"),
    *("slots.w = mix(slots.w, X)", "recent.append(total)", "model.step(count())"),
    *("model.step(random.random() * 99)", "model.step(own.random() * 99)", "total = model.w"),
    *("model.step(rng.integers(99))", "total += np.random.randint(99)", "emit(model.w)"),
    *("emit((total, hidden))", "best = model", "best = Model(model.w)", "model = Model(total)"),
    *("if best: best.step(X)", "if len(queue) < 5: queue.append(total % 9)", "random.seed(total)"),
    *("model.step(next(shared))", "total += next(endless)", "own = random.Random(total)"),
    *("weights = weights + 1", "count = counter()", "model.step(rng.spawn(1)[0].integers(9))"),
    "try: total //= model.w % 2\nexcept ZeroDivisionError: log.append(scale)",
    "model.step(sum(scale * n for n in range(3)))",
    "globals()['hidden'] += 1",
)
TORCH_STATEMENTS = (
    *("net(torch.rand(2)).sum().backward()", "optimizer.step(); optimizer.zero_grad()") * 3,
    *("model.step(torch.randint(99, ()))", "log.append(net.bias.item())") * 2,
)
STATE = ("model", "log", "table", "weights", "own", "rng", "[model]", "{'m': model}", "slots")
HEADS = (
    *("for X in resumable(ITEMS):",) * 14,
    *("for X in PLAIN:",) * 4,
    "for X in tqdm(resumable(ITEMS), file=io.StringIO()):",
    "named = resumable(ITEMS)\nfor X in named:",
    "for X in enumerate(resumable(ITEMS)):",
    "for X in enumerate(zip(resumable(ITEMS), range(9))):",
    "for X in enumerate(tqdm(resumable(ITEMS), file=io.StringIO())):",
    "for X in enumerate(passing(PLAIN)):",
)
EXPRESSIONS = (
    "log.append([tick() or mix(model.w, y) for y in resumable(ITEMS)])",
    "log.append([tick() or number(y) for _ in 'ab' for y in resumable(ITEMS)])",
    "model.step(sum(tick() or number(y) for y in resumable(ITEMS)))",
)
ENDINGS = (
    *("",) * 8,
    "if model.w % 3 == 0: break",
    "if total % 2: continue\nmodel.step(1)",
    "if model.w % 4 == 0: raise KeyError",
)


class Program:
    def __init__(self, seed):
        self.dice = dice = random.Random(seed)
        self.has_torch = dice.random() < 0.12 and bool(importlib.util.find_spec("torch"))
        data = dice.choice(["range(6)", "Noisy()"])
        self._torch = TORCH.format(data=data, options=dice.choice(LOADERS)) * self.has_torch
        self._functions, self._names = [], 0
        self._body = "\n".join(self._block(0, "1") for _ in range(dice.choice([1, 1, 2, 3])))

    def cells(self, rate=1, seed=1, scale=1, total=0):
        """The arguments are what a user may edit between two runs."""
        ending = RESULT + "result += net.weight.tolist(), torch.rand(1).item()" * self.has_torch
        cell = "\n".join([f"scale, total = {scale}, {total}", *self._functions, self._body])
        return EARLIER_CELL.format(rate=rate, seed=seed) + self._torch, cell + ending

    def _block(self, depth, x):
        """A loop or a call, with code before and after it."""
        kind = self.dice.choices([self._loop, self._call, self._expression], [8, 2, 0.5])[0]
        return "\n".join([*self._statements(x, 0), kind(depth), *self._statements(x, 0), "tick()"])

    def _statements(self, x, fewest):
        pool = STATEMENTS + TORCH_STATEMENTS * 2 * self.has_torch
        return [s.replace("X", x) for s in self.dice.choices(pool, k=self.dice.randint(fewest, 3))]

    def _loop(self, depth):
        dice, x = self.dice, f"x{self._new_number()}"
        body = ["tick()", *self._statements(x, 1)]
        if depth < 2 and dice.random() < 0.5 / (depth + 1):
            body += [self._block(depth + 1, x) for _ in range(dice.choice([1, 1, 2]))]
        head = self._with_items(dice.choice(HEADS).replace("X", x))
        loop = f"{head}\n{_indented([*body, ending := dice.choice(ENDINGS)])}"
        if dice.random() < 0.2:
            loop += "\nelse: log.append('else')"
        if "raise" in ending:
            loop = f"try:\n{_indented([loop])}\nexcept KeyError: log.append('caught')"
        return f"{x} = 0\n{loop}\nmodel.step({x})" if dice.random() < 0.3 else loop

    def _call(self, depth):
        """A function with a model, a total and a generator of its own, as for one fold."""
        dice, name = self.dice, f"train{self._new_number()}"
        start = "global part, row, weights, count, best\nmodel, total = Model(n), n"
        start += "\nown = random.Random(n)" + "\npeek = lambda: total" * dice.randint(0, 1)
        loop = self._loop(depth + 1)
        loop = loop.replace(": break", ": return total") if dice.random() < 0.5 else loop
        self._functions += [f"def {name}(n):\n{_indented([start, loop, 'return model.w + total'])}"]
        calls = "log.append([F(fold) for fold in range(3)])", "model.step(F(scale))", "F(1); F(1)"
        return dice.choice(calls).replace("F(", f"{name}(")

    def _expression(self, depth):
        return self._with_items(self.dice.choice(EXPRESSIONS))

    def _with_items(self, text):
        items = self.dice.choice(ITERABLES + TORCH_ITERABLES * self.has_torch)
        state = self.dice.sample(STATE, self.dice.randint(0, 3))
        return text.replace("PLAIN", items).replace("ITEMS", ", ".join([items, *state]))

    def _new_number(self):
        self._names += 1
        return self._names


def _indented(statements):
    return indent("\n".join(statements), "    ")


def try_out(bench, seed):
    """Returns the verdict on one program, and whether its last run did less than all the work."""
    program = Program(seed)
    dice, edits = program.dice, {}
    if dice.random() < 0.15:
        edits = {dice.choice(["rate", "seed", "scale", "total"]): 5}
    expected = bench.run(*program.cells(**edits), is_plain=True)
    effects, total, said = bench.effects, bench.ticks, ""
    bench.forget()
    bench.set_interval(dice.choice([0, 3600]))
    cuts = [dice.randint(total // 3 + 1, total) for _ in range(dice.choice([1, 1, 2, 3]))]
    for number, cut in enumerate([*cuts, None]):
        saves = {dice.randint(1, cut), cut - dice.randint(1, 3)} if cut else ()
        is_edited = number > 0 or not edits
        try:
            result = bench.run(*program.cells(**edits if is_edited else {}), cut=cut, saves=saves)
        except CheckpointError as error:
            is_clear = "turns, and now has" in str(error)
            return "failed clearly" if is_clear else "FAILED TO RESTORE", False
        said += bench.said
        remaining = iter(effects)  # Work may be done again, but never on another state.
        if (
            is_edited
            and "not exact:" not in said
            and not all(e in remaining for e in bench.effects)
        ):
            return "DIFFERED IN SILENCE", False
        if is_edited and result is not None:
            break
    if "not exact:" in bench.said:
        return f"said 'not exact', and was {'' if result == expected else 'not '}equal", True
    if result != expected or "cannot be saved" in said:
        return "DIFFERED IN SILENCE" if result != expected else "WAS NOT SAVED", False
    return "exact", bench.ticks < total


def main(count, first=0):
    verdicts = Counter()
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(Path(folder))
        for seed in range(first, first + count):
            verdict, has_gone_on = try_out(bench, seed)
            verdicts[verdict] += 1
            verdicts["exact, and skipped work"] += verdict == "exact" and has_gone_on
            if verdict.isupper():
                print(f"Seed {seed}: {verdict}", flush=True)
            if (done := seed - first + 1) % 250 == 0 or done == count:
                print(f"After {done}: {dict(verdicts.most_common())}", flush=True)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
