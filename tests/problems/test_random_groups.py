"""Random bodies with barriers give what Python's threads give, with real barriers."""

import itertools
import linecache
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
from hypothesis import example, given, settings
from hypothesis import strategies as st

import labkit as lk

GROUPS = [(8,), (5,), (2, 4), (4, 1), (1, 3), (2, 1, 2)]
SERIAL = itertools.count()


class Writer:
    """Has no races by construction: each exchange is closed by a barrier. `v` differs between items; `g` does not."""

    def __init__(self, rng, items):
        self.rng, self.items = rng, items
        self.names = (f"k{n}" for n in itertools.count())
        self.helpers = []

    def test(self, together):
        value = "g" if together else self.rng.choice(["t", "v", "t + v"])
        return self.rng.choice(
            [f"({value}) % 2 == 0", f"({value}) % 3 > 0", f"{value} < {self.rng.randrange(5)}"]
        )

    def nested(self, depth, together, in_helper):
        """`together` says whether the whole group is inside it."""
        rng, name = self.rng, next(self.names)
        inside = [f"    {line}" for line in self.block(depth - 1, together, in_helper)]
        count = rng.choice(["2", "g % 3", "n"] if together else ["t % 3", "v % 4", "t"])
        leave = rng.choice(["break", "continue", *["return v"] * (in_helper and together)])
        jump = [f"    if {self.test(together)}:", f"        {leave}"] * (rng.random() < 0.3)
        inside = rng.choice([jump + inside, inside + jump]) if (form := rng.randrange(4)) > 1 else inside
        if form == 0:
            return [f"if {self.test(together)}:", *inside]
        if form == 1:
            other = [f"    {line}" for line in self.block(depth - 1, together, in_helper)]
            return [f"if {self.test(together)}:", *inside, "else:", *other]
        if form == 2:
            return [f"for {name} in range({count}):", f"    v = (v + {name}) % 97", *inside]
        return [f"{name} = {count}", f"while {name} > 0:", f"    {name} -= 1", *inside]

    def exchange(self):
        rng, other = self.rng, f"(t + {self.rng.randrange(1, self.items)}) % {self.items}"
        array, at = rng.choice([("s", "{}"), ("s", "{}"), ("w", "g, {}")])
        meet = rng.choice([["lk.barrier()"], ["lk.arrive()", "v = (v + 1) % 97", "lk.wait()"]])
        return [
            f"{array}[{at.format('t')}] = v",
            *meet,
            f"v = (v * 3 + int({array}[{at.format(other)}])) % 97",
            "lk.barrier()",
        ]

    def statement(self, depth, together, in_helper):
        rng = self.rng
        kind = rng.randrange(8 if depth else 4)
        if kind < 2 and together:
            return self.exchange()
        if kind == 2:
            return [
                rng.choice(
                    ["lk.atomic_add(z, v % 4, 1)", "lk.atomic_max(z, 4, v)", "v = (v + int(p[v % 2])) % 97"]
                )
            ]
        if kind < 4:
            return [rng.choice(["v = (v * 5 + t) % 97", "p[t % 2] = v"])]
        if kind == 4 and not in_helper:
            name, lines = f"helper{len(self.helpers)}", self.block(depth - 1, together, True)
            self.helpers.append("\n    ".join([f"def {name}(v, t, g, s, p):", *lines, "return v + 1"]))
            return [f"v = (v + {name}(v, t, g, s, p)) % 97"]
        return self.nested(depth, together and rng.random() < 0.6, in_helper)

    def block(self, depth, together, in_helper=False):
        return [
            line for _ in range(self.rng.randint(1, 3)) for line in self.statement(depth, together, in_helper)
        ]


def random_source(rng, group):
    writer, items = Writer(rng, int(np.prod(group))), int(np.prod(group))
    indices = ", ".join("ijk"[: len(group)])
    t = " + ".join(f"lk.local_id({d}) * {int(np.prod(group[d + 1 :]))}" for d in range(len(group)))
    start = [f"t, g = {t}, lk.group_id()", f"s, p = lk.local({items}, 'int32'), lk.private(2, np.int32)"]
    start += ["p[0], p[1] = 1, t", f"v = int(x[{indices}])"]
    leave = [f"y[{indices}] = -v", f"if {writer.test(False)}:", "    return", *writer.block(1, False)]
    lines = [
        *start,
        *writer.block(3, True),
        *writer.exchange(),
        *leave * (rng.random() < 0.4),
        f"y[{indices}] = v",
    ]
    return "\n".join([*writer.helpers, "\n    ".join([f"def body({indices}):", *lines])]) + "\n"


def scope_of(source, group, library):
    shape, name = (3 * group[0], *group[1:]), f"<random group {next(SERIAL)}>"
    linecache.cache[name] = (len(source), None, source.splitlines(True), name)
    x = np.random.default_rng(0).integers(0, 97, shape, np.int32)
    scope = dict(np=np, lk=library, n=2, x=x, y=np.zeros_like(x), z=np.zeros(5, "int32"))
    scope["w"] = np.zeros((3, x.size // 3), "int32")
    exec(compile(source, name, "exec"), scope)
    return scope


def by_threads(source, group):
    items, own, lock = list(np.ndindex(group)), threading.local(), threading.Lock()
    meeting, shared = threading.Barrier(len(items), timeout=20), np.zeros(len(items), "int32")

    def atomic(combine):
        def update(array, at, value):
            with lock:
                array[at] = combine(array[at], value)

        return update

    library = SimpleNamespace(
        local=lambda *_: shared, private=np.zeros, local_id=lambda d: own.at[d], group_id=lambda: own.group,
        barrier=meeting.wait, arrive=lambda: None, wait=meeting.wait, atomic_add=atomic(np.add), atomic_max=atomic(max),
    )  # fmt: skip
    scope = scope_of(source, group, library)

    def item(at):
        for own.group in range(3):
            own.at = at
            scope["body"](own.group * group[0] + at[0], *at[1:])
            meeting.wait()

    with ThreadPoolExecutor(len(items)) as pool:
        list(pool.map(item, items))
    return scope


def compare(seed, device):
    rng = random.Random(seed)
    group = rng.choice(GROUPS)
    source = random_source(rng, group)
    expected, scope = by_threads(source, group), scope_of(source, group, lk)
    kernel = lk.parallel_for(scope["x"].shape, scope["body"], device, group=group)
    for name in "ywz":
        np.testing.assert_array_equal(scope[name], expected[name], source)
    return kernel


@settings(max_examples=settings().max_examples // 8)
@given(st.integers(0, 2**32))
@example(170)  # PoCL 3.0 gets it wrong with its barriers inside a branch
def test_a_random_body_gives_what_threads_give(device, seed):
    assert compare(seed, device).measure(repeats=1).status == "ok"
