"""Loops, sequences and function bodies, which share the code that copies a graph."""

import numpy as np
import pytest

from tests.support.decomposing import decomposed, ints, left_alone, source_of
from tests.support.onnx_text import prepared

X = "float[4,3] x"
YES, ONE, THREE = np.array(True), np.int64(1), np.int64(3)


def test_a_scan_runs_along_any_axis_in_either_direction():
    body = """total, y = Scan<num_scan_inputs=1, scan_input_axes=[1], scan_input_directions=[1],
        scan_output_axes=[-1], scan_output_directions=[1], body = g (float[4] s, float[4] item) =>
        (float[4] next, float[4] out) { m = Mul(s, outer) next = Add(m, item) out = Tanh(next) }>(start, x)"""
    decomposed("loops", X, body, "total,y", start=(4,), outer=(4,))


def test_nested_loops_with_a_branch_on_the_counter_unroll():
    body = """y = Loop<body = g (int64 i, bool c, float[4,3] a) => (bool c1, float[4,3] b) {
        c1 = Identity(c)
        b = Loop<body = h (int64 j, bool d, float[4,3] u) => (bool d1, float[4,3] v) {
            d1 = Identity(d)  early = Less(j, i)
            v = If(early) <then_branch = t () => (float[4,3] p) { p = Mul(u, x) },
                           else_branch = e () => (float[4,3] q) { q = Sin(u) }>
        }>(n, yes, a)
    }>(n, yes, x)"""
    result = decomposed("loops", X, body, n=THREE, yes=YES)
    assert (result.ops.count("Mul"), result.ops.count("Sin")) == (3, 6)


def test_a_while_loop_over_a_counter_that_fills_a_list_unrolls():
    body = """empty = SequenceEmpty()
    count, list, stacked = Loop<body = g (int64 i, bool c, int64 k, seq(float) s) =>
        (bool more, int64 k1, seq(float) s1, float[3] row) {
        row = Gather(x, k)  s1 = SequenceInsert(s, row)  k1 = Add(k, one)  more = Less(k1, n)
    }>("", yes, one, empty)
    y = ConcatFromSequence<axis=1, new_axis=1>(list)"""
    result = decomposed("loops", X, body, "y,stacked", n=THREE, one=ONE, yes=YES)
    assert not any("Sequence" in op for op in result.ops)


def test_a_loop_that_ends_by_the_data_is_declined():
    body = """[loop] y = Loop<body = g (int64 i, bool c, float[4,3] a) => (bool more, float[4,3] b) {
        b = Add(a, a)  top = ReduceMax<keepdims=0>(b)  more = Less(top, limit) }>(n, yes, x)"""
    result = left_alone("loops", X, body, n=THREE, yes=YES, limit=9.0)
    assert "depends on the data" in result.evidence["declined"]["loop"]


def test_a_long_loop_is_declined_with_the_option_that_allows_it():
    body = """[loop] y = Loop<body = g (int64 i, bool c, float[4,3] a) => (bool d, float[4,3] b) {
        b = Sin(a)  d = Identity(c) }>(n, "", x)"""
    declined = prepared(source_of(X, body, n=np.int64(600))).evidence["declined"]
    assert "`loops: {max_steps: 600}`" in declined["loop"]


@pytest.mark.parametrize("split", ["<axis=1, keepdims=0>(x)", "(x, three)", "(x, sizes)"])
def test_sequences_fold_away(split):
    body = f"""s = SplitToSequence{split}  first = SequenceAt(s, zero)  t = SequenceInsert(s, first, minus)
        u = SequenceErase(t, zero)  y = ConcatFromSequence<axis=0>(u)"""
    constants = {"three": THREE, "sizes": ints(1, 3), "zero": np.int64(0), "minus": np.int64(-1)}
    assert not any("Sequence" in op for op in decomposed("sequences", X, body, "y,first", **constants).ops)


@pytest.mark.parametrize(
    "call",
    ["Swish<alpha=2.0>(x)", "Celu(x)", "Shrink<bias=0.2>(x)", "Softsign(x)", "ReduceL1(x)",
     "ReduceSumSquare<keepdims=0>(x, axes)", "CenterCropPad(x, size)"],
)  # fmt: skip
def test_a_function_body_takes_the_nodes_attributes_and_the_defaults(call):
    result = decomposed("function_body", X, f"y = {call}", opset=24, axes=ints(1), size=ints(2, 6))
    assert result.source.graph.node[0].op_type not in result.ops


def test_attention_with_grouped_heads_and_a_cache_holds_no_infinity():
    inputs = "float[1,4,3,8] q, float[1,2,3,8] k, float[1,2,3,8] v, float[1,2,5,8] pk, float[1,2,5,8] pv"
    body = 'y, keys, values = Attention<is_causal=1>(q, k, v, "", pk, pv)'
    result = decomposed("function_body", inputs, body, "y,keys,values", opset=23)
    assert all(np.isfinite(each).all() for each in result.weights.values())


@pytest.mark.parametrize("flag", [False, True])
def test_an_if_of_constant_branches_is_a_where(flag):
    body = """k = If(c) <then_branch = t () => (float[3] a) { a = Constant<value = float[3] {1, 2, 3}>() },
        else_branch = e () => (float[3] b) { b = Neg(w) }>  y = Mul(x, k)"""
    result = decomposed("loops", f"{X}, bool[1] c", body, feeds={"c": np.array([flag])}, w=(3,))
    assert "Where" in result.ops
