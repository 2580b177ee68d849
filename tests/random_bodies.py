"""Writes random bodies for function objects, as source text.

A body is a row of independent pieces, each of which leaves its result in a column of `out`. Floats are small
multiples of 1/4, so that most pieces need no rounding.
"""

import ast
import itertools
import linecache

import numpy as np

_files = itertools.count()
POINTS = 8
ARRAYS = {"u8": "uint8", "i8": "int8", "i16": "int16", "i32": "int32", "u32": "uint32", "i64": "int64"}
ARRAYS |= {
    "f32": "float32",
    "f64": "float64",
    "flags": "bool",
    "u16": "uint16",
    "u64": "uint64",
    "f16": "float16",
}

# Each way to capture a value: how the body reads it, and how it is given another.
CAPTURES = {
    "GLOBAL": "GLOBAL = value",
    "config.gain": "config.gain = value",
    "Settings.gain": "Settings.gain = value",
    "Settings.of_class()": "Settings.hidden = value",
    "settings.own": "settings.own = value",
    "settings.computed": "settings.behind = value",
    "settings.inner.pair[1]": "settings.inner.pair = (0, value)",
    "items[0]": "items[0] = value",
    "options['gain']": "options['gain'] = value",
    "options[KEY][2]": "options[KEY] = {2: value}",
    "config.helper()": "config.helper = enclosing(value)",
    "method()": "method = Settings(value).read",
    "settings.borrowed()": "settings.borrowed = Settings(value).read",
    "enclosed()": "enclosed.__closure__[0].cell_contents = value",
    "default()": "default.__defaults__ = (value,)",
    "keyword()": "keyword.__kwdefaults__['x'] = value",
    "default.attribute": "default.attribute = value",
}

PRELUDE = """
import math, types
import numpy as np

class Settings:
    def __init__(self, own):
        self.own = own
    def read(self):
        return self.own
    @property
    def computed(self):
        return self.behind
    @classmethod
    def of_class(cls):
        return cls.hidden

def enclosing(x):
    return lambda: x
def default(x=0):
    return x
def keyword(*, x=0):
    return x
def clamp(x, low=0, high=200):
    return low if x < low else high if x > high else x
def ordered(a, b):
    if b < a:
        return b, a
    return a, b
def first_positive(a, b):
    for turn in range(2):
        if a > 0:
            return a
        a = b
    return -1

config, settings, items, enclosed = types.ModuleType("config"), Settings(0), [0, 1], enclosing(0)
options, KEY = {}, "inner"
settings.inner = types.SimpleNamespace()
"""


def define(text, scope):
    """Runs source as a notebook's cell is run."""
    name = f"<generated {next(_files)}>"
    linecache.cache[name] = (len(text), None, text.splitlines(True), name)
    exec(compile(text, name, "exec"), scope)


class _Watched(ast.NodeTransformer):
    def visit(self, node):
        self.generic_visit(node)
        if isinstance(node, ast.BinOp | ast.Call) or isinstance(getattr(node, "ctx", None), ast.Load):
            return ast.Call(ast.Name("watch", ast.Load()), [node], [])
        return node


def watched(text):
    """The source, with each value that it computes or reads passed through `watch`."""
    return ast.unparse(_Watched().visit(ast.parse(text)))


def arrays(rng):
    found = {}
    for name, dtype in ARRAYS.items():
        values = rng.integers(-6, 7, POINTS)
        if "int" in dtype:
            limits = np.iinfo(dtype)
            values = values if limits.min else abs(values)
            values[rng.choice(POINTS, 2, replace=False)] = max(limits.min, -(2**40)), min(limits.max, 2**40)
        found[name] = (
            values > 0 if dtype == "bool" else (values / 4 if "float" in dtype else values).astype(dtype)
        )
    return found


def captured_value(rng):
    kinds = (
        int,
        int,
        lambda n: n / 4,
        lambda n: n > 0,
        np.int16,
        lambda n: np.float32(n / 2),
        lambda n: n << 33,
    )
    return kinds[rng.integers(len(kinds))](int(rng.integers(-9, 10)))


