"""Measures the check itself: changes kernels in small ways, and counts the changes that it catches.

    python tests/mutants.py 50     # that many changes to each kernel, on the default device

Whether a mutant really differs is decided apart from the check: it runs beside the original on inputs that
are made here, and the two results are compared here.
"""

import json
import linecache
import multiprocessing
import random
import re
import sys
from collections import Counter
from concurrent.futures import ProcessPoolExecutor, as_completed
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import numpy as np

import labkit as lk
from labkit.problems.base import CheckOptions
from labkit.runtime.cases import Case
from labkit.runtime.measurement import Measurement
from labkit.runtime.worker import Worker

NOTEBOOKS = Path(__file__).parents[1] / "notebooks"
TIMEOUT = 5

# The kernels


def operators():
    ops, t = lk.ops, lk.tensor
    nhwc, nchw, table = t("x", (2, 12, 18, 8)), t("x", (2, 5, 19, 23)), t("x", (67, 130))
    margins = ((1, 1), (2, 4))
    at, values = t("at", 7001, "int32"), t("values", 7001)
    made = {
        "argmax": [ops.argmax(table, 1)],
        "argmin": [ops.argmin(table, 0)],
        "attention": [ops.attention(t("q", (2, 45, 20)), t("k", (2, 70, 20)), t("v", (2, 70, 12)), True)],
        "bincount": [ops.bincount(at, 37)],
        "cumsum": [ops.cumsum(table, 0), ops.cumsum(t("x", 300_001, "int32"))],
        "layer_norm": [ops.layer_norm(table, t("gain", 130), t("bias", 130))],
        "max_pool": [ops.max_pool(nchw, 3, 2)],
        "scan": [ops.scan(lk.maximum, table, init=-float("inf"))],
        **{
            f"scatter_{op}": [getattr(ops, f"scatter_{op}")(t("x", 901), at, values)]
            for op in ("add", "max", "min")
        },
        "batch_to_space": [ops.batch_to_space(t("x", (8, 7, 9, 6), "int16"), 2, margins)],
        "blur": [ops.blur(table, 2)],
        "col2im": [ops.col2im(t("x", (2, 63, 10)), (7, 9))],
        "conv2d": [ops.conv2d(nchw, t("w", (7, 5, 3, 3)), stride=(2, 1), pad=1)],
        "depth_to_space": [ops.depth_to_space(nhwc, 2)],
        "einsum": [ops.einsum("ik,jk->ij", table, table)],
        "fill": [ops.fill((33, 35), 2.5)],
        "flatten": [ops.flatten(nchw)],
        "gather": [ops.gather(table, t("rows", 45, "int32"))],
        "im2col": [ops.im2col(nchw, 3, pad=1)],
        "matmul": [
            ops.matmul(t("x", (67, 130), kind), t("w", (130, 75), kind)) for kind in ("f4", "f2", "i4")
        ],
        "max": [ops.max(table, 1), ops.max(t("x", 70001, "int32"))],
        "min": [ops.min(table, 0), ops.min(t("x", 70001))],
        "pad": [ops.pad(table, ((2, 3), (4, 1)), mode, value=7) for mode in ("constant", "reflect")],
        "permute": [ops.permute(t("x", (67, 130), "uint8"), (1, 0)), ops.permute(nchw, (0, 2, 3, 1))],
        "softmax": [ops.softmax(table)],
        "space_to_batch": [ops.space_to_batch(nhwc, 2, margins)],
        "space_to_depth": [ops.space_to_depth(nhwc, 2)],
        "strided_slice": [ops.strided_slice(table, [60, 3], [2, 125], [-2, 3])],
        "sum": [ops.sum(table, 1), ops.sum(t("x", 70001))],
        "tile": [ops.tile(t("x", (9, 13)), (3, 5))],
    }
    assert sorted(made) == ops.__all__
    return [(f"ops.{name} {n}", x, None) for name, each in made.items() for n, x in enumerate(each)]


def lessons():
    """What the notebooks open in a panel or compare, but for the kernel that races on purpose.

    They are told of no GPU, so that they choose their smaller sizes.
    """
    found = []
    for path in sorted(NOTEBOOKS.glob("*.ipynb")):

        def lab(x, inputs=None, view=None, path=path, **_):
            if view != "sanitize" and not any(x is earlier for _, earlier, _ in found if callable(x)):
                found.append((f"{path.stem} {len(found)}", x, inputs))

        stand_in = {
            "devices": list,
            "lab": lab,
            "compare": lambda kernels, inputs=None: [lab(x, inputs) for x in kernels.values()],
        }
        names = {"__name__": "lesson", "print": repr, "lk": SimpleNamespace(**vars(lk) | stand_in)}
        for number, cell in enumerate(json.loads(path.read_text())["cells"]):
            code = "".join(cell["source"]).replace("import labkit as lk", "")
            if cell["cell_type"] != "code" or re.search(r"exercise|panel\.|plt\.|study", code):
                continue
            if code.startswith("%%opencl"):
                lab(lk.opencl(code.partition("\n")[2], **names["setup"]))
                continue
            name = f"<{path.stem} cell {number}>"  # a function object's source is looked up by this name
            linecache.cache[name] = (len(code), None, code.splitlines(keepends=True), name)
            exec(compile(code, name, "exec", dont_inherit=True), names)
    return found


