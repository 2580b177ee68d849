"""Generated bodies give what Python gives."""

import os
import re

import numpy as np
import pytest
from random_bodies import CAPTURES, POINTS, PRELUDE, Writer, arrays, captured_value, define, watched

import labkit as lk

PIECES = 16
SEEDS = range(int(os.environ.get("LABKIT_EXAMPLES", 6)))


def body_of(pieces, scope, change=str):
    define(change("def body(i):\n" + "".join(f"    {line}\n" for piece in pieces for line in piece)), scope)
    return scope["body"]


def unrounded(x):
    """Python's float may be float32 on a device, where rounding could decide a branch or a remainder."""
    if type(x) is float and not (abs(x) < 2**24 and float(np.float32(x)) == x):
        raise ArithmeticError
    return x


def enter(state, scope):
    scope.update(state["arrays"], out=np.zeros((POINTS, PIECES)))
    for change, value in zip(CAPTURES.values(), state["values"], strict=True):
        scope["value"] = value
        exec(change, scope)


def in_python(pieces, state, scope):
    enter(state, scope)
    body = body_of(pieces, scope, watched)
    with np.errstate(over="ignore", divide="raise", invalid="raise"):
        for i in range(POINTS):
            body(i)
    return scope["out"]


def python_accepts(piece, states, scope):
    try:
        return all(np.all(abs(in_python([piece], state, scope)) < 1e30) for state in states)
    except (ArithmeticError, TypeError, ValueError):
        return False


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # ~True
@pytest.mark.parametrize("seed", SEEDS)
def test_a_generated_body_means_what_python_means_or_is_refused_with_its_line(device, seed):
    rng, scope = np.random.default_rng(seed), {"__name__": "generated", "watch": unrounded}
    define(PRELUDE, scope)
    states = [{"arrays": arrays(rng), "values": [captured_value(rng) for _ in CAPTURES]} for _ in range(2)]
    writer, pieces = Writer(rng), []
    while len(pieces) < PIECES:
        piece = writer.piece(len(pieces))
        pieces += [piece] * python_accepts(piece, states, scope)

    kernel, refusals, waiting = None, [], list(states)
    while waiting:
        expected = in_python(pieces, waiting[0], scope)
        enter(waiting[0], scope)
        try:
            if kernel:
                kernel()
            else:
                kernel = lk.parallel_for(POINTS, body_of(pieces, scope), device)
        except lk.LabkitError as error:
            line = re.match(r"(?:body, )?line (\d+)", str(error))
            assert line, error
            owners = [piece for piece in pieces for _ in piece]
            pieces.remove(owners[int(line[1]) - 2])
            kernel = None
            refusals.append(str(error))
            assert len(refusals) <= PIECES // 4, refusals
            continue
        wrong = ~np.isclose(scope["out"], expected, rtol=1e-6, atol=0).all(axis=0)
        reports = [
            "\n".join([*piece, f"{scope['out'][:, n].tolist()} should be\n{expected[:, n].tolist()}"])
            for n in np.flatnonzero(wrong)
            for piece in pieces
            if piece[-1].startswith(f"out[i, {n}]")
        ]
        assert not reports, "\n\n".join(
            [*reports, str(dict(zip(CAPTURES, waiting[0]["values"], strict=True)))]
        )
        waiting.pop(0)
