"""Re-profiling a transformer in eight parts, beside the same model unsplit, after each of two edits."""

import json
import statistics
import sys
import time

import numpy as np
import onnx
import onnx.parser
from figures import Figure, build, main
from measuring import HTPFLOW, run

PARTS, HEADS, CALIBRATION_TOKENS = 8, 4, 64
LAYER = """
    n# = LayerNormalization(x#, gain#)
    q# = MatMul(n#, query#)  qs# = Reshape(q#, heads)  qt# = Transpose<perm=[1,0,2]>(qs#)
    k# = MatMul(n#, key#)    ks# = Reshape(k#, heads)  kt# = Transpose<perm=[1,2,0]>(ks#)
    v# = MatMul(n#, value#)  vs# = Reshape(v#, heads)  vt# = Transpose<perm=[1,0,2]>(vs#)
    s# = MatMul(qt#, kt#)  p# = Softmax(s#)  a# = MatMul(p#, vt#)
    at# = Transpose<perm=[1,0,2]>(a#)  as# = Reshape(at#, merged)  o# = MatMul(as#, out#)  r# = Add(x#, o#)
    m# = LayerNormalization(r#, gain#)  u# = MatMul(m#, up#)  g# = Gelu(u#)  d# = MatMul(g#, down#)
    NEXT = Add(r#, d#)
"""


def write_model(path, layers, width, gain=1.0):
    """`gain` scales one weight."""
    body = "".join(LAYER.replace("#", str(n)).replace("NEXT", f"x{n + 1}") for n in range(layers))
    ends = f"(float[tokens,{width}] x0) => (float[tokens,{width}] x{layers})"
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 21]> encoder {ends} {{{body}}}')
    shapes = dict.fromkeys(("query", "key", "value", "out"), (width, width))
    shapes |= {"up": (width, 4 * width), "down": (4 * width, width)}
    random = np.random.default_rng(0)
    weights = {"heads": np.array([-1, HEADS, width // HEADS]), "merged": np.array([-1, width])}
    for n in range(layers):
        weights[f"gain{n}"] = np.float32(random.uniform(0.5, 1.5, width))
        weights |= {f"{name}{n}": np.float32(random.normal(0, 0.02, shape)) for name, shape in shapes.items()}
    weights["up5"] *= gain
    model.graph.initializer.extend(onnx.numpy_helper.from_array(each, name) for name, each in weights.items())
    onnx.save(model, path)


def write_spec(spec, tokens, **encodings):
    sections = {
        "model": {"path": "model.onnx", "dims": {"tokens": tokens}},
        "encodings": {"precision": "w8a16", **encodings},
        "targets": ["SM8650"],
        "profile": {"route": "hextimate", "soc": "SA8255"},
    }
    spec.write_text(json.dumps(sections | ({"split": {"parts": PARTS}} if spec.stem == "split" else {})))


def reprofile(spec):
    """The seconds it takes, and the number of parts whose every task is fresh."""
    started = time.perf_counter()
    tasks = build(spec, "--stage", "profile")
    took = time.perf_counter() - started
    touched = {name.rpartition(":part")[2] for name, task in tasks.items() if task["status"] != "fresh"}
    return took, len({str(number) for number in range(1, PARTS + 1)} - touched)


def measure(folder, args):
    specs = [folder / "whole.yaml", folder / "split.yaml"]
    write_model(folder / "model.onnx", args.layers, args.width)
    sample = np.random.default_rng(1).standard_normal((CALIBRATION_TOKENS, args.width), np.float32)
    np.savez(folder / "data.npz", x0=sample)
    write_spec(specs[0], CALIBRATION_TOKENS, calibration="data.npz")
    run(folder, *HTPFLOW, "freeze", specs[0].name, "-o", "ranges.json")
    for spec in specs:
        write_spec(spec, args.tokens, ranges="ranges.json")
        reprofile(spec)

    def override(spec, amount):
        write_spec(spec, args.tokens, ranges="ranges.json", overrides={"u5": {"range": [-amount, amount]}})

    def edit_weight(_, amount):
        write_model(folder / "model.onnx", args.layers, args.width, 1 + amount / 1000)

    for name, edit in (("One override", override), ("One edited weight", edit_weight)):
        results = {spec.stem: [] for spec in specs}
        for number in range(args.rounds):
            for place, spec in enumerate(specs):
                # No two edits are alike, so neither pipeline finds the other's work in the store.
                edit(spec, 2 + 2 * number + place)
                results[spec.stem].append(reprofile(spec))
        whole, split = (statistics.median(took for took, _ in each) for each in results.values())
        yield Figure(f"{name}: parts that are fresh", min(n for _, n in results["split"]), least=PARTS - 1)
        yield Figure(f"{name}: unsplit, s", whole)
        yield Figure(f"{name}: in {PARTS} parts, s", split)
        yield Figure(f"{name}: ratio", split / whole, most=0.25)


def add_arguments(parser):
    for name, default in {"rounds": 3, "layers": 16, "width": 128, "tokens": 3072}.items():
        parser.add_argument(f"--{name}", type=int, default=default, help=f"default: {default}")


if __name__ == "__main__":
    sys.exit(main(measure, __doc__, add_arguments))
