"""The verify stage's Actions: samples to raw inputs, and raw outputs to figures."""

import math
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib import format as npy

from htpflow.encodings.io import IoEntry, from_native, to_native
from htpflow.encodings.samples import Input, Sample, read_samples
from htpflow.graph.proto import read_model
from htpflow.graph.runtime import seeded_inputs
from htpflow.graph.tensors import Array

# JSON has no infinity. These stand for no error at all, and for no signal or a result that is not finite.
_BEST_DB, _WORST_DB = 200.0, -200.0


def write_samples(
    data: Mapping[str, Any] | None, names: Mapping[str, str], inputs: list[Input], entries: list[IoEntry]
) -> dict[str, Any]:
    """Each sample for the float model and in the compiled form, and the list that qnn-net-run reads."""
    labels, lines = [], []
    # qnn-net-run splits a line at spaces. Without names it binds by position.
    by_name = not any(len(entry["name"].split()) > 1 for entry in entries)
    for number, sample in enumerate(read_samples(data, names, inputs) if data else [_seeded(entries)]):
        items = []
        for index, entry in enumerate(entries):
            array, name = sample.arrays[entry["name"]], f"{number}/{index}.raw"
            _write(Path("float", name), array)
            _write(Path("native", name), to_native(array, entry))
            items.append(f"{entry['name']}:=inputs/{name}" if by_name else f"inputs/{name}")
        labels.append(sample.label)
        lines.append(" ".join(items) + "\n")
    Path("input_list.txt").write_bytes("".join(lines).encode())
    return {"count": len(labels), "labels": labels}


def compare(
    entries: list[IoEntry], float_outputs: list[Input], steps: Mapping[str, float], labels: list[int | None]
) -> dict[str, Any]:
    """Writes outputs.npz: the compiled model's outputs as real values, with samples along a new first axis."""
    declared = {each["name"]: each for each in float_outputs}
    outputs = [_Output(i, entry, declared[entry["name"]], len(labels)) for i, entry in enumerate(entries)]
    with zipfile.ZipFile("outputs.npz", "w") as archive:
        for output in outputs:
            output.save(archive)
    figures = {
        output.name: output.figures(output.entry["scale"] or steps.get(output.name)) for output in outputs
    }
    return {"outputs": figures, "accuracy": _accuracy(outputs[0], labels)}


def _seeded(entries: Sequence[IoEntry]) -> Sample:
    arrays, random = seeded_inputs(read_model(Path("model.onnx"))), np.random.default_rng(0)
    for entry in entries:
        if entry["scale"] is not None and arrays[entry["name"]].dtype.kind == "f":
            limits = np.iinfo(entry["dtype"])
            native = random.integers(limits.min, limits.max, entry["shape"], entry["dtype"], endpoint=True)
            arrays[entry["name"]] = from_native(native, entry).astype(arrays[entry["name"]].dtype)
    return Sample(arrays, "a seeded sample")


def _write(path: Path, array: Array) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    array.tofile(path)


@dataclass(frozen=True)
class _Output:
    """One output, read a sample at a time from each of the three runs."""

    index: int
    entry: IoEntry
    declared: Input
    count: int

    @property
    def name(self) -> str:
        return str(self.entry["name"])

    def values(self, run: str) -> Iterator[Array]:
        for number in range(self.count):
            path = Path(run, str(number), f"{self.index}.raw")
            if run != "float":
                yield from_native(np.fromfile(path, self.entry["dtype"]), self.entry)
                continue
            values = np.fromfile(path, self.declared["dtype"]).reshape(self.declared["shape"])
            if (
                self.entry["scale"] is not None and values.dtype.kind != "f"
            ):  # The source's output is quantized.
                values = from_native(to_native(values, self.entry), self.entry)
            yield values

    def figures(self, step: float | None) -> dict[str, Any]:
        signal = noise = oracle_noise = gap = shuffled_noise = 0.0
        constant = True
        varies = False
        for runs in zip(*map(self.values, ("float", "oracle", "compiled")), strict=True):
            exact, oracle, compiled = (values.astype(np.float64) for values in runs)
            with np.errstate(invalid="ignore", over="ignore"):
                signal += np.square(exact).sum()
                noise += np.square(exact - compiled).sum()
                oracle_noise += np.square(exact - oracle).sum()
                shuffled_noise += np.square(np.sort(exact, None) - np.sort(compiled, None)).sum()
                gap = max(gap, np.nan_to_num(np.abs(oracle - compiled)).max(initial=0))
            constant &= bool((compiled == compiled.flat[0]).all())
            varies |= bool((exact != exact.flat[0]).any())
        return {
            "sqnr_db": _decibels(signal, noise),
            "oracle_sqnr_db": _decibels(signal, oracle_noise),
            "sorted_sqnr_db": _decibels(signal, shuffled_noise),
            "max_lsb": round(gap / step) if step else None,
            "collapsed": constant and varies,
        }

    def save(self, archive: zipfile.ZipFile) -> None:
        first = next(self.values("compiled"))
        header = {"descr": first.dtype.str, "fortran_order": False, "shape": (self.count, *first.shape)}
        with archive.open(zipfile.ZipInfo(f"{self.name}.npy"), "w", force_zip64=True) as member:
            npy.write_array_header_1_0(member, header)
            for values in self.values("compiled"):
                member.write(values.tobytes())


def _decibels(signal: float, noise: float) -> float:
    if noise == 0:
        return _BEST_DB
    if not (signal > 0 and math.isfinite(signal) and math.isfinite(noise)):
        return _WORST_DB
    return round(min(max(10 * math.log10(signal / noise), _WORST_DB), _BEST_DB), 2)


def _accuracy(output: _Output, labels: Sequence[int | None]) -> dict[str, Any] | None:
    """Top-1 and top-5, for labelled samples and an output that is one score for each class."""
    shape = output.declared["shape"]
    if None in labels or max(shape, default=1) != math.prod(shape):
        return None

    def top(run: str) -> dict[str, float]:
        # A stable sort settles ties between quantized scores as argmax does.
        orders = (np.argsort(-scores.astype(np.float64), None, "stable") for scores in output.values(run))
        bests = [order[:5].tolist() for order in orders]
        hits = [(label == best[0], label in best) for label, best in zip(labels, bests, strict=True)]
        return {
            "top1": sum(hit[0] for hit in hits) / len(hits),
            "top5": sum(hit[1] for hit in hits) / len(hits),
        }

    return {"samples": len(labels), "float": top("float"), "emulator": top("compiled")}
