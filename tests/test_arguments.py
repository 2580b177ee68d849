"""Every public callable, with every parameter given values that it was not made for."""

import contextlib
import functools
import inspect
import itertools
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pyopencl as cl
import pyopencl.array as cla
import pytest

import labkit as lk
from labkit import ops
from labkit.api import problem_of, setting_of
from labkit.arguments import shown
from labkit.backends.opencl.target import opencl_devices
from labkit.frontend.expressions.tensors import Tensor
from labkit.frontend.values import Value
from labkit.ir.expr import Var, walk
from labkit.kernel import Kernel
from labkit.problems.base import Problem
from labkit.runtime.devices import target_of
from labkit.schedules import Schedule
from labkit.study import Study
from labkit.ui.panel import Panel

X, IMAGES, K = lk.tensor("x", (4, 8)), lk.tensor("images", (4, 4, 4, 4)), lk.axis("k", 8)
HALVES = lk.tensor("a", (16, 16), "float16"), lk.tensor("b", (16, 16), "float16")
DOUBLE = lk.compute("y", (4, 8), lambda i, j: X[i, j] * 2)
TOTAL = lk.compute("y", 4, lambda i: lk.sum(X[i, K], K))
PLAIN, ROWS, BLUR = lk.schedule(DOUBLE), lk.schedule(TOTAL), lk.schedule(ops.blur(X, name="y"))
CACHED = PLAIN.bind(j="local.x").cache_read("x", "local", at="i")
DATA, ELEMENT = np.ones((4, 8), "float32"), X[0, 0]
TEXT = "__kernel void scale(float by, __global float *y) { y[get_global_id(0)] *= by * EACH; }"

BAD = [
    *(None, True, 0, -1, 2.5, float("nan"), float("inf"), 1j, 10**12, 2**63 - 1, 10**400, np.float32(3)),
    *("", "64", "a\0b", "x" * 5000, b"i", Path("missing"), object(), ..., slice(2), int, print, lambda: None),
    *([], [1], ["f", "g"], [None, None], [[1, 2], [3]], {1, 2}, range(10**12), {"a": 1}, {1: 2}),
    *(np.array(2), np.ones(3), np.ones((2, 2), int), np.array([None]), X, K, lk.size("n"), PLAIN),
]
# Each call of these that is accepted starts a process, so they get few values that may be right.
SLOW = ("tune", "sanitize")
FEW = [-1, float("nan"), float("inf"), 10**400, "64", object(), [1], {"a": 1}, np.ones(3), X]
COUNTS = lk.tensor("counts", 4, "int32")
RAGGED = lk.schedule(lk.compute("y", 4, lambda i: lk.sum(X[i, r := lk.axis("r", COUNTS[i])], r)))


def recipe(tile=lk.knob(2, 4)):
    return PLAIN.split("j", tile)


def fill_with_ones():
    y = np.zeros(4, "float32")

    def body(i):
        y[i] = 1

    return body


def own(**changes):
    valid = dict(
        source=TEXT,
        args={"by": 2, "y": np.ones(8, "float32")},
        global_size=[8],
        local_size=[4],
        knobs={"EACH": [1, 2]},
        expect={"y": np.full(8, 2, "float32")},
        options=["-w"],
        constraints=[lambda: True],
        outputs=[],
    )
    return valid | changes


