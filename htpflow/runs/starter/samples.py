"""Finds the samples that lie beside a model, and the dims that they have."""

import glob
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar

from htpflow.checks import Check
from htpflow.data import layout
from htpflow.data.dims import FittedDims
from htpflow.engine.action import Action
from htpflow.engine.identity import versions
from htpflow.engine.task import Job, Made
from htpflow.model.outline import OpenInput
from htpflow.spec.pipeline import Data
from htpflow.stages.inputs.data import data_set
from htpflow.stages.stage import Stage

_ONNX_TEST_DATA = "test_data_set_*"
# Best first. {model} is the model's name without its suffix.
CALIBRATION_NAMES = (
    *("calib*.npz", "{model}*calib*", "*[cC]alib*", "{model}.np[yz]", "input_list*", "samples*", "images"),
    *("inputs*", "data", _ONNX_TEST_DATA),
)
VERIFY_NAMES = ("verify*", "{model}*verify*", "val", "val[!u]*", "test.np[yz]")


def candidates(model: Path, names: Sequence[str]) -> Iterator[Path]:
    """The files and folders beside the model that have one of these names, and may hold samples."""
    found = (
        model.parent / name if name == _ONNX_TEST_DATA else path
        for name in names
        for path in sorted(model.parent.glob(name.format(model=glob.escape(model.stem))))
        if not layout.is_hidden(path.name)
        and (path.is_dir() or layout.kind_of(path.name) or layout.is_input_list(path.name))
    )
    return iter(dict.fromkeys(found))


@dataclass(frozen=True, eq=False)
class FitDims(Stage[FittedDims]):
    """Reads the first sample of `data`, and raises unless it fits. It has no folder and no gate."""

    stage: ClassVar[str] = "dims"

    data: Data = field(kw_only=True)
    inputs: Sequence[OpenInput] = field(kw_only=True)
    known: Mapping[str, int] = field(kw_only=True)

    def make(self, job: Job) -> Made[FittedDims]:
        data = data_set(job, self.pipeline, self.data)
        action = Action(
            "htpflow.data.dims:fit_dims",
            inputs=data.files,
            params={"data": data.params, "inputs": list(self.inputs), "known": dict(self.known)},
            tools=versions("numpy", "pillow"),
            extras={"names": data.names},
        )
        return Made(evidence=job.run(action).evidence)

    def check(self, made: Made[FittedDims]) -> tuple[Check, ...]:
        return ()
