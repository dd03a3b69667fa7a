"""The nodes that the spec's gates name must exist, or a misspelling would switch a gate off."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import partial

from htpflow.checks import Check, failed, passed
from htpflow.engine.action import File
from htpflow.engine.task import Job
from htpflow.errors import did_you_mean
from htpflow.spec.pipeline import Pipeline
from htpflow.stages.model import Model
from htpflow.stages.quantize import Quantize


def unknown_nodes(job: Job, pipeline: Pipeline, graphs: Sequence[Quantize]) -> dict[str, str] | None:
    """Each name that is no node of the model, with a hint. None when there is nothing to judge.

    Only a stage that sees every graph can tell. A part asks the whole model for the names that it lacks.
    """
    names = list(dict.fromkeys((*pipeline.gates.kernels, *pipeline.gates.allow_float)))
    if not names or len(graphs) < len(pipeline.graphs):
        return None
    known = {node for graph in graphs for node in job.made(graph).evidence["source"]["nodes"]}
    absent = [name for name in names if name not in known]
    if not absent:
        return {}
    models = [job.made(Model(pipeline, graph=graph.graph)).files["model.onnx"] for graph in graphs]
    key = ["unknown nodes", [model.digest for model in models], absent]
    return dict(job.remember(key, partial(_search_models, job, models, absent)))


def known_nodes(unknown: Mapping[str, str] | None) -> Iterator[Check]:
    if unknown:
        sentences = (
            f"The gates name {name!r}, which is no node of the model.{hint}" for name, hint in unknown.items()
        )
        yield failed("known-nodes", " ".join(sentences), unknown)
    elif unknown is not None:
        yield passed("known-nodes", "Every node that the gates name is in the model.")


def _search_models(job: Job, models: Sequence[File], names: Collection[str]) -> dict[str, str]:
    from htpflow.model.proto import read_model

    nodes = {node.name: None for model in models for node in read_model(job.path(model)).graph.node}
    return {name: did_you_mean(name, nodes) for name in names if name not in nodes}