class Writer:
    def __init__(self, rng):
        self.rng = rng
        self.names = []

    def pick(self, *options):
        return options[self.rng.integers(len(options))]

    def leaf(self):
        return self.pick(
            "i",
            self.pick("(i * 100)", "(i - 4)", "(i * 2654435761)"),
            self.pick("0", "1", "3", "(-1)", "300", "True", "False", "0.5", "(-2.25)", "5000000000"),
            f"{self.pick(*ARRAYS)}[{self.pick('i', 'i - 1', '-i')}]",
            f"{self.pick('u8', 'i8', 'f32')}[i]",
            self.pick(*CAPTURES),
            *self.names * 2,
        )

    def expr(self, depth=2):
        if depth == 0 or self.rng.random() < 0.1:
            return self.leaf()
        a, b = self.expr(depth - 1), self.expr(depth - 1)
        return self.pick(
            f"({a} {self.pick('+', '-', '*')} {b})",
            f"({a} {self.pick('+', '-', '*', '//', '%', '&', '|', '^')} {b})",
            f"({a} {self.pick('>> 2', '<< i', '** 2', '/ 4', '% 7', '// -3')})",
            f"({a} {self.pick('<', '<=', '>', '>=', '==', '!=')} {b})",
            f"({a} {self.pick('and', 'or')} {b})",
            f"({a} if {self.test()} else {b})",
            f"({self.pick('-', '~', '+', 'not ')}{a})",
            f"{self.pick('max', 'min', 'first_positive', 'np.maximum', 'np.add')}({a}, {b})",
            f"{self.pick('abs', 'int', 'bool', 'float', 'clamp', 'math.floor', 'np.int64')}({a})",
            self.pick(f"ordered({a}, {b})[1]", f"(2 ** (i - 3) + {a})", f"(({a} > 1) + ({b} > 2))"),
        )

    def test(self):
        return self.pick("i % 2", "i > 4", "flags[i]", f"{self.leaf()} > {self.leaf()}", "0 < i <= u8[i]")

    def statement(self, depth, in_loop=False):
        name = self.pick(*self.names[:2])
        kind = self.pick(
            "set", "update", "swap", "hash", *("if", "if", "for", "while") * bool(depth), *["leave"] * in_loop
        )
        if kind == "set":
            return [f"{name} = {self.expr(1)}"]
        if kind == "update":
            return [f"{name} {self.pick('+=', '+=', '-=', '*=')} {self.leaf()}"]
        if kind == "hash":
            return [f"{name} = int({name}) % 2**32", f"{name} *= 2654435761", f"{name} &= 0xFFFFFFFF"]
        if kind == "swap":
            return [f"{self.names[0]}, {self.names[1]} = {self.names[1]}, {self.expr(1)}"]
        if kind == "leave":
            return [f"if {self.test()}:", f"    {self.pick('break', 'continue')}"]
        if kind == "if":
            return [f"if {self.test()}:", *self.block(depth, in_loop), "else:", *self.block(depth, in_loop)]
        counter = f"{self.names[0]}_{depth}"
        limits = self.pick("3", "i % 3", "i, 0, -3", "int(i64[i]), int(i64[i]) + 2", "i64[i] + 3, i64[i], -2")
        head = [f"for {counter} in range({limits}):"]
        if kind == "while":
            head = [f"{counter} = 0", f"while {counter} < i % 4:", f"    {counter} += 1"]
        self.names.append(counter)
        body = self.block(depth, True)
        self.names.pop()
        return head + body

    def block(self, depth, in_loop):
        return [f"    {line}" for _ in range(self.pick(1, 2)) for line in self.statement(depth - 1, in_loop)]

    def piece(self, column):
        self.names = []
        if self.rng.random() < 0.5:
            return [f"out[i, {column}] = {self.expr(3)}"]
        lines = [f"a{column} = {self.leaf()}", f"b{column} = {self.pick('0', '0.0', self.leaf())}"]
        self.names = [f"a{column}", f"b{column}"]
        lines += self.statement(2) + self.statement(1)
        return [*lines, f"out[i, {column}] = {self.expr(1)} + {self.pick(*self.names)}"]
