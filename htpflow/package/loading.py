"""`htpflow.load`: a package or a build folder as a function, run on the x86 emulator."""

import logging
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from htpflow.accuracy.samples import real, stored
from htpflow.data.cpu_steps import CpuStepRunner
from htpflow.engine.cache.store import FORMAT
from htpflow.engine.digests import digest_file
from htpflow.engine.outputs import MANIFEST
from htpflow.engine.store import default_root
from htpflow.errors import InputError, did_you_mean
from htpflow.model.evidence import CPU_AFTER, CPU_BEFORE, Port
from htpflow.quantization.graph_io import from_native, to_native
from htpflow.runs.manifest import document
from htpflow.spec.socs import find_soc
from htpflow.stages.inputs.chain import CHAIN, Chain, ChainPart
from htpflow.text import listing, read_json
from htpflow.toolchains.emulation import emulated

Arrays = dict[str, NDArray[Any]]


class CompiledModel:
    """A built model. Call it with a dict of real values by input name, and get its outputs the same way.

    Attributes:
        inputs: The shape of each input, by name.
        outputs: The names of the outputs.
        soc: The SoC whose context runs.
        unshared_twin: Whether that context is not the one that ships, since x86 cannot run shared weights.
    """

    def __init__(self, folder: Path, chain: Chain, *, ships_fcb: bool = False) -> None:
        self._chain = chain
        self.inputs = {each["name"]: tuple(each["shape"] or ()) for each in chain["inputs"]}
        self.outputs = [each["name"] for each in chain["outputs"]]
        self.soc = chain["soc"]
        own = [_in_folder(folder, part) for part in chain["parts"]]
        self.unshared_twin = ships_fcb or None in own
        paths = [path or _in_store(folder, part) for path, part in zip(own, chain["parts"], strict=True)]
        self._parts = [
            (part["io"], emulated(path, part["io"])) for path, part in zip(paths, chain["parts"], strict=True)
        ]
        self._steps = {name: CpuStepRunner(folder / path) for name, path in chain["cpu_steps"].items()}

    def __call__(self, inputs: Mapping[str, ArrayLike]) -> Arrays:
        quantized_io = self._chain["quantized_io"]
        tensors = self._on_cpu(CPU_BEFORE, self._checked(inputs))
        native: dict[str, bytes] = {}
        declared = {each["name"]: each for each in self._chain["htp_outputs"]}
        for io, run in self._parts:
            for entry in (each for each in io["inputs"] if each["name"] not in native):
                values = real(tensors[entry["name"]], quantized_io.get(entry["name"]))
                native[entry["name"]] = to_native(values, entry).tobytes()
            for entry, data in zip(
                io["outputs"], run([native[each["name"]] for each in io["inputs"]]), strict=True
            ):
                native[name := entry["name"]] = data
                if port := declared.get(name):
                    values = from_native(np.frombuffer(data, entry["dtype"]), entry)
                    tensors[name] = stored(values, quantized_io.get(name), port["dtype"])
        tensors = self._on_cpu(CPU_AFTER, tensors)
        return {name: real(tensors[name], quantized_io.get(name)) for name in self.outputs}

    def __repr__(self) -> str:
        twin = ", the unshared twin of what ships" if self.unshared_twin else ""
        return (
            f"<{self.soc} context on the emulator{twin}: {listing(self.inputs)} -> {listing(self.outputs)}>"
        )

    def _on_cpu(self, step: str, tensors: Arrays) -> Arrays:
        return self._steps[step](tensors, "these inputs") if step in self._steps else tensors

    def _checked(self, inputs: Mapping[str, ArrayLike]) -> Arrays:
        if not isinstance(inputs, Mapping):
            raise InputError(f"Call the model with a dict, by input name: {listing(self.inputs)}.")
        for name in inputs.keys() - self.inputs.keys():
            hint = did_you_mean(str(name), self.inputs) or f" It has {listing(self.inputs)}."
            raise InputError(f"The model has no input named {name!r}.{hint}")
        if missing := [name for name in self.inputs if name not in inputs]:
            raise InputError(f"No value was given for the input {listing(missing)}. Give one for each.")
        return {each["name"]: self._as_declared(inputs[each["name"]], each) for each in self._chain["inputs"]}

    def _as_declared(self, given: ArrayLike, port: Port) -> NDArray[Any]:
        name, values = port["name"], np.asarray(given)
        if values.shape != self.inputs[name]:
            raise InputError(
                f"{name} has shape {list(values.shape)}, but the model was built for {port['shape']}."
            )
        quantization = self._chain["quantized_io"].get(name) if values.dtype.kind == "f" else None
        result = stored(values, quantization, port["dtype"])
        if not (quantization or result.dtype.kind == "f" or np.array_equal(result, values)):
            raise InputError(f"{name} holds values that its type, {port['dtype']}, cannot.")
        return result


