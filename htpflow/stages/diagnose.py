"""The Actions that find where accuracy went. They need no compiler, and only the search knows a bound."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar

from htpflow.checks import Check
from htpflow.engine.action import Action, Files, Json, Record, named, under, within
from htpflow.engine.identity import versions
from htpflow.engine.task import Job, Made
from htpflow.spec.pipeline import Graph, Pipeline
from htpflow.stages.convert import Convert
from htpflow.stages.encodings import Encodings
from htpflow.stages.inputs.verify_samples import raw_samples, whole_io
from htpflow.stages.model import Model
from htpflow.stages.stage import Stage

Evidence = Any


@dataclass(frozen=True)
class Diagnosis:
    """Of one graph, whose convert stage is made, on the record of `raw_samples`.

    A split model is studied uncut, so that its cuts change no figure, and its weights are streamed.
    """

    job: Job
    pipeline: Pipeline
    graph: Graph
    samples: Record

    def screening(self) -> Evidence:
        """Each tensor's own SQNR, from one pass over the first sample."""
        first = under("0", within("float/0", self.samples.files))
        return self._run("local_error:screen", under("samples", first)).evidence

    def ranking(self) -> Evidence:
        """The error that each of the worst tensors adds to the output, and what would mend it."""
        return self._ranked.evidence

    def search(self, goal_db: float) -> Evidence:
        """A small set of wider tensors that reaches the goal on the ranking's samples."""
        files = {**self._all_samples, **self._ranked.files}
        params = {**self._limits, "samples": self.ranking()["samples"], "goal_db": round(goal_db, 2)}
        return self._run("mixed_precision:search", files, **params).evidence

    @cached_property
    def _ranked(self) -> Record:
        return self._run(
            "ranking:rank", self._all_samples, count=self.samples.evidence["count"], **self._limits
        )

    @property
    def _all_samples(self) -> Files:
        return under("samples", within("float", self.samples.files))

    @property
    def _limits(self) -> dict[str, Json]:
        rules = self.pipeline.encodings.overrides
        return {
            "wide_weights": takes_wide_weights(self.pipeline),
            "pinned": sorted(key for key, rule in rules.items() if "range" in rule or "scale" in rule),
        }

    def _run(self, function: str, files: Files, **params: Json) -> Record:
        model = self.job.made(Model(self.pipeline, graph=self.graph))
        declared = {each["name"]: each for each in model.evidence["inputs"]}
        inputs = [declared[each["name"]] for each in whole_io(self.job, self.pipeline, self.graph)["inputs"]]
        encodings = self.job.made(Encodings(self.pipeline)).kept
        return self.job.run(
            Action(
                f"htpflow.accuracy.{function}",
                inputs={**named("model.onnx", model.files), **encodings, **files},
                params={"inputs": inputs, "kv": model.evidence["kv"], **params},
                tools=versions("numpy", "onnxruntime"),
                extras={"streamed": bool(self.pipeline.split)},
                memory_bytes=3 * model.evidence["weight_bytes"] // len(self.pipeline.parts),
            )
        )


@dataclass(frozen=True, eq=False)
class Diagnose(Stage):
    """A diagnosis on demand, and with a goal the search too. It has no folder and no gate."""

    stage: ClassVar[str] = "diagnose"

    goal_db: float | None = field(default=None, kw_only=True)

    def needs(self) -> list[Convert]:
        return [Convert(self.pipeline, graph=self.graph, part=part) for part in self.pipeline.parts]

    def make(self, job: Job) -> Made:
        samples = raw_samples(job, self.pipeline, self.graph)
        diagnosis = Diagnosis(job, self.pipeline, self.graph, samples)
        search = None if self.goal_db is None else diagnosis.search(self.goal_db)
        return Made(
            evidence={"ranking": diagnosis.ranking(), "search": search, "samples": samples.evidence["count"]}
        )

    def check(self, made: Made) -> tuple[Check, ...]:
        return ()


def takes_wide_weights(pipeline: Pipeline) -> bool:
    return all(target.soc.wide_weights for target in pipeline.targets)
