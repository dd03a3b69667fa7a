"""Runs samples through the steps that the spec puts on the CPU."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path

from htpflow.data.samples import Sample
from htpflow.errors import InputError
from htpflow.model.evidence import CPU_BEFORE
from htpflow.model.proto import read_model
from htpflow.model.runtime import failure_reason, open_session
from htpflow.model.tensors import Array


class CpuStepRunner:
    """Runs one CPU step on the tensors computed so far, and returns them with the step's outputs added."""

    def __init__(self, path: Path) -> None:
        model = read_model(path)
        self._name, self._inputs = path.name, [value.name for value in model.graph.input]
        self._outputs = [value.name for value in model.graph.output]
        try:
            self._session = open_session(model, path.parent)
        except Exception as error:  # ONNX Runtime's errors have no common base.
            raise InputError(f"ONNX Runtime does not load {self._name}: {failure_reason(error)}") from None

    def __call__(self, tensors: Mapping[str, Array], origin: str) -> dict[str, Array]:
        try:
            results = self._session.run(self._outputs, {name: tensors[name] for name in self._inputs})
        except Exception as error:
            raise InputError(f"{self._name} does not run on {origin}: {failure_reason(error)}") from None
        return {**tensors, **dict(zip(self._outputs, results, strict=True))}


def after_cpu_before(samples: Iterable[Sample]) -> Iterator[Sample]:
    """Add the outputs of cpu_before.onnx to each sample, if the Action has that file."""
    step = CpuStepRunner(Path(CPU_BEFORE)) if Path(CPU_BEFORE).exists() else None
    for sample in samples:
        yield replace(sample, arrays=step(sample.arrays, f"a sample of {sample.origin}")) if step else sample
