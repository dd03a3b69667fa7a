import numpy as np
import onnx
import pytest

from htpflow.data.dims import fit_dims, guess_dims
from htpflow.errors import InputError


def ports(**inputs):
    return [{"name": name, "dtype": "float32", "dims": dims} for name, dims in inputs.items()]


def fitted(inputs, kind, sample):
    files = [sample] if kind == "arrays" else [each if kind == "tensors" else each[1] for each in sample]
    data = {"kind": kind, "samples": [sample], "limit": None}
    return fit_dims(data, {"": "data"} | {file: file for file in files}, inputs, {})


@pytest.fixture(autouse=True)
def _in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("inputs", "stored", "dims", "samples"),
    [
        ({"x": ["n", "len"], "size": ["n"]}, [(4, 1, 64), (4, 1)], {"n": 1, "len": 64}, 4),
        ({"x": ["n", 3]}, [(5, 2, 3)], {"n": 2}, 5),
        ({"x": ["s0", "s1"], "size": ["s0"]}, [(4, 64), (4,)], {"s0": 1, "s1": 64}, 4),
        ({"x": ["x[0]", 3, "x[2]"]}, [(3, 9)], {"x[0]": 1, "x[2]": 9}, 1),
        ({"x": ["s0", "batch", 8]}, [(50, 1, 8)], {"s0": 50, "batch": 1}, 1),
        ({"x": ["s0"]}, [(160,)], {"s0": 160}, 1),
        ({"x": [1, "len"], "y": [1, "len"]}, [(2, 1, 5), (2, 1, 7)], {"len": 5, "y[1]": 7}, 2),
    ],
)
def test_dims_come_from_stacked_batched_and_single_samples(inputs, stored, dims, samples):
    np.savez("a.npz", **{name: np.zeros(shape) for name, shape in zip(inputs, stored, strict=True)})
    found = fitted(ports(**inputs), "arrays", "a.npz")
    assert (found["dims"], found["guessed"], found["samples"]) == (dims, [], samples)


def test_dims_come_from_onnx_tensors_and_the_size_of_a_raw_file():
    inputs, array = ports(x=["n", 3, "h", "w"]), np.zeros((1, 3, 10, 10), np.float32)
    array.tofile("0.raw")
    onnx.save_tensor(onnx.numpy_helper.from_array(array), "input_0.pb")
    for kind, sample in (("raw", [(None, "0.raw")]), ("tensors", ["input_0.pb"])):
        assert fitted(inputs, kind, sample)["dims"] == {"n": 1, "h": 10, "w": 10}


def test_samples_of_another_model_are_refused():
    np.savez("a.npz", x=np.zeros((4, 5)))
    with pytest.raises(InputError, match=r"has shape \[4, 5\]"):
        fitted(ports(x=["n", 3]), "arrays", "a.npz")


def test_without_data_dims_are_guessed_from_names_and_places():
    inputs = ports(image=["s0", 3, "s1", "s2"], ids=["batch", "sequence"], mask=["batch", "sequence + 1"])
    assert guess_dims(inputs) == {
        "s0": 1,
        "s1": 224,
        "s2": 224,
        "batch": 1,
        "sequence": 128,
        "sequence + 1": 129,
    }