# The object that each class's methods are called on.
OWNERS = {
    Tensor: lambda: X,
    Value: lambda: ELEMENT,
    Schedule: lambda: PLAIN,
    Kernel: lambda: lk.build(recipe),
    Study: lambda: lk.tune(recipe, repeats=1),
    Panel: lambda: lk.lab(recipe, "nvidia"),
    lk.Exercise: lambda: lk.exercise("vectorize"),
}
SHOWN = dict(x=recipe, device="nvidia", knobs={"tile": 2}, inputs={"x": DATA})
# A valid call of each, by parameter. A list stands for *args, and a dict for **kwargs.
VALID = {
    **dict.fromkeys(["abs", "cos", "exp", "log", "sin", "sqrt", "tanh"], dict(x=ELEMENT)),
    **dict.fromkeys("ceil erf exp2 expm1 floor log1p log2 rint rsqrt".split(), dict(x=ELEMENT)),
    "arctan2": dict(y=ELEMENT, x=1),
    **dict.fromkeys(["maximum", "minimum"], dict(a=ELEMENT, b=1)),
    **dict.fromkeys(["sum", "max", "min", "argmax", "argmin"], dict(value=X[0, K], axes=[K])),
    "reduce": dict(combine=lk.maximum, values=X[0, K], axes=[K], init=0),
    "where": dict(condition=ELEMENT > 0, a=ELEMENT, b=1),
    "tensor": dict(name="t", shape=[2, 3]),
    **dict.fromkeys(["scalar", "size"], dict(name="s")),
    "axis": dict(name="k", extent=3),
    "constant": dict(name="w", array=[1, 2]),
    "compute": dict(name="y", shape=[4], function=lambda i: 1.0),
    "schedule": dict(outputs=[DOUBLE]),
    "knob": dict(values=[2]),
    "devices": {},
    "exercise": dict(name="fuse"),
    "Exercise": dict(
        statement="Scale y.",
        start=lambda n: lk.opencl(**own()),
        conditions={"reads": 1},
        hints=["Multiply."],
        cases=[{"n": 8}],
        solution=TEXT,
    ),
    **dict.fromkeys(["build", "source", "explain"], dict(x=recipe, knobs={"tile": 2})),
    "sanitize": dict(x=recipe, knobs={"tile": 2}, inputs={"x": DATA}),
    "parallel_for": dict(shape=[4], body=fill_with_ones(), knobs={"per_item": 1}),
    "opencl": own(),
    "tune": dict(x=recipe, trials=1, repeats=1, inputs={"x": DATA}),
    "lab": SHOWN,
    "view": dict(name="steps", **SHOWN),
    "compare": dict(named={"plain": PLAIN}, inputs={"x": DATA}),
    **dict.fromkeys(["ops.sum", "ops.max", "ops.min"], dict(x=X, axis=[1])),
    **dict.fromkeys(["ops.softmax", "ops.flatten", "ops.blur"], dict(x=X)),
    **dict.fromkeys(["ops.space_to_depth", "ops.depth_to_space"], dict(x=IMAGES, block=[2, 2])),
    "ops.space_to_batch": dict(x=IMAGES, block=[2, 2], pads=[0, 2]),
    "ops.batch_to_space": dict(x=IMAGES, block=[2, 2], crops=[0, 1]),
    "ops.im2col": dict(x=IMAGES, kernel=[2, 2]),
    "ops.col2im": dict(x=lk.tensor("p", (1, 4, 2)), size=[2, 2]),
    "ops.conv2d": dict(x=IMAGES, w=lk.tensor("w", (1, 4, 1, 1))),
    "ops.max_pool": dict(x=IMAGES, kernel=[2, 2], stride=[1, 1]),
    "ops.layer_norm": dict(x=X, gain=lk.tensor("gain", 8), bias=lk.tensor("bias", 8)),
    "ops.matmul": dict(a=X, b=lk.tensor("v", 8)),
    "ops.fill": dict(shape=[4], value=1),
    "ops.gather": dict(x=X, indices=lk.tensor("at", 2, "int32")),
    **dict.fromkeys(["ops.argmax", "ops.argmin", "ops.cumsum"], dict(x=X, axis=1)),
    "ops.attention": dict(q=X, k=X, v=X),
    "ops.scan": dict(combine=lk.maximum, x=X, init=0),
    "ops.bincount": dict(x=lk.tensor("at", 2, "int32"), length=3),
    **{
        f"ops.scatter_{op}": dict(base=X, indices=lk.tensor("at", 2, "int32"), values=1)
        for op in ("add", "max", "min")
    },
    "ops.pad": dict(x=X, widths=[1, 2]),
    "ops.permute": dict(x=X, axes=[1, 0]),
    "ops.tile": dict(x=X, reps=[2]),
    "ops.strided_slice": dict(x=X, begin=[0], end=[4], strides=[1]),
    "ops.einsum": dict(subscripts="ik,jk->ij", operands=[X, X]),
    **dict.fromkeys([f"Tensor.{op}" for op in ("sum", "max", "min", "mean", "var", "std")], dict(axis=[1])),
    **dict.fromkeys(["Tensor.argmax", "Tensor.argmin", "Tensor.cumsum"], dict(axis=1)),
    **dict.fromkeys(["Tensor.astype", "Tensor.view", "Value.astype", "Value.view"], dict(dtype="int32")),
    "Tensor.clip": dict(min=0, max=1),
    "Tensor.ravel": {},
    "Tensor.reshape": dict(shape=[2, -1]),
    "Tensor.transpose": dict(axes=[1, 0]),
    "Tensor.__getitem__": dict(key=(0, 0)),
    **dict.fromkeys(["Schedule.loops", "Schedule.nest"], {}),
    "Schedule.split": dict(loop="i", factor=2, into=["p", "q"]),
    **dict.fromkeys(["Schedule.fuse", "Schedule.reorder", "Schedule.unroll"], dict(loops=["i", "j"])),
    "Schedule.bind": dict(loops={"i": "group.x"}, axes={"j": "local.x"}),
    "Schedule.vectorize": dict(loop="j"),
    **dict.fromkeys(["Schedule.reduce_across", "Schedule.partial"], dict(self=ROWS, loop="k")),
    "Schedule.scan_across": dict(self=lk.schedule(X.cumsum(1)), loop="j"),
    "Schedule.share_long": dict(self=RAGGED.bind(i="local.x"), loop="r", over=2),
    "Schedule.tensor_core": dict(self=lk.schedule(ops.matmul(*HALVES)).split("i", 16), i="ii", j="j", k="k"),
    "Schedule.cache_read": dict(tensor="x", at="i"),
    "Schedule.cache_write": dict(tensor="y", at="i"),
    "Schedule.pad_cache": dict(self=CACHED, cache="x"),
    "Schedule.swizzle_cache": dict(
        self=PLAIN.split("i", 4).bind(j="local.x").cache_read("x", at="io"), cache="x"
    ),
    "Schedule.transpose_cache": dict(self=CACHED, cache="x", order=[0]),
    "Schedule.texture": dict(tensor="x"),
    "Schedule.inline": dict(self=BLUR, stage="y_x"),
    "Schedule.online_softmax": dict(self=lk.schedule(ops.attention(X, X, X, name="y")), stage="y"),
    "Schedule.hoist": dict(stage="y"),
    "Schedule.repack": dict(tensor="x", order=[1, 0]),
    "Schedule.compute_at": dict(self=BLUR, stage="y_x", at="i"),
    "Schedule.pipeline": dict(self=CACHED, loop="i"),
    "Schedule.limit_registers": dict(count=64),
    "Schedule.pass_scalars": dict(route="buffer"),
    "Kernel.__call__": dict(args=[DATA], named={"y": DATA.copy()}),
    "Kernel.measure": dict(inputs={"x": DATA}, repeats=1),
    "Kernel.edit": dict(source=TEXT),
    "Kernel.export": dict(folder="exported", inputs={"x": DATA}),
    "Study.export": dict(path="trials.csv"),
    "Study.plot": {},
    "Panel.edit": dict(source="__kernel void k() {}"),
    "Panel.set": dict(knobs={"tile": 4}),
    **dict.fromkeys(["Panel.wait", "Panel.close", "Exercise.hint", "Exercise.solution"], {}),
    "Exercise.check": dict(answer=PLAIN),
}


