"""Builds ONNX's node tests for HTP, and compares the emulator's outputs with the tests' own.

One case of each operator is built at W8A16, and at fp16 if that does not match. An output matches at 20 dB.
The exit code is 1 if a build crashes, passes its gates with a wrong result, or contradicts the op table.
"""

import argparse
import json
import pickle
import sys
import warnings
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import forked
import numpy as np
import onnx

from htpflow.model.opset import MAX_OPSET
from htpflow.model.proto import attributes
from htpflow.model.runtime import open_session
from htpflow.model.tensors import DTYPES
from htpflow.operators.table import OPS

MATCH_DB = 20
PRECISIONS = ("w8a16", "fp16")
# The tests have the newest opset. Each is built at the oldest of these that gives the same answer.
OPSETS = (21, 23, 24, 25, 26)
# Round's test sits on halves, where rounding the input to any grid changes the answer.
ON_TIES = {"Round"}
# outputs.npz holds real values. The first so many inputs end with the output's scale and zero point.
QUANTIZING = {"QLinearConv": 8, "QLinearMatMul": 8, "QuantizeLinear": 3}
# These checks only repeat the op table, so they are ignored where the table itself is under test.
FROM_THE_TABLE = ("has-kernel", "integer-kernel")

# The chosen tests, by how many of their inputs are fed. The others become constants, as in a real model.
CHOSEN = {
    None: """
        abs acos acosh add_bcast and_bcast3v2d argmax_keepdims_random argmin_no_keepdims_random asin asinh
        atan atanh attention_4d_causal averagepool_2d_pads cast_FLOAT_to_FLOAT16 ceil celu concat_3d_axis_1
        cos cosh depthtospace_crd_mode_example det_nd div dropout_default dynamicquantizelinear
        einsum_batch_matmul elu equal erf exp flatten_axis2 floor gelu_default_2 globalaveragepool
        globallppool_default globalmaxpool greater greater_equal gridsample_bilinear hardmax_default_axis
        hardsigmoid hardswish identity if isinf isnan l2normalization_axis_1 leakyrelu less less_equal log
        logsoftmax_default_axis lppool_2d_same_upper lrn matmul_4d max_two_inputs maxpool_2d_pads
        maxunpool_export_without_output_shape mean_example min_two_inputs mish mod_mixed_sign_float32
        mul_bcast mvn neg nonzero_example not_3d or_bcast3v2d reciprocal relu round scan9_sum
        scatter_elements_with_axis scatternd selu shrink_soft sigmoid sign sin sinh softmax_default_axis
        softplus softsign spacetodepth sqrt sub_bcast sum_example swish tan tanh tensorscatter
        thresholdedrelu transpose_all_permutations_3 tril where_example xor_bcast3v2d
    """,
    1: """
        affine_grid_2d batchnorm_epsilon castlike_FLOAT_to_FLOAT16 center_crop_pad_crop_and_pad clip col2im
        constant_pad conv_with_strides_and_asymmetric_padding convinteger_with_padding convtranspose_pads
        cumprod_2d_axis_1 cumsum_2d_axis_1 deform_conv_with_mask_bias dequantizelinear dft_opset19
        expand_dim_changed gather_1 gather_elements_1 gathernd_example_float32 gemm_all_attributes
        group_normalization_epsilon gru_seq_length instancenorm_epsilon
        layer_normalization_3d_axis_negative_1_epsilon lstm_with_initial_bias matmulinteger
        onehot_negative_indices pow_bcast_scalar prelu_broadcast qlinearconv qlinearmatmul_2D_uint8_float32
        quantizelinear reduce_l1_keep_dims_random reduce_l2_keep_dims_random
        reduce_log_sum_exp_keepdims_random reduce_log_sum_negative_axes reduce_max_keepdims_random
        reduce_mean_keepdims_random reduce_min_keepdims_random reduce_prod_keepdims_random
        reduce_sum_keepdims_random reduce_sum_square_keepdims_random reshape_negative_dim
        resize_upsample_scales_linear reversesequence_batch rms_normalization_3d_axis_negative_1_epsilon
        rnn_seq_length rotary_embedding slice split_variable_parts_2d_opset18 squeeze stft_with_window tile
        top_k unsqueeze_axis_1 upsample_nearest
    """,
    2: "nonmaxsuppression_suppress_by_IOU roialign_aligned_true",
}


