"""The verify stage: the compiled model's numbers, against the integer oracle and the float model."""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, ClassVar

from htpflow.checks import Check
from htpflow.engine.action import Action, File, Files, Record, named, total_size, under, within
from htpflow.engine.identity import versions
from htpflow.engine.task import Causes, Job, Made, Task
from htpflow.spec.pipeline import Data, Pipeline, Target
from htpflow.stages.context import Context, runnable_context
from htpflow.stages.convert import Convert
from htpflow.stages.data import data_causes, data_set
from htpflow.stages.model import Model
from htpflow.stages.numeric_checks import numeric_checks
from htpflow.stages.stage import Stage
from htpflow.toolchains import toolchain_for
from htpflow.toolchains.evidence import Io

# A raw file for each sample, by tensor name.
Tensors = dict[str, list[File]]


@dataclass(frozen=True, eq=False)
class Verification(Stage):
    """The samples go through the parts three times: in float, in the oracle, and as compiled.

    A subclass says only how the compiled form runs.
    """

    stage: ClassVar[str] = "verify"

    @property
    @abstractmethod
    def runner(self) -> str:
        """What runs the compiled model, for messages: "the emulator"."""

    @abstractmethod
    def execute(self, job: Job, part: str, inputs: Files, io: Io) -> Record:
        """Run one part. Inputs and outputs are native raw files, "<sample>/<index in io's list>.raw"."""

    def make(self, job: Job) -> Made:
        model = job.made(Model(self.pipeline, graph=self.graph))
        parts = {p: job.made(Convert(self.pipeline, graph=self.graph, part=p)) for p in self.pipeline.parts}
        io = _whole_io(model, list(parts.values()))
        samples = self._samples(job, named("model.onnx", model.files), io)
        count, native = samples.evidence["count"], within("native", samples.files)
        floats = _unpack(within("float", samples.files), io["inputs"], count)
        oracle, compiled = _unpack(native, io["inputs"], count), _unpack(native, io["inputs"], count)
        files: dict[str, File] = {}
        steps: dict[str, float] = {}
        for part, converted in parts.items():
            own = converted.evidence["io"]
            quantized = within("oracle", converted.kept)
            _advance(floats, own, count, partial(_on_cpu, job, model.files, "model.onnx"))
            ran = _advance(oracle, own, count, partial(_on_cpu, job, quantized, "model_encoded.onnx"))
            steps |= ran.evidence["steps"]
            ran = _advance(compiled, own, count, partial(self.execute, job, part))
            files[f"{part or self.stage}.log"] = ran.log
        results = {"float": floats, "oracle": oracle, "compiled": compiled}
        compared = self._compare(job, results, io, steps, samples.evidence)
        files |= {
            **compared.files,
            **under("inputs", native),
            "input_list.txt": samples.files["input_list.txt"],
        }
        return Made(files, {**compared.evidence, "samples": count, "seeded": self._data is None})

    def check(self, made: Made) -> Iterator[Check]:
        return numeric_checks(made.evidence, self.pipeline, self.runner)

    def causes(self, job: Job) -> Causes:
        inputs = self.graph.verify_inputs
        return data_causes(job, self.pipeline, inputs, "verify.inputs") if inputs else {}

    def figure(self, made: Made) -> str:
        outputs = made.evidence["outputs"].values()
        lsb = [output["max_lsb"] for output in outputs if output["max_lsb"] is not None]
        return f"{min(output['sqnr_db'] for output in outputs):.1f} dB" + (f", {max(lsb)} LSB" if lsb else "")

    @property
    def _data(self) -> Data | None:
        calibration = self.graph.calibration
        return self.graph.verify_inputs or (replace(calibration, limit=1) if calibration else None)

    def _samples(self, job: Job, model: Files, io: Io) -> Record:
        data = data_set(job, self.pipeline, self._data) if self._data else None
        return job.run(
            Action(
                "htpflow.encodings.verification:write_samples",
                inputs=data.files if data else model,
                params={
                    "data": data.params if data else None,
                    "inputs": job.made(Model(self.pipeline, graph=self.graph)).evidence["inputs"],
                    "entries": io["inputs"],
                },
                tools=versions("numpy", "pillow"),
                extras={"names": data.names if data else {}},
            )
        )

    def _compare(
        self,
        job: Job,
        results: Mapping[str, Tensors],
        io: Io,
        steps: Mapping[str, float],
        samples: Mapping[str, Any],
    ) -> Record:
        count = samples["count"]
        return job.run(
            Action(
                "htpflow.encodings.verification:compare",
                inputs={
                    f"{source}/{name}": file
                    for source, tensors in results.items()
                    for name, file in _pack(tensors, io["outputs"], count).items()
                },
                params={
                    "entries": io["outputs"],
                    "float_outputs": job.made(Model(self.pipeline, graph=self.graph)).evidence["outputs"],
                    "steps": steps,
                    "labels": samples["labels"] if self.graph.verify_inputs else [None] * count,
                },
                tools=versions("numpy"),
            )
        )


@dataclass(frozen=True, eq=False)
class Verify(Verification):
    """On the x86 emulator."""

    target: Target = field(kw_only=True)

    @property
    def runner(self) -> str:
        return "the emulator"

    def needs(self) -> list[Task]:
        return [Context(self.pipeline, target=self.target, part=part) for part in self.pipeline.parts]

    def execute(self, job: Job, part: str, inputs: Files, io: Io) -> Record:
        context = runnable_context(job, self.pipeline, self.target, self.graph, part)
        return toolchain_for(self.pipeline).emulate(job, context, inputs, io)


def verify_stages(pipeline: Pipeline) -> list[Verify]:
    return [
        Verify(pipeline, target=t, graph=graph) for t in pipeline.verify.targets for graph in pipeline.graphs
    ]


def _whole_io(model: Made, parts: Sequence[Made]) -> Io:
    """The compiled form of the model's own inputs and outputs, in whichever part they are."""

    def entries(end: str) -> list[Any]:
        compiled = {entry["name"]: entry for part in parts for entry in part.evidence["io"][end]}
        return [compiled[each["name"]] for each in model.evidence[end] if each["name"] in compiled]

    return Io(inputs=entries("inputs"), outputs=entries("outputs"))


def _on_cpu(job: Job, files: Files, name: str, raw: Files, io: Io) -> Record:
    model = named(name, files)
    names = {
        "inputs": [each["name"] for each in io["inputs"]],
        "outputs": [each["name"] for each in io["outputs"]],
    }
    return job.run(
        Action(
            "htpflow.graph.raw_run:run_raw",
            inputs={**model, **under("inputs", raw)},
            params={"model": name, **names},
            tools=versions("numpy", "onnxruntime"),
            memory_bytes=5 * total_size(model),
        )
    )


def _advance(tensors: Tensors, io: Io, count: int, run: Callable[[Files, Io], Record]) -> Record:
    """Run one part on the tensors so far, and add its outputs to them."""
    record = run(_pack(tensors, io["inputs"], count), io)
    tensors |= _unpack(record.files, io["outputs"], count)
    return record


def _pack(tensors: Tensors, entries: Sequence[Mapping[str, Any]], count: int) -> dict[str, File]:
    return {
        f"{n}/{index}.raw": tensors[each["name"]][n]
        for n in range(count)
        for index, each in enumerate(entries)
    }


def _unpack(files: Files, entries: Sequence[Mapping[str, Any]], count: int) -> Tensors:
    return {
        each["name"]: [files[f"{n}/{index}.raw"] for n in range(count)] for index, each in enumerate(entries)
    }
