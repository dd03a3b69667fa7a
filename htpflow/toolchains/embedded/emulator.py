"""The Actions that load and run contexts on the x86 emulator."""

import ctypes
import math
from collections.abc import Mapping, Sequence
from pathlib import Path

from htpflow.errors import InputError
from htpflow.toolchains.artifacts.container import context_records, members
from htpflow.toolchains.embedded import abi
from htpflow.toolchains.embedded.htp import Htp, mapped
from htpflow.toolchains.embedded.library import QnnError
from htpflow.toolchains.embedded.system import System
from htpflow.toolchains.names import bound, dtype_of_code, item_bytes


class _Buffer:
    """The memory of one input or output, and its place in the declared list."""

    def __init__(self, tensor: abi.Tensor, index: int) -> None:
        size = math.prod(tensor.dims[: tensor.rank]) * item_bytes(dtype_of_code(tensor.dtype))
        self.index, self.data = index, ctypes.create_string_buffer(size)
        self.tensor = abi.Tensor.from_buffer_copy(tensor)
        self.tensor.memory_kind = 0
        self.tensor.data, self.tensor.data_bytes = ctypes.addressof(self.data), size

    def fill(self, data: bytes) -> None:
        if len(data) != len(self.data):
            name = self.tensor.name.decode()
            raise InputError(
                f"Input {name} has {len(data):,} bytes, but the context takes {len(self.data):,}."
            )
        self.data.raw = data


class LoadedGraph:
    """A context's one graph. `inputs` and `outputs` are the declared names, in the order of `run`."""

    def __init__(self, path: Path, inputs: Sequence[str], outputs: Sequence[str]) -> None:
        self._binary, self._system, self._htp = mapped(path), System(), Htp()
        info = self._system.binary_info(self._binary)
        if info.graph_count != 1:
            raise InputError(
                "A context whose graphs share weights cannot run on x86. Run one graph's own context."
            )
        described = info.graphs[0]
        self._graph = self._htp.graph(self._htp.load(self._binary, info.soc_id), described.name.decode())
        self._inputs = _bind(inputs, described.inputs[: described.input_count])
        self._outputs = _bind(outputs, described.outputs[: described.output_count])

    def run(self, inputs: Sequence[bytes]) -> list[bytes]:
        for buffer in self._inputs:
            buffer.fill(inputs[buffer.index])
        self._htp.execute(self._graph, [b.tensor for b in self._inputs], [b.tensor for b in self._outputs])
        return [buffer.data.raw for buffer in sorted(self._outputs, key=lambda buffer: buffer.index)]


def run_context(samples: Sequence[str], inputs: Sequence[str], outputs: Sequence[str]) -> None:
    """Action: from inputs/<sample>/<index>.raw to <sample>/<index>.raw."""
    graph = LoadedGraph(Path("context.bin"), inputs, outputs)
    for sample in samples:
        given = [Path("inputs", sample, f"{index}.raw").read_bytes() for index in range(len(inputs))]
        Path(sample).mkdir()
        for index, data in enumerate(graph.run(given)):
            Path(sample, f"{index}.raw").write_bytes(data)


def load_contexts(socs: Mapping[str, str]) -> dict[str, dict[str, str | None]]:
    """Action: load each context of bundle.dlc. From a whole FCB the emulator would pick only v68."""
    bundle, htp = Path("bundle.dlc"), Htp()
    places = members(bundle)
    errors: dict[str, str | None] = {}
    for name, context in context_records(bundle).items():
        try:
            htp.free(htp.load(mapped(bundle, *places[name]), context["soc_id"]))
            errors[socs[str(context["soc_id"])]] = None
        except QnnError as error:
            errors[socs[str(context["soc_id"])]] = str(error)
    return {"load_errors": errors}


def _bind(declared: Sequence[str], tensors: Sequence[abi.Tensor]) -> list[_Buffer]:
    """Match declared tensors to the context's. An input that the graph never reads is not in the context."""
    indexes = bound(declared, [tensor.name.decode() for tensor in tensors])
    return [_Buffer(tensor, index) for tensor, index in zip(tensors, indexes.values(), strict=True)]