# These are never called but by a function object, whose tests give them bad arguments.
IN_A_BODY = "local private local_id group_id barrier arrive wait atomic_add atomic_min atomic_max".split()


def public_callables():
    """Each by its name, with the class that it is a method of."""
    found = {name: (getattr(lk, name), None) for name in lk.__all__}
    found |= {f"ops.{name}": (getattr(ops, name), None) for name in ops.__all__}
    for owner in OWNERS:
        for name, member in vars(owner).items():
            if not name.startswith("_") or name in ("__call__", "__getitem__"):
                found[f"{owner.__name__}.{name}"] = member, owner
    return {
        name: entry
        for name, entry in found.items()
        if (inspect.isfunction(entry[0]) or entry[0] is lk.Exercise) and name not in IN_A_BODY
    }


PUBLIC = public_callables()


def use(result):
    """Takes a lazy result as far as source, where a bad argument would surface late."""
    if isinstance(result, Value):
        axes = [
            Value(node)
            for node in walk(result._node)
            if isinstance(node, Var) and node.name in result._node.vars
        ]
        result = lk.compute("used", (), lambda value=result: lk.sum(value, axes) if axes else value)
    if isinstance(result, Tensor) and result._body is None:
        result = ops.permute(result)
    if isinstance(result, Tensor | Schedule | Problem):
        lk.source(result, "nvidia")
    elif isinstance(result, Panel):
        result.close()
    elif isinstance(result, plt.Figure):
        plt.close(result)


