"""A model of 2.4 GB, with external weights, through every stage in nine parts. It needs 15 GB of disk."""

import json
import sys

import numpy as np
import onnx
from figures import Figure, built, main
from measuring import HTPFLOW, peak_mb
from onnx import TensorProto, helper

LAYERS, WIDTH = 9, 8192
AFTER_THE_CUT = ("convert", "quantize", "context", "verify", "profile")


def write_model(folder, width):
    """A layer at a time, since protobuf holds no more than 2 GB."""
    random, weights, nodes = np.random.default_rng(0), [], []
    with (folder / "weights.bin").open("wb") as stream:
        for n in range(LAYERS):
            weight = TensorProto(name=f"w{n}", data_type=TensorProto.FLOAT, dims=[width, width])
            weight.data_location = TensorProto.EXTERNAL
            for key, value in (
                ("location", "weights.bin"),
                ("offset", stream.tell()),
                ("length", 4 * width * width),
            ):
                weight.external_data.add(key=key, value=str(value))
            ((random.random((width, width), np.float32) - 0.5) * (12 / width) ** 0.5).tofile(stream)
            weights.append(weight)
            nodes.append(helper.make_node("MatMul", [f"t{n}", weight.name], [f"t{n + 1}"], f"layer{n}"))
    ends = [[helper.make_tensor_value_info(f"t{n}", TensorProto.FLOAT, [1, width])] for n in (0, LAYERS)]
    graph = helper.make_graph(nodes, "large", *ends, weights)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10)
    onnx.save(model, folder / "model.onnx")
    np.savez(folder / "data.npz", t0=random.standard_normal((2, 1, width), np.float32))


def measure(folder, args):
    write_model(folder, args.width)
    part_mb, full_size = 4 * args.width**2 / 1e6, args.width >= WIDTH
    # A few copies of one part are less than half of the whole.
    most = LAYERS * part_mb / 2 if full_size else None
    spec = folder / "large.yaml"
    sections = {"model": "model.onnx", "encodings": {"calibration": "data.npz"}, "targets": ["SM8650"]}
    spec.write_text(json.dumps(sections | {"split": {"parts": LAYERS}}))
    yield Figure("The model's weights, MB", LAYERS * part_mb, least=2**31 / 1e6 if full_size else None)
    yield Figure("One part's, MB", part_mb)
    for stage in ("model", "calibrate", "encodings", "split", *AFTER_THE_CUT):
        peak = peak_mb(folder, *HTPFLOW, "run", spec.name, "--stage", stage)
        yield Figure(f"Largest process in {stage}, MB", peak, most=most if stage in AFTER_THE_CUT else None)
    yield Figure("Largest process in debug, MB", peak_mb(folder, *HTPFLOW, "debug", spec.name), most=most)
    checks = json.loads((built(spec) / "verify/SM8650/gate.json").read_bytes())["checks"]
    sqnr = next(check["data"]["sqnr_db"] for check in checks if check["id"] == "sqnr")
    yield Figure("SQNR of the chained parts on the emulator, dB", sqnr, least=10)


def add_arguments(parser):
    parser.add_argument(
        "--width", type=int, default=WIDTH, help=f"default: {WIDTH}. A smaller model has no memory targets"
    )


if __name__ == "__main__":
    sys.exit(main(measure, __doc__, add_arguments))
