"""One case of the differential test: a graph of one to five nodes, its samples and its spec."""

import json
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import onnx

from htpflow.operators.table import OPS

from .graph import CALIBRATION_SAMPLES, Graph, Unfit
from .operators import COMMON, GENERATORS

MAX_NODES = 5
# These have only an fp16 kernel, which a spec must allow.
FLOAT_ONLY = {
    name for name, row in OPS.items() if row.kernel == "fp16" and (row.forms or not row.decomposition)
}
# One SoC of each numeric class. Both have fp16.
SOCS = ("SM8650", "SM8650", "SM8450")
PRECISIONS = ("w8a8",) * 3 + ("w8a16",) * 4 + ("fp16",) * 2 + ("w4a8", "w4a16")


@dataclass
class Case:
    graph: Graph
    model: onnx.ModelProto
    spec: dict

    @property
    def summary(self):
        encodings = self.spec["encodings"]
        ops = " ".join(node.op_type for node in self.model.graph.node)
        mixed = "+overrides" if "overrides" in encodings else ""
        return f"{self.spec['targets'][0]} {encodings['precision']}{mixed} {ops}"

    def write(self, folder):
        """Returns the spec's path. The build gets the calibration samples, and never the others."""
        folder.mkdir(parents=True, exist_ok=True)
        onnx.save(self.model, folder / "model.onnx")
        samples = {each.name: each.values[:CALIBRATION_SAMPLES] for each in self.graph.inputs}
        np.savez(folder / "calib.npz", **samples)
        (folder / "case.yaml").write_text(json.dumps(self.spec, indent=2))
        return folder / "case.yaml"


def make_case(seed, first=None, most_nodes=MAX_NODES):
    """`first` is the operator to start with."""
    random = np.random.default_rng(seed)
    every = sorted(GENERATORS)
    first = first or random.choice(COMMON if random.random() < 0.25 else every)
    for _ in range(1000):
        graph = Graph(random)
        with suppress(Unfit):
            GENERATORS[first](graph, str(first))
            count = min(graph.pick(1, 1, 2, 2, 3, 3, 4, MAX_NODES), most_nodes)
            for op in (graph.pick(*graph.pick(COMMON, every)) for _ in range(40)):
                if len(graph.steps) < count:
                    with suppress(Unfit):
                        GENERATORS[op](graph, op)
            if len(graph.steps) <= MAX_NODES:
                model = graph.finish()
                return Case(graph, model, _spec(graph, model))
    raise ValueError(f"The generator of {first} makes no valid graph.")


def _spec(g, model):
    precision, nodes = g.pick(*PRECISIONS), model.graph.node
    encodings = {"precision": precision}
    spec = {"model": "model.onnx", "encodings": encodings, "targets": [g.pick(*SOCS)]}
    if g.chance(0.25):
        spec["io"] = {"layout": g.pick("onnx", "channel_last"), "dtype": g.pick("native", "float")}
    if precision == "fp16":
        return spec | {"verify": {"inputs": "calib.npz"}}
    encodings["calibration"] = "calib.npz"
    if g.chance(0.15):
        encodings["granularity"] = "per_tensor"
    elif precision == "w4a16" and g.chance(0.4):
        encodings["block_size"] = 32
    # An inner tensor may be gone once the passes have run, and an override of it is then an error.
    ends = [each.name for each in (*model.graph.input, *model.graph.output)]
    inner = [node.output[0] for node in nodes if not OPS[node.op_type].decomposition]
    if (floats := [name for name in ends + inner if g.tensors[name].kind == "f"]) and g.chance(0.3):
        other = {"bits": 8 if precision.endswith("16") else 16}
        rules = (other, other, other, {"float": True}, {"symmetric": True})
        encodings["overrides"] = {g.pick(*floats): g.pick(*rules) for _ in range(g.pick(1, 1, 2))}
    if float_only := [node.name for node in nodes if node.op_type in FLOAT_ONLY]:
        spec["gates"] = {"allow_float": float_only}
    return spec
