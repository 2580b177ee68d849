"""Random graphs of whole-tensor operations that share operands, each with its value in numpy."""

import numpy as np
from examples import data

import labkit as lk

SMALL = [1, 2, 3, 5, 8, 16, 17, 33, 64, 100, 130]
LARGE = [1, 3, 4, 16, 24, 96, 257, 1000, 1024, 4096, 20000]


def _window(m, x, weights, name):
    side = len(weights)
    if m is np:
        edged = np.pad(x, ((0, 0), (side // 2, side // 2)), "edge")
        return sum(edged[:, n : n + x.shape[1]] * weights[n] for n in range(side))
    r, last = lk.axis("r", side), x.shape[1] - 1

    def element(i, j):
        weight = (r - side // 2).astype("float32") / side
        return lk.sum(x[i, lk.minimum(lk.maximum(j + r - side // 2, 0), last)] * weight, r)

    return lk.compute(name, x.shape, element)


def _softmax(m, x, axis):
    powers = m.exp(x - x.max(axis, keepdims=True))
    return powers / powers.sum(axis, keepdims=True)


def _padded(m, x):
    wide = (np.pad if m is np else lk.ops.pad)(x, ((1, 1), (1, 1)))
    return wide[2:, 1:-1] + wide[:-2, 1:-1] - wide[1:-1, 2:] * wide[1:-1, :-2]


def _operation(rng, axes, name):
    """For a first operand with these named axes: a function, the axes of a second operand, and of the result."""
    (p, q), r, axis = axes, rng.choice("mnk"), rng.randrange(2)
    side = rng.choice([3, 5, 11])
    weights = (np.arange(side, dtype="float32") - side // 2) / side
    return rng.choice(
        [
            (lambda m, x, y: x * y - 0.5, axes, axes),
            (lambda m, x, y: m.where(x > 9e9, x, y + x), axes, axes),
            (lambda m, x, y: x + y.T, q + p, axes),
            (lambda m, x, y: m.tanh(x), axes, axes),
            (lambda m, x, y: x.T, axes, q + p),
            (lambda m, x, y: x[::-1], axes, axes),
            (lambda m, x, y: x @ y, q + r, p + r),
            (lambda m, x, y: x @ y, q + r, p + r),
            (lambda m, x, y: x @ x.T, axes, p + p),
            (lambda m, x, y: x.T @ y, p + r, q + r),
            (lambda m, x, y: abs(x[:, None] - y[None]).sum(2), r + q, p + r),
            (lambda m, x, y: (x[:, :, None] + y[None]).min(1), q + r, p + r),
            (lambda m, x, y: x - y.mean(axis, keepdims=True), axes, axes),
            (lambda m, x, y: x / m.sqrt(x.var(axis, keepdims=True) + 1), axes, axes),
            (lambda m, x, y: x * (x * y).mean(), axes, axes),
            (lambda m, x, y: y + x.max(1)[:, None], p + r, p + r),
            (lambda m, x, y: _softmax(m, x, axis), axes, axes),
            (lambda m, x, y: _window(m, x, weights, name), axes, axes),
            (lambda m, x, y: _padded(m, x), axes, axes),
        ]
    )


def graph(rng, extents=SMALL, dtype="float32"):
    """Gives the outputs, and a function that gives the inputs by name and numpy's results."""
    sizes = {axis: rng.choice(extents) for axis in "mnk"}
    declared = {axis: lk.size(axis) if rng.random() < 0.2 else n for axis, n in sizes.items()}
    nodes, steps = [], []

    def operand(axes):
        known = [n for n, (own, _) in enumerate(nodes) if own == axes]
        if known and rng.random() < 0.8:
            return rng.choice(known)
        nodes.append((axes, lk.tensor(f"x{len(nodes)}", [declared[axis] for axis in axes], dtype)))
        steps.append(None)
        return len(nodes) - 1

    operand("mn")
    for _ in range(rng.randint(1, 6)):
        first = rng.choice([len(nodes) - 1, rng.randrange(len(nodes))])
        function, wanted, axes = _operation(rng, nodes[first][0], f"stage{len(nodes)}")
        second = operand(wanted)
        nodes.append((axes, function(lk, nodes[first][1], nodes[second][1])))
        steps.append((function, first, second))
    made = [n for n, step in enumerate(steps) if step]
    chosen = list({id(nodes[n][1]): n for n in (made[-1], *rng.sample(made, rng.random() < 0.4))}.values())
    outputs = [nodes[n][1] for n in chosen]

    def with_numpy():
        values = []
        for n, ((axes, _), step) in enumerate(zip(nodes, steps, strict=True)):
            shape = [sizes[axis] for axis in axes]
            values.append(
                step[0](np, *(values[k] for k in step[1:])) if step else data(shape, dtype, n).astype(float)
            )
        used = lk.schedule(outputs).plan.buffers
        inputs = {
            x.name: values[n].astype(dtype)
            for n, (_, x) in enumerate(nodes)
            if not steps[n] and x.name in used
        }
        return inputs, [values[n] for n in chosen]

    return outputs, with_numpy
