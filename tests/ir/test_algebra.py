import operator

from hypothesis import given, settings
from hypothesis import strategies as st

from labkit.ir import algebra as alg
from labkit.ir.expr import Var, const
from labkit.ir.printer import show

EXTENTS = {"a": 3, "b": 4, "c": 12}
OURS = {
    operator.add: alg.add,
    operator.sub: alg.sub,
    operator.mul: alg.mul,
    min: alg.minimum,
    max: alg.maximum,
}
OURS |= {operator.floordiv: alg.floordiv, operator.mod: alg.mod}
trees = st.recursive(
    st.sampled_from(list(EXTENTS)) | st.integers(-9, 17),
    lambda inner: (
        st.tuples(st.sampled_from([operator.add, operator.add, operator.sub, min, max]), inner, inner)
        | st.tuples(
            st.sampled_from([operator.mul, operator.floordiv, operator.mod]),
            inner,
            st.sampled_from([2, 3, 4, 6, 12, -4]),
        )
    ),
    max_leaves=10,
)


def fold(tree, leaf, operations):
    return (
        operations.get(tree[0], tree[0])(*(fold(t, leaf, operations) for t in tree[1:]))
        if isinstance(tree, tuple)
        else leaf(tree)
    )


@settings(max_examples=400)
@given(trees, st.integers(1, 12), st.integers(1, 6))
def test_simplified_indices_keep_their_values_and_their_bounds(tree, c, b):
    tree = (
        (
            operator.add,
            (operator.mul, (operator.mod, (operator.floordiv, tree, c), b), c),
            (operator.mod, tree, c),
        )
        if b > 3
        else tree
    )
    e = fold(tree, lambda leaf: Var(leaf, const(EXTENTS[leaf])) if leaf in EXTENTS else const(leaf), OURS)
    text = compile(show(e), "<index>", "eval")
    for point in ({"a": a, "b": b, "c": c} for a in range(3) for b in range(4) for c in range(12)):
        assert (
            e.lo
            <= eval(text, dict(point))
            == fold(tree, lambda leaf, point=point: point.get(leaf, leaf), {})
            <= e.hi
        )


def test_unflattening_then_flattening_leaves_no_trace():
    shape, position = [const(n) for n in (3, 5, 7, 2)], Var("f", const(210))
    assert alg.flat(alg.unflat(position, shape), shape) is position
