"""A model run on the CPU between raw files, as the emulator runs a context."""

from pathlib import Path

import numpy as np

from htpflow.accuracy.evidence import CpuRun
from htpflow.accuracy.indices import find_picks, scores_file
from htpflow.model.proto import pb, read_model
from htpflow.model.runtime import open_session
from htpflow.model.tensors import DTYPES, to_array
from htpflow.model.topology import shape_of


def run_raw(model: str, inputs: list[str], outputs: list[str], with_scores: bool) -> CpuRun:
    """Action: run a model from "inputs/<sample>/<index>.raw" to "<sample>/<index>.raw".

    An index counts in the given names. `with_scores` also saves the scores behind each output of indices.
    """
    proto = read_model(Path(model))
    declared = {value.name: value for value in proto.graph.input}
    forms = {
        name: (DTYPES[value.type.tensor_type.elem_type], shape_of(value)) for name, value in declared.items()
    }
    picks = find_picks(proto.graph.node, outputs) if with_scores else {}
    scores = [pick.scores for pick in picks.values() if pick.scores not in declared]
    wanted = list(dict.fromkeys((*outputs, *scores)))
    session = open_session(proto, extra_outputs=scores)
    for folder in sorted(Path("inputs").iterdir()):
        feed = {name: np.zeros(shape or (), dtype) for name, (dtype, shape) in forms.items()}  # Unused inputs
        for index, name in enumerate(inputs):
            feed[name] = np.fromfile(folder / f"{index}.raw", feed[name].dtype).reshape(feed[name].shape)
        Path(folder.name).mkdir()
        results = feed | dict(zip(wanted, session.run(wanted, feed), strict=True))
        for index, name in enumerate(outputs):
            results[name].tofile(Path(folder.name, f"{index}.raw"))
        for name, pick in picks.items():
            path = Path(scores_file(name, int(folder.name)))
            path.parent.mkdir(parents=True, exist_ok=True)
            np.save(path, pick.candidates(results[pick.scores]))
    return {"scales": _scales(proto.graph, outputs)}


def _scales(graph: pb.GraphProto, outputs: list[str]) -> dict[str, float]:
    producers = {name: node for node in graph.node for name in node.output}
    constants = {tensor.name: tensor for tensor in graph.initializer}
    scales = {}
    for name in outputs:
        node = producers.get(name)
        if node and node.op_type == "Transpose":
            node = producers.get(node.input[0])
        if node and node.op_type == "DequantizeLinear" and node.input[1] in constants:
            scales[name] = float(to_array(constants[node.input[1]]).max())
    return scales