def call(function, arguments):
    bound = inspect.signature(function).bind_partial()
    bound.arguments.update(arguments)
    result = function(*bound.args, **bound.kwargs)
    use(result)


def spoiled(parameter, valid, pool):
    """Each bad value in the place of the argument, and in the place of its first item."""
    for bad in pool:
        if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            yield bad
        if isinstance(valid, list | tuple):
            yield type(valid)([bad, *valid[1:]])
        elif isinstance(valid, dict):
            yield valid | {next(iter(valid)): bad}


def raw_errors(attempts):
    """What is raised, other than refusals. `attempts` gives a label and a function for each."""
    found = []
    for label, attempt in attempts:
        try:
            with contextlib.suppress(lk.LabkitError):
                attempt()
        except Exception as error:
            found.append(f"{label}: {error!r:.200}")
    return found


@pytest.fixture
def scratch(tmp_path, monkeypatch):
    """Strings that happen to be paths land here."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    return tmp_path


def test_every_public_callable_is_swept():
    assert sorted(PUBLIC) == sorted(VALID)
    names = [*lk.__all__, *(f"ops.{name}" for name in ops.__all__)]
    assert {name for name in names if name not in (*PUBLIC, *IN_A_BODY)} == {
        "LabkitError",
        "ScheduleError",
        "ops",
    }


@pytest.mark.filterwarnings("ignore::numpy.exceptions.ComplexWarning")  # as np.full gives
@pytest.mark.parametrize("name", PUBLIC)
def test_a_bad_argument_is_refused_or_harmless(name, scratch, request):
    if name == "sanitize":
        request.getfixturevalue("oclgrind")
    (function, owner), valid = PUBLIC[name], dict(VALID[name])
    if owner and "self" not in valid:
        valid["self"] = OWNERS[owner]()
    call(function, valid)
    attempts = (
        (f"{key}={shown(bad)}", lambda key=key, bad=bad: call(function, valid | {key: bad}))
        for key, parameter in inspect.signature(function).parameters.items()
        if key != "self"
        for bad in spoiled(parameter, valid.get(key), FEW if name in SLOW else BAD)
    )
    errors = raw_errors(attempts)
    if owner is Panel:
        valid["self"].close()
    assert not errors, "\n".join(errors)


def scaled():
    n, gain = lk.size("n"), lk.scalar("gain")
    return lk.build(lk.compute("y", n, lambda i: gain * i.astype("float32")))


ELSEWHERE = {
    "an element": lambda bad: lk.compute("y", 4, lambda i: bad),
    "a recipe's result": lambda bad: lk.source(lambda: bad, "nvidia"),
    "a work size from a function": lambda bad: lk.opencl(**own(global_size=lambda: bad)),
    "an argument from a function": lambda bad: lk.opencl(**own(args={"by": lambda: bad, "y": DATA})),
    "an operand": lambda bad: (ELEMENT + bad) ** bad < bad,
    "a tensor's operand": lambda bad: (X + bad) ** bad < bad,
    "a tensor's comparison": lambda bad: X == bad,
    "a matrix": lambda bad: X @ bad,
    "a slice's bound": lambda bad: X[bad:, :bad],
    "a slice's step": lambda bad: lk.tensor("x", lk.size("n"))[::bad],
    "an index's operand": lambda bad: lk.compute("y", 4, lambda i: i * bad // bad << bad),
    "a scalar": lambda bad, kernel=functools.cache(scaled): kernel()(bad, n=4),
    "a size": lambda bad, kernel=functools.cache(scaled): kernel()(2, n=bad),
    "a measured scalar": lambda bad: scaled().measure({"gain": bad, "n": 4}, repeats=1),
    "a measured size": lambda bad: scaled().measure({"n": bad}, repeats=1),
}


@pytest.mark.parametrize("place", ELSEWHERE)
def test_a_bad_value_that_is_returned_or_passed_on_is_refused_or_harmless(place):
    errors = raw_errors((shown(bad), lambda bad=bad: use(ELSEWHERE[place](bad))) for bad in BAD)
    assert not errors, "\n".join(errors)


LIBRARY = {
    "elementwise": DOUBLE,
    "transpose": ops.permute(lk.tensor("x", (64, 64))),
    "rows": ops.sum(lk.tensor("x", (4, 512)), 1),
    "softmax": ops.softmax(lk.tensor("x", (4, 64))),
    "matmul": ops.matmul(lk.tensor("a", (16, 16)), lk.tensor("b", (16, 16))),
    "tensor cores": ops.matmul(*HALVES),
}


@pytest.mark.parametrize("target", ["nvidia", None])
@pytest.mark.parametrize("name", LIBRARY)
def test_a_bad_value_of_a_library_knob_is_refused_or_harmless(name, target):
    problem, device = problem_of(LIBRARY[name]), target_of(target)
    attempts = (
        (
            f"{knob}={shown(bad)}",
            lambda knob=knob, bad=bad: problem.program(
                setting_of(None, problem, device, {knob: bad}), device
            ),
        )
        for knob in problem.knobs(device)
        for bad in (*BAD, 2**31 - 1)
    )
    errors = raw_errors(attempts)
    assert not errors, "\n".join(errors)


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: lk.build(DOUBLE, knobs=[1]), r"build: knobs must be a dict .*, not \[1\]"),
        (
            lambda: lk.source(DOUBLE, "nvidia", knobs={"items": "64"}),
            "items must be a whole number.*not '64'",
        ),
        (lambda: lk.source(recipe, knobs={"tile": "4"}), "tile must be a number"),
        (
            lambda: lk.source(lk.opencl(**own(global_size=lambda EACH: 8 // EACH)), knobs={"EACH": "2"}),
            "EACH",
        ),
        (lambda: lk.build(DOUBLE)(X), "argument 1 must be an array or a number, not .*Tensor"),
        (lambda: PLAIN.split("i", 2, into=2), "split: into must be two names"),
        (lambda: CACHED.pipeline("i", stages=10**9), "stages must be .* at most 1,024"),
        (lambda: CACHED.pipeline("i", barrier="spilt"), "Did you mean 'split'"),
        (lambda: ops.permute(X, 1), "permute: axes must be a list"),
        (lambda: ops.strided_slice(X, 0, 4, 1), "begin must be a list"),
        (lambda: ops.blur(X, 10**9), "radius must be"),
        (lambda: ops.fill(4, None), "value must be a number"),
        (lambda: ops.sum(X, 1, "no"), "keepdims must be True or False"),
        (lambda: lk.tensor("t", {2, 3}), "shape must be"),
        (lambda: lk.max(ELEMENT, 0), "^max: .*lk.maximum"),
        (lambda: lk.knob(itertools.count()), "over 100,000 items"),
        (lambda: lk.tune(DOUBLE, client="host"), "client must be a distributed.Client"),
        (lambda: lk.tune(DOUBLE, timeout=float("nan")), "timeout must be a positive number"),
        (lambda: lk.build(DOUBLE).export(None), "folder must be a path"),
        (lambda: lk.lab(recipe, "nvidia").wait("1"), "timeout must be a number of seconds"),
        (lambda: lk.opencl(**own(name=["f", "g"])), "name must be a string"),
        (lambda: lk.build(DOUBLE, knob={}), "unexpected keyword argument 'knob'. It takes x, device, knobs="),
        (lambda: lk.build(DOUBLE, None, {}), "too many positional arguments. It takes x, device, knobs="),
        (lambda: lk.build(X[0, 0] * 2), r"not one element. .* x\[0, 0, ...\]"),
        (lambda: X.sum(1, True), "It takes axis, keepdims="),
    ],
)
def test_a_refusal_names_the_argument_and_what_it_takes(attempt, message):
    with pytest.raises(lk.LabkitError, match=message):
        attempt()


def test_an_error_in_the_users_own_function_is_not_disguised():
    with pytest.raises(ZeroDivisionError):
        lk.compute("y", 4, lambda i: 1 // 0)
    with pytest.raises(TypeError, match="has no len") as caught:
        lk.source(lambda tile=lk.knob(2): len(tile))
    assert not isinstance(caught.value, lk.LabkitError)


def test_numpy_values_and_other_spellings_mean_the_same():
    two = np.int64(2)
    pairs = [
        (ops.pad(X, np.array([[1, 2], [0, 3]])), ops.pad(X, ((1, 2), (0, 3)))),
        (ops.permute(X, reversed(range(2))), ops.permute(X, (1, 0))),
        (ops.fill(np.array([2, 3]), np.float32(1), np.float32), ops.fill((2, 3), 1)),
        (ops.sum(X, np.array(1), np.True_), ops.sum(X, 1, True)),
        (ops.conv2d(IMAGES, IMAGES, pad=[1, 0, 1, 0]), ops.conv2d(IMAGES, IMAGES, pad=(1, 0))),
        (
            ROWS.split(K, two, into=["p", "q"]).cache_read(X, at="i"),
            ROWS.split("k", 2, ("p", "q")).cache_read("x", at="i"),
        ),
        (recipe(), recipe(2)),
    ]
    for given, plain in pairs:
        assert (repr(given), lk.source(given, "nvidia")) == (repr(plain), lk.source(plain, "nvidia"))
    assert lk.build(recipe, knobs={"tile": np.int8(3)}).knobs == {"tile": 3}
    assert "0.5f" in lk.source(lk.opencl(**own()), knobs={"EACH": "0.5f"})


def test_pyopencl_devices_and_arrays_are_taken():
    device, handle = next(iter(opencl_devices().items()))
    kernel, queue = lk.build(DOUBLE, handle), cl.CommandQueue(cl.Context([handle]))
    assert kernel.device == device
    np.testing.assert_array_equal(kernel(cla.to_device(queue, DATA)).get(), DATA * 2)
    assert kernel.measure({X: DATA}, timeout=float("inf"), repeats=np.int32(1)).ok


def test_a_tilde_in_a_path_is_the_home_folder(scratch):
    (scratch / "k.cl").write_text(TEXT)
    for path in ("~/k.cl", Path("~/k.cl")):
        assert TEXT in lk.source(lk.opencl(**own(source=path)))
    assert lk.build(DOUBLE).export("~/out") == scratch / "out"
    assert lk.tune(recipe, trials=1, repeats=1).export(Path("~/t.csv")) == scratch / "t.csv"
    assert (scratch / "out" / "run.py").exists() and not (scratch / "~").exists()
