"""The Action that takes verify's runs through the CPU step after HTP, to the model's own outputs."""

import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from numpy.lib import format as npy

from htpflow.accuracy.evidence import WholeOutput
from htpflow.accuracy.samples import real, stored
from htpflow.data.cpu_steps import CpuStepRunner
from htpflow.data.samples import Input
from htpflow.model.evidence import CPU_AFTER
from htpflow.model.sqnr import Powers, powers
from htpflow.model.tensors import Array
from htpflow.quantization.graph_io import IoEntry, from_native


def finish(
    entries: Sequence[IoEntry],
    float_outputs: Sequence[Input],
    quantized_io: Mapping[str, Sequence[float]],
    carried: Sequence[str],
    outputs: Sequence[str],
    count: int,
) -> dict[str, WholeOutput]:
    """Reads what `compare` does, and "carried/<sample>/<index in carried>.npy". Writes outputs.npz."""
    step = CpuStepRunner(Path(CPU_AFTER)) if Path(CPU_AFTER).exists() else None
    declared = {each["name"]: each for each in float_outputs}

    def run(source: str, number: int) -> list[Array]:
        tensors = {name: np.load(f"carried/{number}/{index}.npy") for index, name in enumerate(carried)}
        for index, entry in enumerate(entries):
            name, path = entry["name"], Path(source, str(number), f"{index}.raw")
            dtype, shape = declared[name]["dtype"], declared[name]["shape"]
            if source == "float":
                tensors[name] = np.fromfile(path, dtype).reshape(shape)
            else:
                values = from_native(np.fromfile(path, entry["dtype"]), entry)
                tensors[name] = stored(values, quantized_io.get(name), dtype).reshape(shape)
        tensors = step(tensors, f"the {source} model's outputs") if step else tensors
        return [real(tensors[name], quantized_io.get(name)) for name in outputs]

    runs = [(run("float", number), run("compiled", number)) for number in range(count)]
    figures = {}
    with zipfile.ZipFile("outputs.npz", "w") as archive:
        for index, name in enumerate(outputs):
            pairs = [(exact[index], compiled[index]) for exact, compiled in runs]
            alike = all(exact.shape == compiled.shape for exact, compiled in pairs)
            error = sum((powers(*pair) for pair in pairs), Powers()) if alike else None
            shapes = [[list(each.shape) for each in pair] for pair in pairs]
            figures[name] = WholeOutput(sqnr_db=error.db if error else None, shapes=shapes)
            with archive.open(zipfile.ZipInfo(f"{name}.npy"), "w", force_zip64=True) as member:
                npy.write_array(member, _stacked([compiled for _, compiled in pairs]))
    return figures


def _stacked(arrays: Sequence[Array]) -> Array:
    """Samples of different shapes are padded to the largest: floats with NaN, and integers with -1."""
    shape, dtype = np.max([each.shape for each in arrays], axis=0).astype(int), arrays[0].dtype
    result = np.full((len(arrays), *shape), {"f": np.nan, "i": -1}.get(dtype.kind, 0), dtype)
    for number, array in enumerate(arrays):
        result[number, ...][tuple(slice(size) for size in array.shape)] = array
    return result
