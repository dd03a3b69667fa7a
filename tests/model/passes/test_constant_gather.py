import numpy as np
import onnx
import pytest

from tests.support.onnx_text import model_of, prepared

MOVES = {"Expand", "Identity", "Reshape", "Slice", "Transpose"}
CELLS = np.arange(24).reshape(2, 3, 4)


def gathered(step, dims, indices, kind="float"):
    model = model_of(f"({kind}{list(dims)} x) => ({kind} y) {{ y = {step}(x, at) }}", at=np.array(indices))
    model.graph.output[0].type.tensor_type.ClearField("shape")
    return prepared(model)


def coordinates(cells):
    return np.stack(np.unravel_index(cells, CELLS.shape), axis=-1)


@pytest.mark.parametrize(
    ("step", "dims", "indices", "kind", "ops"),
    [
        ("GatherND", (1, 4), [[[[[0, n] for n in range(4)]]]], "bool", "Reshape"),
        ("Gather", (6,), np.arange(6).reshape(1, 6, 1, 1), "float", "Reshape"),
        ("Gather<axis=1>", (2, 3), [0, 1, 2], "int64", "Identity"),
        ("Gather<axis=-2>", (2, 5, 3), -1, "float", "Slice Reshape"),
        ("Gather<axis=1>", (2, 7, 3), np.int32([1, 3, 5]), "int32", "Slice"),
        ("Gather<axis=1>", (2, 4), [-1, -2, 1, 0], "float", "Slice"),
        ("Gather<axis=1>", (1, 6, 2), [0, 3, 1, 4, 2, 5], "float", "Reshape Transpose Reshape"),
        ("Gather<axis=1>", (2, 3), [0, 0, 1, 1, 2, 2], "uint8", "Reshape Expand Reshape"),
        ("Gather<axis=2>", (2, 2, 4, 2, 2), [0, 2, 1, 3], "float", "Reshape Transpose Reshape"),
        ("GatherND<batch_dims=1>", (2, 3, 4), [[[-1]], [[2]]], "float", "Reshape Slice Reshape"),
        ("GatherElements<axis=1>", (2, 4), [[1, 2], [1, -2]], "bool", "Slice"),
        ("GatherElements<axis=0>", (3, 3), [[0, 1, 2]], "float", "Reshape Slice Reshape"),
    ],
)
def test_a_view_becomes_the_shortest_chain_under_the_same_names(step, dims, indices, kind, ops):
    values = np.random.default_rng(0).permutation(np.prod(dims)).reshape(dims)
    x = values % 2 == 0 if kind == "bool" else values.astype(kind.replace("float", "float32"))
    result = gathered(step, dims, indices, kind).assert_fired("constant_gather", x=x)
    assert result.ops == ops.split()
    assert result.model.graph.node[-1].name == f"{step.partition('<')[0]}_y"


@pytest.mark.parametrize("seed", range(12))
def test_any_slice_of_any_transposition_is_found(seed):
    random = np.random.default_rng(seed)
    cuts = tuple(slice(int(random.integers(size - 1)), None) for size in CELLS.shape)
    flips = tuple(np.flatnonzero(random.integers(2, size=3)))
    view = np.flip(CELLS[cuts], flips).transpose(random.permutation(3))
    result = gathered("GatherND", CELLS.shape, coordinates(view)).assert_fired("constant_gather")
    assert set(result.ops) <= MOVES


@pytest.mark.parametrize("indices", [[0, 1, 3], [[0, 1, 2], [1, 2, 3]], [0, 3, 1, 2]])
def test_uneven_or_overlapping_indices_stay(indices):
    assert gathered("Gather", (4, 2), indices).assert_abstained("constant_gather").ops == ["Gather"]


def test_a_quantized_table_keeps_its_gather():
    text = """(float[2,3] x) => (float[2,3] y) {
        table = DequantizeLinear<axis=0>(codes, scales)  rows = Gather(table, at)  y = Add(x, rows) }"""
    model = model_of(text, codes=np.ones((4, 3), np.int8), scales=np.float32([1, 2, 3, 4]), at=np.arange(2))
    onnx.checker.check_model(prepared(model).assert_abstained("constant_gather").model)