# The changes

CHANGES = {
    "operator": {
        r"(?<= )\+(?= )": ["-", "*"],
        r"(?<= )-(?= )": ["+"],
        r"(?<= )\*(?= )": ["+", "/"],
        r"(?<= )/(?= )": ["*", "%"],
        r"(?<= )%(?= )": ["/"],
        r"(?<= )\+=(?= )": ["-=", "="],
        r"(?<= )[&^](?= )": ["|"],
        r"&&": ["||"],
        r"\|\|": ["&&"],
        r"(?<= )==(?= )": ["!="],
        r"(?<= )!=(?= )": ["=="],
        r"\b(f?)max\(": [r"\1min("],
        r"\b(f?)min\(": [r"\1max("],
        r"\bexp\(": ["exp2("],
    },
    "constant": {
        r"(?<![\w.%])\d+(?![\w.])": [r"(\g<0> + 1)", r"(\g<0> - 1)"],
        r"(?<![\w.])\d+\.\d*(e[-+]?\d+)?f?": [r"(\g<0> + 1)", r"(\g<0> * 1.01f)"],
        r"\b(INFINITY|INT_MIN|INT_MAX)\b": ["0", "1000"],
    },
    "bound": {
        r"(?<= )<(?= )": ["<=", "+ 1 <"],
        r"(?<= )<=(?= )": ["<"],
        r"(?<= )>(?= )": [">=", "<"],
        r"(?<= )>=(?= )": [">"],
    },
    "index": {r"\[([^\[\]]*[A-Za-z][^\[\]]*)\]": [r"[(\1) + 1]", r"[(\1) - 1]", r"[(\1) ^ 1]", "[0]"]},
    "dropped statement": {r"^\s*(?!const |return|for |if |__local |\w+ \w+[ ;\[])[\w(*].*;$": [";"]},
}


def mutants_of(source):
    """By kind of change: every source that differs in one place, each with its changed line."""
    lines, found = source.split("\n"), {kind: [] for kind in CHANGES}
    for number, line in enumerate(lines):
        code = line.partition("//")[0].rstrip()
        if not code.startswith("    ") or "__global" in code.partition("=")[0].partition("(")[0]:
            continue
        for kind, rules in CHANGES.items():
            for pattern, replacements in rules.items():
                for match in re.finditer(pattern, code):
                    for new in replacements:
                        changed = code[: match.start()] + match.expand(new) + code[match.end() :]
                        text = "\n".join([*lines[:number], changed, *lines[number + 1 :]])
                        found[kind].append((text, f"{code.strip()}  ->  {changed.strip()}"))
    return found


def sample_of(source, count, rng):
    """Takes from each kind in turn, so that the many constants do not crowd the rest out."""
    kinds = [
        [(kind, *each) for each in rng.sample(all, len(all))] for kind, all in mutants_of(source).items()
    ]
    rng.shuffle(kinds)
    return [kind[turn] for turn in range(count) for kind in kinds if turn < len(kind)][:count]


# Whether a mutant really differs

DRAWS = [
    lambda rng, n: rng.standard_normal(n),
    lambda rng, n: rng.integers(-3, 4, n),
    lambda rng, n: rng.exponential(20, n) + 1,
    lambda rng, n: -rng.exponential(20, n) - 1,
    lambda rng, n: np.linspace(-50, 90, n) * rng.uniform(0.999, 1, n),
    lambda rng, n: np.linspace(90, -50, n) * rng.uniform(0.999, 1, n),
    lambda rng, n: rng.standard_cauchy(n).clip(-200, 200) * (rng.random(n) < 0.02),
    lambda rng, n: rng.uniform(2000, 3000, n),
    lambda rng, n: rng.uniform(-3000, -2000, n),
    lambda rng, n: rng.standard_normal(n) * 1e-3,
    lambda rng, n: np.append(rng.standard_normal(n - 1), 50),
    lambda rng, n: np.append(rng.standard_normal(n - 1), -50),
    # The last lane of any block of a power of two
    lambda rng, n: np.insert(rng.standard_normal(n - 1), 2 ** (n.bit_length() - 1) - 1, 50),
    lambda rng, n: np.insert(rng.standard_normal(n - 1), 2 ** (n.bit_length() - 1) - 1, -50),
]