def load(path: str | os.PathLike[str], *, soc: str | None = None, graph: str | None = None) -> CompiledModel:
    """Load a package, or a pipeline's folder in build/, to run on the x86 emulator.

    Args:
        soc: Whose context to run, among those that were verified. Default: the first by name.
        graph: Which graph, for a spec that has several.
    """
    folder = Path(path)
    chains, ships_fcb = _read_chains(folder)
    if not chains:
        raise InputError(
            f"{folder} holds no model that was verified on the emulator. Name a package or build/<pipeline>, "
            "from `htpflow package` or `htpflow run` of this release."
        )
    chains = _chosen(chains, "soc", find_soc(soc).name if soc else chains[0]["soc"])
    if graph is None and len(chains) > 1:
        raise InputError(
            f"{folder} has several graphs. Give graph= one of {listing(c['graph'] for c in chains)}."
        )
    [chain] = chains if graph is None else _chosen(chains, "graph", graph)
    model = CompiledModel(folder, chain, ships_fcb=ships_fcb)
    if model.unshared_twin:
        message = "%s: x86 cannot run shared weights or an FCB, so this runs the unshared twin for %s."
        logging.getLogger("htpflow").warning(message, folder, model.soc)
    return model


def _read_chains(folder: Path) -> tuple[list[Chain], bool]:
    """The chains of a package or a build folder, and whether it is a package that ships an FCB."""
    if (folder / MANIFEST).is_file():
        with document(folder / MANIFEST, "Build or package the model again.") as manifest:
            if package := manifest.get("package"):
                return package.get("chains", []), bool(package["fcb"])
    return [read_json(each) for each in sorted(folder.glob(f"verify/**/{CHAIN}"))], False


def _chosen(chains: Sequence[Chain], key: str, wanted: str) -> list[Chain]:
    offered = [chain["soc"] if key == "soc" else chain["graph"] for chain in chains]
    if wanted not in offered:
        names = listing(filter(None, dict.fromkeys(offered))) or "one graph, which has no name"
        raise InputError(f"{key}={wanted!r} was not verified in this build. It has {names}.")
    return [chain for chain, name in zip(chains, offered, strict=True) if name == wanted]


def _in_folder(folder: Path, part: ChainPart) -> Path | None:
    return _matching(folder.rglob("*context.bin"), part)


def _in_store(folder: Path, part: ChainPart) -> Path:
    """Find an unshared twin.

    Packages do not hold one, so look in the usual store and in those above the package.
    """
    roots = (default_root(), *(parent / ".htpflow" for parent in folder.resolve().parents))
    if found := _matching((root / FORMAT / "blobs" / part["context"] for root in roots), part):
        return found
    raise InputError(
        f"{folder} holds no intact context that x86 can run, and its unshared twin is not in {roots[0]}. Run "
        "`htpflow run` on its spec in this folder, or for one graph, ship a context with `package --soc`."
    )


def _matching(paths: Iterable[Path], part: ChainPart) -> Path | None:
    sized = (path for path in paths if path.is_file() and path.stat().st_size == part["size"])
    return next((path for path in sized if digest_file(path) == part["context"]), None)
