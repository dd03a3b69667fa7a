from pathlib import Path

import numpy as np
import onnx
import pytest

from htpflow.errors import InputError
from htpflow.model import single_node, tensors
from htpflow.model.prepare import prepare
from htpflow.model.runtime import open_session
from htpflow.model.topology import shapes
from htpflow.passes import select
from tests.support.onnx_text import model_of, prepared, prepared_text

CONV = "(float[N,3,H,W] x) => (float[N,4,H,W] y) { y = Conv(x, w) }"


def test_unbound_dimensions_are_all_named_with_the_key():
    with pytest.raises(InputError, match=r"H \(in x\), W \(in x\).*model\.dims"):
        prepared(model_of(CONV, w=(4, 3, 1, 1)), {"N": 1})


def test_a_misspelt_dimension_gets_the_nearest_name():
    with pytest.raises(InputError, match="Did you mean 'batch'"):
        prepared(model_of("(float[batch] x) => (float[batch] y) { y = Relu(x) }"), {"bacth": 1})


def test_unnamed_dimensions_bind_by_input_and_axis_and_sums_follow_their_terms():
    model = model_of("(float[?,n] x, float[1,m] z) => (float[?,?] y) { y = Relu(x) }")
    model.graph.input[1].type.tensor_type.shape.dim[1].dim_param = "n + 1"
    with pytest.raises(InputError, match=r"'x\[0\]': 1"):
        prepared(model, {"n": 3})
    assert [each["shape"] for each in prepared(model, {"n": 3, "x[0]": 2}).evidence["inputs"]] == [
        [2, 3],
        [1, 4],
    ]


def test_shape_arithmetic_folds_and_every_tensor_gets_a_shape():
    text = """(float[n,2,3] x) => (float[n,6] y) {
        s = Shape(x)  zero = Constant<value_int=0>()  n = Gather(s, zero)  u = Unsqueeze<axes=[0]>(n)
        rest = Constant<value_ints=[-1]>()  to = Concat<axis=0>(u, rest)  r = Reshape(x, to)
        y = Softmax<axis=1>(r) }"""
    result = prepared(model_of(text, 12), {"n": 5})
    assert result.ops == ["Reshape", "Softmax"]
    assert shapes(result.model.graph)["r"] == (5, 6)
    assert result.model.opset_import[0].version == 21
    assert result.checks["equal-to-source"].status == "pass"


def test_branches_on_a_shape_are_taken_though_they_share_names():
    text = """(float[n] x) => (float[n] y) { size = Size(x)  small = Less(size, four)
        t = If(small) <then_branch = a () => (float[n] p) { p = Relu(x) },
                       else_branch = b () => (float[n] q) { q = Neg(x) }>
        y = If(small) <then_branch = a () => (float[n] p) { p = Relu(t) },
                       else_branch = b () => (float[n] q) { q = Abs(t) }> }"""
    result = prepared(model_of(text, four=np.array(4)), {"n": 6})
    assert result.ops[::2] == ["Neg", "Abs"]
    result.assert_equal_to_source()


def test_nodes_are_sorted_and_uniquely_named_and_weights_are_no_inputs():
    text = "(float[2] x, float[2] w) => (float[2] y) { [same] y = Relu(b)  [same] b = Neg(a)  a = Add(x, w) }"
    result = prepared_text(text, w=(2,))
    assert [node.name for node in result.model.graph.node] == ["Add_a", "same", "same_y"]
    assert result.evidence["inputs"] == [{"name": "x", "dtype": "float32", "shape": [2]}]
    assert result.checks["equal-to-source"].status == "skip"


def test_functions_are_inlined():
    text = """(float[2] x) => (float[2] y) { a = local.twice(x)  y = local.twice(a) }
        <domain: "local", opset_import: ["": 21]> twice (i) => (o) { o = Add(i, i) }"""
    result = prepared_text(text)
    assert (result.ops, len(result.model.functions)) == (["Add", "Add"], 0)


@pytest.mark.parametrize(("domain", "opset"), [("", 13), ("ms.", 17), ("", 21)])
def test_a_qdq_source_keeps_its_pairs(domain, opset):
    text = f"""(float[2,4] x) => (float[2,4] y) {{
        q = {domain}QuantizeLinear(w, s, z)  d = {domain}DequantizeLinear(q, s, z)  y = MatMul(x, d) }}"""
    result = prepared_text(text, opset, w=(4, 4), s=0.01, z=np.uint8(128))
    assert result.ops == ["QuantizeLinear", "DequantizeLinear", "MatMul"]
    assert result.evidence["quantized"]
    assert {check.status for check in result.checks.values()} <= {"pass", "skip"}


@pytest.mark.parametrize(("name", "dtype"), [("float16", np.float16), ("double", np.float64)])
def test_other_floats_become_float32(name, dtype):
    text = f"({name}[2,32] x) => ({name}[2,32] y) {{ y = MatMul(x, w) }}"
    result = prepared_text(text, w=np.random.default_rng(0).normal(size=(32, 32)).astype(dtype))
    assert result.weights["w"].dtype == result.evidence["outputs"][0]["dtype"] == "float32"
    assert result.checks["equal-to-source"].status == "pass"