@dataclass
class Case:
    """A node test, as a model and one sample."""

    name: str
    model: onnx.ModelProto
    feeds: dict
    expected: dict

    @property
    def op(self):
        return self.model.graph.node[-1].op_type

    @property
    def row(self):
        row = OPS[{"Upsample": "Resize"}.get(self.op, self.op)]
        return (row.variant and row.variant(attributes(self.model.graph.node[-1]))) or row


def node_tests(work):
    """By name: a serialized model, its inputs and its outputs. Generating them is slow, so they are kept."""
    path = work / f"node-tests-{onnx.__version__}.pickle"
    if not path.exists():
        from onnx.backend.test.case.node import collect_testcases

        tests = {
            test.name.removeprefix("test_"): (test.model.SerializeToString(), *test.data_sets[0])
            for test in collect_testcases()
            if "_expanded" not in test.name
        }
        path.write_bytes(pickle.dumps(tests))
    return pickle.loads(path.read_bytes())


def make_case(name, test, fed):
    """None if the test has values that no model for HTP takes, such as strings or sequences."""
    serialized, *sides = test
    model = onnx.load_from_string(serialized)
    graph = model.graph
    feeds, expected = (
        {info.name: _array(value) for info, value in zip(infos, values, strict=True)}
        for infos, values in zip((graph.input, graph.output), sides, strict=True)
    )
    if any(each is None for each in (*feeds.values(), *expected.values())):
        return None
    if not all(each.size for each in (*list(feeds.values())[:fed], *expected.values())):
        return None
    for info in list(graph.input)[fed:] if fed else ():
        graph.initializer.append(onnx.numpy_helper.from_array(feeds.pop(info.name), info.name))
        graph.input.remove(info)
    if graph.node[0].op_type == "LayerNormalization":  # Only training reads its statistics.
        del graph.output[1:], graph.node[0].output[1:]
        expected = dict(list(expected.items())[:1])
    for key, values in feeds.items():
        # Samples may hold no NaN. The tests that have one are elementwise, and map 0 to 0.
        if values.dtype.kind == "f" and np.isnan(values).any():
            finite = np.isfinite(values)
            feeds[key] = np.where(finite, values, 0)
            expected = {n: np.where(finite, each, 0).astype(each.dtype) for n, each in expected.items()}
    case = Case(name, model, feeds, expected)
    model.ir_version, own = min(max(model.ir_version, 7), 10), model.opset_import[0].version
    for version in [*(each for each in OPSETS if each < own), own]:
        model.opset_import[0].version = version
        if _runs_on_cpu(case):
            break
    constants = {each.name: onnx.numpy_helper.to_array(each) for each in graph.initializer}
    if case.op in QUANTIZING:
        scale, zero = (
            constants.get(each, 0) for each in [*graph.node[-1].input, ""][: QUANTIZING[case.op]][-2:]
        )
        if np.size(scale) > 1:
            return None
        case.expected = {name: (each.astype(np.float64) - zero) * scale for name, each in expected.items()}
    return case


def _array(value):
    value = onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value
    usable = isinstance(value, np.ndarray | np.generic)
    return np.asarray(value) if usable and value.dtype in DTYPES.values() else None


def _runs_on_cpu(case):
    try:
        onnx.checker.check_model(case.model, full_check=True)
        results = open_session(case.model).run(None, case.feeds)
    except Exception:  # ONNX Runtime's errors share no base class.
        return False
    return _worst_db(case, dict(zip(case.expected, results, strict=True))) > 50


def _worst_db(case, outputs):
    def sqnr_db(expected, actual):
        expected, actual = (np.ravel(each).astype(np.float64) for each in (expected, actual))
        if expected.size != actual.size:
            return -np.inf
        noise = np.square(np.where(expected == actual, 0, expected - actual)).sum()
        return (
            np.nan_to_num(10 * np.log10(np.square(expected).sum() / noise), nan=-np.inf) if noise else np.inf
        )

    return min(sqnr_db(expected, outputs.get(name, ())) for name, expected in case.expected.items())


