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

PARTS, LAYERS, HEADS, HEAD_SIZE = 8, 32, 4, 64
WIDTH = HEADS * HEAD_SIZE
EDITED = "up13"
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
SHAPES = {
    **dict.fromkeys(("query", "key", "value", "out"), (WIDTH, WIDTH)),
    "up": (WIDTH, 4 * WIDTH),
    "down": (4 * WIDTH, WIDTH),
}


def write_model(path, tokens, gain=1.0):
    """`gain` scales one weight."""
    body = "".join(LAYER.replace("#", str(n)).replace("NEXT", f"x{n + 1}") for n in range(LAYERS))
    ends = f"(float[{tokens},{WIDTH}] x0) => (float[{tokens},{WIDTH}] x{LAYERS})"
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 21]> encoder {ends} {{{body}}}')
    random = np.random.default_rng(0)
    weights = {"heads": np.array([tokens, HEADS, HEAD_SIZE]), "merged": np.array([tokens, WIDTH])}
    for n in range(LAYERS):
        weights[f"gain{n}"] = np.float32(random.uniform(0.5, 1.5, WIDTH))
        weights |= {f"{name}{n}": np.float32(random.normal(0, 0.02, shape)) for name, shape in SHAPES.items()}
    weights[EDITED] *= gain
    model.graph.initializer.extend(onnx.numpy_helper.from_array(each, name) for name, each in weights.items())
    onnx.save(model, path)


def write_spec(spec, **encodings):
    sections = {
        "model": "model.onnx",
        "encodings": {"precision": "w8a16", "calibration": "data.npz", **encodings},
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
    tokens, specs = args.tokens, [folder / "whole.yaml", folder / "split.yaml"]
    write_model(folder / "model.onnx", tokens)
    np.savez(folder / "data.npz", x0=np.float32(np.random.default_rng(1).normal(size=(tokens, WIDTH))))
    write_spec(specs[0])
    run(folder, *HTPFLOW, "freeze", specs[0].name, "-o", "ranges.json")
    for spec in specs:
        write_spec(spec, ranges="ranges.json")
        reprofile(spec)

    def override(spec, amount):
        write_spec(spec, ranges="ranges.json", overrides={"u13": {"range": [-amount, amount]}})

    def edit_weight(_, amount):
        write_model(folder / "model.onnx", tokens, 1 + amount / 1000)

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
    parser.add_argument("--rounds", type=int, default=3, help="edits of each kind (default: 3)")
    parser.add_argument(
        "--tokens", type=int, default=1024, help="more take longer to compile (default: 1024)"
    )


if __name__ == "__main__":
    sys.exit(main(measure, __doc__, add_arguments))