@pytest.mark.parametrize(
    ("body", "check", "subject"),
    [
        ("[bad] y = MatMul(x, w)", "model-valid", "bad"),
        ("[bad] y = Reshape(x, s)", "model-valid", "bad"),
        ("[bad] y = Relu<what=1>(x)", "model-valid", "bad"),
        ("i = NonZero(x)  y = Cast<to=1>(i)", "static-shapes", "i"),
        ("[odd] y = local.Odd(x)", "standard-ops", "odd"),
    ],
)
def test_the_gate_names_the_fault(body, check, subject):
    found = prepared_text(
        f"(float[2,3] x) => (float[?,?] y) {{ {body} }}", w=(4, 4), s=np.array([1, 3])
    ).checks[check]
    assert (found.status, found.subjects) == ("fail", (subject,))


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("y = Relu(ghost)", "ghost"),
        ("a = Relu(y)  y = Relu(a)", "cycle through Relu"),
        ("y = Relu(x)  y = Neg(x)", "twice"),
    ],
)
def test_a_broken_graph_is_an_input_error(body, message):
    with pytest.raises(InputError, match=message):
        prepared_text(f"(float[2] x) => (float[2] y) {{ {body} }}")


def test_a_short_weight_is_an_input_error():
    model = model_of("(float[2] x) => (float[2] y) { y = Add(x, w) }", w=(2,))
    model.graph.initializer[0].raw_data = b"1234"
    with pytest.raises(InputError, match="w do not fill"):
        prepared(model)


def test_only_a_pass_that_would_help_is_offered():
    model = model_of("(float[2] x) => (float[2] y) { y = ms.Gelu(x) }")
    found = prepared(model, gelu_variants=False, batch_norm=False).checks["standard-ops"]
    assert "Switch on gelu_variants under" in found.message
    other = model_of("(float[2] x) => (float[2] y) { y = local.Odd(x) }")
    assert "Switch on" not in prepared(other, gelu_variants=False).checks["standard-ops"].message
    with pytest.raises(InputError, match="Did you mean 'gelu_variants'"):
        prepared(model, gelu_variant=False)


@pytest.mark.parametrize("inline_limit", [0, 10**6])
def test_the_bytes_do_not_depend_on_how_the_weights_were_stored(tmp_path, monkeypatch, inline_limit):
    monkeypatch.setattr(tensors, "MAX_INLINE_BYTES", inline_limit)
    written = []
    for external in (False, True):
        (tmp_path / str(external) / "source").mkdir(parents=True)
        monkeypatch.chdir(tmp_path / str(external))
        model = model_of(
            "(float[2,32] x) => (float[2,32] y) { t = Transpose(w)  m = MatMul(x, t)  y = Gemm(m, w, b) }",
            w=(32, 32),
            b=(32,),
        )
        onnx.save(model, "source/model.onnx", save_as_external_data=external, size_threshold=0)
        prepare(dims={}, rewrites=[], label="net.onnx")
        written.append({path.name: path.read_bytes() for path in Path().glob("model.onnx*")})
    assert written[0] == written[1]
    assert ("model.onnx.data" in written[0]) == (inline_limit == 0)


def test_a_model_at_onnxs_newest_opset_comes_out_runnable():
    text = """(float[2,4] x) => (float[2,4] y) {
        i = Range(zero, four, one)  b = Cast<to=1>(i)  t = Gemm(x, w, b)
        q = QuantizeLinear(t, s)  y = DequantizeLinear(q, s) }"""
    graph = model_of(text, w=(4, 4), s=0.1, zero=np.array(0), four=np.array(4), one=np.array(1)).graph
    assert prepared(onnx.helper.make_model(graph)).run()[0].shape == (2, 4)


def test_an_opset_7_classifier_upgrades():
    text = """(float[1,4,3,3] x) => (float[1,4,3,3] y) {
        a = Clip<min=0.0, max=6.0>(x)  b, unused = Dropout<ratio=0.5>(a)  y = Softmax(b) }"""
    assert prepared_text(text, 7).checks["equal-to-source"].status == "pass"


def test_group_norm_with_weights_per_group_upgrades():
    text = "(float[1,4,3,3] x) => (float[1,4,3,3] y) { y = GroupNormalization<num_groups=2>(x, g, b) }"
    result = prepared_text(text, 18, g=np.float32([2, 3]), b=np.float32([0, 1]))
    assert result.evidence["rewrites"]["old_group_norm"] == 1
    groups = result.run()[0].reshape(2, -1)
    np.testing.assert_allclose([groups.std(axis=1), groups.mean(axis=1)], [[2, 3], [0, 1]], atol=1e-3)