def redrawn(values, number):
    """Every array is drawn again, and the scalars stay. The rows to gather are those of a table of 67."""
    rng, drawn = np.random.default_rng(1000 + number), dict(values)
    for name, value in values.items():
        if isinstance(value, np.ndarray) and value.ndim:
            if name == "rows":
                drawn[name] = rng.integers(-67, 67, value.shape, value.dtype)
                drawn[name][:2] = -67, 66
            else:
                numbers = DRAWS[number](rng, value.size).reshape(value.shape)
                exact = value.dtype.kind in "iu"
                drawn[name] = ((numbers * 1000).astype("i8") if exact else numbers).astype(value.dtype)
    return drawn


def differ(original, mutant):
    """By more than rounding: 2⁻¹⁴ (2⁻⁷ in float16) of the element plus the array's median magnitude."""
    if original.tobytes() == mutant.tobytes():
        return False
    if original.dtype.kind != "f":
        return True
    known = np.isfinite(original)
    a, b = original[known].astype("f8"), mutant[known].astype("f8")
    allowed = 2.0 ** (-7 if original.itemsize == 2 else -14) * (np.abs(a) + np.median(np.abs(a)))
    return not (np.abs(a - b) <= allowed).all()


@dataclass(frozen=True)
class Outcome:
    subject: str
    kind: str  # of the change; "none" for the original
    change: str
    status: str
    error: str | None
    differs: bool | None  # None if it did not build, or did not run cleanly


def outcomes_of(subject, x, inputs, count):
    try:
        kernel = lk.build(x, knobs={})
    except lk.ScheduleError:  # tensor cores, on another device
        return []
    device, worker, options = kernel.device, Worker(), CheckOptions.of(inputs, None, None)
    case = kernel._problem.case(kernel.knobs, device._target, options)
    source = getattr(kernel._problem, "text", kernel.source)

    def program(text):
        return kernel.edit(text)._program

    def results(text, number):
        return worker.build(device, drawn(number), program(text)) or worker.ask("results", (), 120, TIMEOUT)

    drawn = cache(lambda number: Case(redrawn(case.values, number)))
    originals = cache(lambda number: results(source, number))

    def differs(text):
        for number in range(len(DRAWS)):
            right, made = originals(number), results(text, number)
            if isinstance(made, Measurement):  # such as an index that is reported to be out of range
                return True
            with np.errstate(all="ignore"):
                if any(differ(right[name], made[name]) for name in right):
                    return True
        return False

    found = []
    for kind, text, change in [("none", source, ""), *sample_of(source, count, random.Random(subject))]:
        try:
            verdict = worker.build(device, case, program(text)) or worker.check(TIMEOUT)
        except lk.LabkitError as error:
            verdict = Measurement("refused", error=str(error))
        ran = verdict.ok or verdict.status == "wrong"
        really = kind != "none" and differs(text) if ran else None
        found.append(Outcome(subject, kind, change, verdict.status, verdict.error, really))
    worker.close()
    return found


@cache
def subjects():
    return [*lessons(), *operators()]


def _outcomes_at(number, count):
    return outcomes_of(*subjects()[number], count)


def surprises(found):
    """A mutant that differs and passes; one that does not differ and fails; an original that is not ok."""
    return [
        o
        for o in found
        if (o.status != "ok" if o.kind == "none" else o.differs not in (None, o.status == "wrong"))
    ]


def main(each):
    print(lk.build(lk.ops.fill(1, 0)).device, flush=True)
    found = []
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
        for done in as_completed(pool.submit(_outcomes_at, n, each) for n in range(len(subjects()))):
            found += done.result()
            for o in surprises(done.result()):
                print(o, flush=True)
            print(f"{len(found):,} tried; {sum(o.differs is True for o in found):,} differ", flush=True)
    print("\n| Change | Differ | Caught | Do not differ | Of those, called wrong |\n|---|---|---|---|---|")
    for kind in ("none", *CHANGES, "all"):
        chosen = [o for o in found if kind == o.kind or (kind == "all" and o.kind != "none")]
        counts = Counter((o.differs, o.status == "wrong") for o in chosen)
        cells = [n for d in (True, False) for n in (counts[d, True] + counts[d, False], counts[d, True])]
        print(f"| {kind} | {' | '.join(f'{n:,}' for n in cells)} |")
    print("\nNot counted:", dict(Counter(o.status for o in found if o.differs is None)))


if __name__ == "__main__":
    main(int(sys.argv[1]))
