"""A model of 2.4 GB, with external weights, through every stage in nine parts. It needs 12 GB of disk."""

import json
import sys

import numpy as np
import onnx
from figures import Figure, built, main
from measuring import HTPFLOW, peak_mb
from onnx import TensorProto, helper

LAYERS, WIDTH = 9, 8192
LAYER_BYTES = 4 * WIDTH * WIDTH
AFTER_THE_CUT = ("convert", "quantize", "context", "verify", "profile")


def write_model(folder):
    """A layer at a time, since protobuf holds no more than 2 GB."""
    random, weights, nodes = np.random.default_rng(0), [], []
    with (folder / "weights.bin").open("wb") as stream:
        for n in range(LAYERS):
            weight = TensorProto(name=f"w{n}", data_type=TensorProto.FLOAT, dims=[WIDTH, WIDTH])
            weight.data_location = TensorProto.EXTERNAL
            for key, value in (
                ("location", "weights.bin"),
                ("offset", stream.tell()),
                ("length", LAYER_BYTES),
            ):
                weight.external_data.add(key=key, value=str(value))
            ((random.random((WIDTH, WIDTH), np.float32) - 0.5) * (12 / WIDTH) ** 0.5).tofile(stream)
            weights.append(weight)
            nodes.append(helper.make_node("MatMul", [f"t{n}", weight.name], [f"t{n + 1}"], f"layer{n}"))
    ends = [[helper.make_tensor_value_info(f"t{n}", TensorProto.FLOAT, [1, WIDTH])] for n in (0, LAYERS)]
    graph = helper.make_graph(nodes, "large", *ends, weights)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10)
    onnx.save(model, folder / "model.onnx")
    np.savez(folder / "data.npz", t0=random.standard_normal((2, 1, WIDTH), np.float32))


def measure(folder, _):
    write_model(folder)
    spec = folder / "large.yaml"
    sections = {"model": "model.onnx", "encodings": {"calibration": "data.npz"}, "targets": ["SM8650"]}
    spec.write_text(json.dumps(sections | {"split": {"parts": LAYERS}}))
    yield Figure("The model's weights, MB", LAYERS * LAYER_BYTES / 1e6, least=2**31 / 1e6)
    yield Figure("One part's, MB", LAYER_BYTES / 1e6)
    for stage in ("model", "calibrate", "encodings", "split", *AFTER_THE_CUT):
        peak = peak_mb(folder, *HTPFLOW, "run", spec.name, "--stage", stage)
        # A few copies of one part are less than half of the whole.
        most = LAYERS * LAYER_BYTES / 2e6 if stage in AFTER_THE_CUT else None
        yield Figure(f"Largest process in {stage}, MB", peak, most=most)
    checks = json.loads((built(spec) / "verify/SM8650/gate.json").read_bytes())["checks"]
    sqnr = next(check["data"]["sqnr_db"] for check in checks if check["id"] == "sqnr")
    yield Figure("SQNR of the chained parts on the emulator, dB", sqnr, least=10)


if __name__ == "__main__":
    sys.exit(main(measure, __doc__))