def test_weights_behind_a_link_that_leaves_the_folder_are_read(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = model_of(
        "(float[2,32] x) => (float[2,32] y) { y = Gemm<alpha=2.0>(x, w, b) }", w=(32, 32), b=(32,)
    )
    weight = tensors.to_array(model.graph.initializer[0])
    Path("source").mkdir()
    onnx.save(model, "source/model.onnx", save_as_external_data=True, location="data", size_threshold=0)
    Path("source/data").symlink_to(Path("source/data").rename(tmp_path / "blob"))
    prepare(dims={}, rewrites=select("import", {}, ""), label="net.onnx")
    np.testing.assert_array_equal(tensors.to_array(onnx.load("model.onnx").graph.initializer[0]), 2 * weight)


def test_sparse_weights_become_dense():
    model = model_of("(float[2,2] x) => (float[2,2] y) { y = Add(x, w) }")
    values, indices = tensors.from_array("w", np.float32([5])), tensors.from_array("", np.array([2]))
    model.graph.sparse_initializer.append(onnx.helper.make_sparse_tensor(values, indices, [2, 2]))
    assert prepared(model).weights["w"].tolist() == [[0, 0], [5, 0]]


def test_what_only_a_dropped_branch_reads_is_removed():
    text = """(float[2] x) => (float[2] y) { a = Exp(x)  b = Sin(x)
        total = ReduceSum(x)  c = Less(total, zero)
        unused = If(c) <then_branch = p () => (float[2] p) { p = Relu(a) },
                        else_branch = q () => (float[2] q) { q = Neg(a) }>
        y = If(yes) <then_branch = r () => (float[2] r) { r = Relu(x) },
                     else_branch = s () => (float[2] s) { s = Neg(b) }> }"""
    assert prepared_text(text, zero=0.0, yes=True).ops == ["Relu", "Identity"]


@pytest.mark.parametrize("opset", [13, 21])
def test_an_if_on_an_input_is_named(opset):
    text = """(float[2] x, bool c) => (float[2] y) { a = Relu(x)
        ["/gate/If"] y = If(c) <then_branch = t () => (float[2] p) { p = Mul(a, w) },
                                else_branch = e () => (float[2] q) { q = Neg(a) }> }"""
    checks = prepared_text(text, opset, w=(2,)).checks
    assert [check.id for check in checks.values() if check.status == "fail"] == ["control-flow"]
    assert "/gate/If (If, in module gate)" in checks["control-flow"].message


@pytest.mark.parametrize(
    ("body", "advice"),
    [
        ("[draw] n = RandomNormalLike(w)", "noise an input"),
        ("[draw] n = RandomUniform<shape=[2]>()", "noise an input"),
        ("[draw] n = Dropout(x, half, yes)", "eval()"),
    ],
)
def test_a_random_operator_is_named_and_no_pass_is_blamed(body, advice):
    text = f"(float[2] x) => (float[2] y) {{ {body}  d = Dropout(x)  y = Add(d, n) }}"
    checks = prepared_text(text, w=(2,), half=0.5, yes=True).checks
    assert [check.id for check in checks.values() if check.status == "fail"] == ["random-ops"]
    assert checks["random-ops"].subjects == ("draw",)
    assert advice in checks["random-ops"].message


def test_sizes_that_depend_on_the_data_are_not_taken_for_equal():
    text = """(float[64] x) => (int64[?,?] y) { d = Dropout(x)  r = Relu(d)
        few = NonZero(r)  a = Neg(few)  b = Abs(a)
        many = NonZero(d)  c = Neg(many)  y = Concat<axis=1>(b, c) }"""
    result = prepared_text(text)
    dims = (dim for value in result.model.graph.value_info for dim in value.type.tensor_type.shape.dim)
    assert not any(dim.dim_param for dim in dims)
    assert result.checks["equal-to-source"].status == "pass"


def test_modules_outlive_conversion_and_passes_and_paths_do_not():
    text = """(float[2,4] x) => (float[2,4] y) {
        [act] a = ms.QuickGelu(x)  ["/layer1/layer1.0/relu/Relu"] b = Relu(a)  ["/Neg"] y = Neg(b) }"""
    model = model_of(text, 17)
    act = model.graph.node[0]
    act.metadata_props.add(key="pkg.torch.onnx.name_scopes", value="['', 'mlp', 'mlp.act', 'gelu']")
    assert prepared(model).evidence["modules"] == {
        **dict.fromkeys(("act", "act/scaled", "act/Sigmoid"), "mlp.act"),
        "/layer1/layer1.0/relu/Relu": "layer1.0.relu",
    }
    model.opset_import[0].version = 21
    for each in (model, model.graph, model.graph.input[0], model.graph.node[1]):
        each.doc_string = "/home/someone/net.py"
        each.metadata_props.add(key="stack_trace", value="/home/someone/net.py")
    assert b"someone" not in prepared(model).model.SerializeToString()


def test_constant_nodes_that_are_alike_share_a_session(monkeypatch):
    opened = []
    monkeypatch.setattr(
        single_node, "open_session", lambda model: opened.append(model) or open_session(model)
    )
    steps = " ".join(f"c{index + 1} = Add(c{index}, one)" for index in range(20))
    result = prepared_text(f"(float[2] x) => (float[2] y) {{ {steps}  y = Mul(x, c20) }}", c0=0.0, one=1.0)
    assert (result.weights["c20"], len(opened)) == (20, 1)
