"""The samples that verify runs and that a diagnosis studies."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal

from htpflow.engine.action import Action, Record, named
from htpflow.engine.identity import versions
from htpflow.engine.task import Job
from htpflow.spec.pipeline import Data, Graph, Pipeline
from htpflow.stages.convert import Convert
from htpflow.stages.encodings import Encodings
from htpflow.stages.inputs.data import data_set
from htpflow.stages.model import Model
from htpflow.toolchains.evidence import Io, Tensor
from htpflow.toolchains.names import match_names


def sample_data(graph: Graph) -> Data | None:
    """None stands for a seeded sample."""
    return graph.verify_inputs or (replace(graph.calibration, limit=1) if graph.calibration else None)


def whole_io(job: Job, pipeline: Pipeline, graph: Graph) -> Io:
    """The compiled form of the model's own inputs and outputs, in whichever part they are."""
    model = job.made(Model(pipeline, graph=graph))
    parts = [job.made(Convert(pipeline, graph=graph, part=part)) for part in pipeline.parts]

    def entries(end: Literal["inputs", "outputs"]) -> list[Any]:
        compiled = {entry["name"]: entry for part in parts for entry in part.evidence["io"][end]}
        return [compiled[each["name"]] for each in model.evidence[end] if each["name"] in compiled]

    return Io(inputs=entries("inputs"), outputs=entries("outputs"))


def raw_samples(job: Job, pipeline: Pipeline, graph: Graph) -> Record:
    model, wanted = job.made(Model(pipeline, graph=graph)), sample_data(graph)
    data = data_set(job, pipeline, wanted) if wanted else None
    edges = (*model.evidence["inputs"], *model.evidence["outputs"]) if model.evidence["quantized"] else ()
    integer_edges = [edge for edge in edges if "int" in edge["dtype"]]
    inputs = dict(data.files if data else job.made(Encodings(pipeline)).kept)
    if integer_edges or not data:
        inputs |= named("model.onnx", model.files)
    return job.run(
        Action(
            "htpflow.accuracy.samples:write_samples",
            inputs=inputs,
            params={
                "data": data.params if data else None,
                "inputs": model.evidence["inputs"],
                "entries": whole_io(job, pipeline, graph)["inputs"],
                "integer_edges": integer_edges,
            },
            tools=versions("numpy", "pillow"),
            extras={"names": data.names if data else {}},
        )
    )


def input_list(declared: Sequence[Tensor], compiled: Sequence[Mapping[str, Any]], count: int) -> bytes:
    """For qnn-net-run. It has the context's own inputs, which leave out any that no node reads."""
    names = [each["name"] for each in compiled]
    matches = match_names((each["name"] for each in declared), names)
    files = {matches[each["name"]]: n for n, each in enumerate(declared) if each["name"] in matches}
    # A line is split at spaces, and a first # or % makes it no sample. Without names, files go by position.
    by_name = all(name.split() == [name] and ":=" not in name and name[0] not in "#%" for name in names)
    lines = (
        " ".join(f"{name}:=" * by_name + f"inputs/{number}/{files[name]}.raw" for name in names) + "\n"
        for number in range(count)
    )
    return "".join(lines).encode()