def attempt(case, precision, args, rewrites=None):
    """One of match, refused, WRONG and CRASH. The spec stays in the work folder, for `htpflow run`."""
    onnx.save(case.model, args.work / f"{case.name}.onnx")
    np.savez(args.work / f"{case.name}.npz", **{name: values[None] for name, values in case.feeds.items()})
    calibration = {} if precision == "fp16" else {"calibration": f"{case.name}.npz"}
    spec = args.work / f"{case.name}_{precision}{'' if rewrites is None else '_unchanged'}.yaml"
    sections = {
        "model": {"path": f"{case.name}.onnx", "rewrites": rewrites or {}},
        "encodings": {"precision": precision, **calibration},
        "verify": {"inputs": f"{case.name}.npz"},
        "targets": [args.soc],
    }
    spec.write_text(json.dumps(sections, indent=2))
    built = forked.build(spec, ignored=() if rewrites is None else FROM_THE_TABLE)
    sqnr_db = _worst_db(case, built.outputs)
    if built.status != "built":
        crashed = built.status == "crashed" or any("crash" in each for each in built.findings.values())
        outcome = "CRASH" if crashed else "refused"
    else:
        outcome = "match" if sqnr_db >= MATCH_DB else "ties" if case.op in ON_TIES else "WRONG"
    details = [f"{sqnr_db:.0f} dB"] if built.outputs else []
    details += [f"[{check}] {message}" for check, message in built.findings.items()]
    print(f"{case.op:26} {spec.stem:56} {outcome:8} {' '.join(details)}", flush=True)
    return outcome


def first_match(case, args, rewrites=None):
    """The first precision that matches, or "none", and the outcome of each attempt."""
    outcomes = []
    for precision in args.precisions:
        outcomes.append(attempt(case, precision, args, rewrites))
        if outcomes[-1] == "match":
            return precision, outcomes
    return "none", outcomes


def contradictions(case, found, outcomes, args):
    """Where the op table says otherwise. To test a row's kernel, the operator is also built unchanged."""
    row = case.row
    by_kernel = {"integer": "w8a16", "fp16": "fp16", "none": "none"}[row.kernel]
    rewrite = row.fallback or (None if row.forms else row.decomposition)
    promised = "w8a16" if rewrite else by_kernel
    if found != promised and "ties" not in outcomes:
        yield f"{case.op}: the op table promises {promised}, but the first match of {case.name} is {found}"
    if args.all_kernels if rewrite else row.kernel != "integer":
        unchanged, _ = first_match(case, args, {rewrite: False} if rewrite else {})
        if unchanged != by_kernel:
            yield f"{case.op}: the op table's kernel is {row.kernel}, but unchanged it matches at {unchanged}"


def cases(args):
    tests = node_tests(args.work)
    fed = {name: count for count, names in CHOSEN.items() for name in names.split()}
    op_of = {name: onnx.load_from_string(test[0]).graph.node[-1].op_type for name, test in tests.items()}
    if args.all_cases:
        by_op = {op_of[name]: count for name, count in fed.items()}
        fed = {name: by_op.get(op) for name, op in op_of.items() if op in OPS}
    for name in sorted(fed):
        if not args.operators or op_of[name] in args.operators:
            case = make_case(name, tests[name], fed[name])
            if case and (case.model.opset_import[0].version <= MAX_OPSET or not args.all_cases):
                yield case


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("operators", nargs="*", metavar="OP", help="only these, such as Einsum")
    parser.add_argument("--all-cases", action="store_true", help="every test of each operator")
    parser.add_argument(
        "--all-kernels", action="store_true", help="also build decomposed operators unchanged"
    )
    parser.add_argument("--precisions", nargs="+", default=PRECISIONS, help="in the order to try them")
    parser.add_argument("--soc", default="SM8650")
    parser.add_argument("--work", type=Path, default=Path("build/conformance"), help="kept between runs")
    args = parser.parse_args()
    if unknown := set(args.operators) - {*OPS, "Upsample"}:
        parser.error(f"the op table has no {min(unknown)}")
    warnings.simplefilter("ignore")
    args.work.mkdir(parents=True, exist_ok=True)
    forked.preload()

    matches, faults = Counter(), []
    for case in cases(args):
        found, outcomes = first_match(case, args)
        matches[found] += 1
        faults += [f"{case.op}: {each} in {case.name}" for each in outcomes if each in ("WRONG", "CRASH")]
        if tuple(args.precisions) == PRECISIONS and not args.all_cases:
            faults += contradictions(case, found, outcomes, args)
    counts = ", ".join(f"{matches[each]} at {each}" for each in args.precisions)
    print(*faults, f"{matches.total() - matches['none']} of {matches.total()} match: {counts}", sep="\n")
    return int(bool(faults))


if __name__ == "__main__":
    sys.exit(main())
