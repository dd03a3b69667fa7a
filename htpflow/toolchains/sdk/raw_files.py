"""Which raw file of a qnn-net-run holds which tensor."""

import re
from collections.abc import Iterable, Mapping, Sequence

from htpflow.errors import ToolError
from htpflow.toolchains.evidence import Io, Tensor
from htpflow.toolchains.names import bound, names_of, size_bytes

_RESULT = re.compile(r"(?:.*?/)?Result_(\d+)/(.+)\.raw")


def count_samples(raw_files: Iterable[str]) -> int:
    return len({name.partition("/")[0] for name in raw_files})


def input_numbers(declared: Io, compiled: Io) -> dict[str, int]:
    """The number of each compiled input's file."""
    return bound(names_of(declared["inputs"]), names_of(compiled["inputs"]))


def expected_outputs(declared: Io, compiled: Io) -> list[Tensor]:
    """The declared outputs, under the names that the compiled graph has for them."""
    outputs = declared["outputs"]
    names = {index: name for name, index in bound(names_of(outputs), names_of(compiled["outputs"])).items()}
    return [{**tensor, "name": names.get(index, tensor["name"])} for index, tensor in enumerate(outputs)]


def locate_outputs(
    sizes: Mapping[str, int], outputs: Sequence[Tensor], samples: int, where: str
) -> dict[str, str]:
    """For each "<sample>/<output's index>.raw", the file in `sizes` that holds it."""
    exact = {(int(match[1]), match[2]): match[0] for match in map(_RESULT.fullmatch, sizes) if match}
    cleaned = {(sample, _cleaned(stem)): file for (sample, stem), file in exact.items()}
    spellings = [_cleaned(tensor["name"]) for tensor in outputs]
    located = {}
    for sample in range(samples):
        for index, tensor in enumerate(outputs):
            stems = (f"{tensor['name']}_native", tensor["name"])
            candidates = [exact.get((sample, stem)) for stem in stems]
            # Releases differ in how they escape a name that is not a valid file name. Never guess between two
            # tensors.
            if spellings.count(spellings[index]) == 1:
                candidates += [cleaned.get((sample, _cleaned(stem))) for stem in stems]
            file = next(filter(None, candidates), None)
            if file is None:
                raise ToolError(f"qnn-net-run {where} wrote no output {tensor['name']} for sample {sample}.")
            if sizes[file] != size_bytes(tensor):
                raise ToolError(
                    f"qnn-net-run {where} wrote {sizes[file]} bytes of output {tensor['name']}, "
                    f"not {size_bytes(tensor)}. Is the disk full?"
                )
            located[f"{sample}/{index}.raw"] = file
    return located


def _cleaned(name: str) -> str:
    return re.sub(r"[^A-Za-z0-9]", "_", name).lstrip("_")
