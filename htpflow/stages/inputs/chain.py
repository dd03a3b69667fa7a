"""A graph's chain: the CPU steps and contexts that run the built model, from real inputs to real outputs."""

from typing import TypedDict

from htpflow.engine.task import Job
from htpflow.model.evidence import Port
from htpflow.quantization.evidence import Io
from htpflow.spec.pipeline import Graph, Pipeline
from htpflow.spec.target import Target
from htpflow.stages.context import runnable_context
from htpflow.stages.convert import Convert
from htpflow.stages.inputs.verify_samples import raw_samples
from htpflow.stages.model import Model

CHAIN = "chain.json"


class ChainPart(TypedDict):
    """One part of a chain.

    `context` is the digest of a context that the emulator can run, and `size` its size.
    """

    io: Io
    context: str
    size: int


class Chain(TypedDict):
    """What `htpflow.load` needs to run one graph.

    Attributes:
        htp_outputs: The tensors that leave HTP, as the source has them.
        quantized_io: The scale and zero point of a QDQ source's integer inputs and outputs.
        cpu_steps: The path of each CPU step, within the build folder or package.
    """

    schema: int
    soc: str
    graph: str
    inputs: list[Port]
    outputs: list[Port]
    htp_outputs: list[Port]
    quantized_io: dict[str, list[float]]
    cpu_steps: dict[str, str]
    parts: list[ChainPart]


def chain_of(job: Job, pipeline: Pipeline, target: Target, graph: Graph, cpu_prefix: str) -> Chain:
    model = job.made(Model(pipeline, graph=graph)).evidence
    parts = []
    for part in pipeline.parts:
        io = job.made(Convert(pipeline, graph=graph, part=part)).evidence["io"]
        context = runnable_context(job, pipeline, target, graph, part)
        parts.append(ChainPart(io=io, context=context.digest, size=context.size))
    return Chain(
        schema=1,
        soc=target.soc.name,
        graph=graph.name,
        inputs=model["whole_inputs"],
        outputs=model["whole_outputs"],
        htp_outputs=model["outputs"],
        quantized_io=raw_samples(job, pipeline, graph).evidence["quantized_io"],
        cpu_steps={file: cpu_prefix + file for file in model["cpu_steps"]},
        parts=parts,
    )
