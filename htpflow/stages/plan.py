"""A pipeline's tasks. They derive from the spec alone."""

from collections.abc import Iterator

from htpflow.spec.pipeline import Pipeline
from htpflow.stages.model import Model
from htpflow.stages.stage import Stage

STAGES = (
    "model", "calibrate", "encodings", "split", "convert", "quantize", "context", "verify", "bundle", "profile",
)  # fmt: skip


def final_stages(pipeline: Pipeline) -> Iterator[Stage]:
    """The stages that the spec asks for. The others follow from their needs."""
    yield from (Model(pipeline, graph=graph) for graph in pipeline.graphs)
