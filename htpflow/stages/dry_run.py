"""`run --dry-run`: the commands that a pipeline gives to the SDK and to devices. Nothing runs."""

import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from htpflow.engine.task import Task, with_needs
from htpflow.errors import InputError
from htpflow.spec.pipeline import Pipeline, Target
from htpflow.stages.bundle import Bundle
from htpflow.stages.context import Context
from htpflow.stages.convert import Convert
from htpflow.stages.device.profile import DeviceProfile
from htpflow.stages.device.runtime import device_run
from htpflow.stages.device.verify import DeviceVerify
from htpflow.stages.model import Model
from htpflow.stages.plan import final_stages
from htpflow.stages.profile import HostProfile
from htpflow.stages.quantize import Quantize
from htpflow.stages.stage import Stage
from htpflow.stages.verify import Verify
from htpflow.toolchains.names import graph_name, qnn_name
from htpflow.toolchains.sdk import commands
from htpflow.toolchains.sdk.commands import Edge
from htpflow.toolchains.sdk.installation import Installation, sdk_for
from htpflow.toolchains.sdk.invocation import Invocation

_NO_SDK = Installation(Path("QAIRT_SDK_ROOT"), "", "")
_UNKNOWN_EDGES = ([Edge("INPUT")], [Edge("OUTPUT")])


def dry_run(pipeline: Pipeline) -> list[tuple[str, list[str]]]:
    """Each task that runs a command, with its lines of shell. Each works in a new folder of its own."""
    try:
        script = _Script(pipeline, sdk_for(pipeline))
    except InputError:
        script = _Script(pipeline, _NO_SDK)
    tasks = with_needs(final_stages(pipeline)).values()
    return [(task.name, lines) for task in tasks if (lines := list(script.lines(task)))]


@dataclass(frozen=True)
class _Script:
    pipeline: Pipeline
    sdk: Installation

    def lines(self, task: Task) -> Iterator[str]:
        if self.pipeline.toolchain == "sdk" and not self.pipeline.command:
            if isinstance(task, Convert) and self._edges(task) is _UNKNOWN_EDGES:
                yield "# INPUT and OUTPUT stand for the names in a model that is not made yet."
            for call in self._toolchain_calls(task):
                yield from call.lines(self.sdk)
        if isinstance(task, DeviceVerify):
            call = commands.run(task.artifact, self._inputs(task), 1, self._place(task))
            for target in self.pipeline.targets:
                yield f"# If the device is a {target.soc.name}:"
                for part in self.pipeline.parts:
                    yield from device_run(task, part, target.soc, call).lines(self.sdk)
        elif isinstance(task, DeviceProfile) and self.pipeline.command:
            yield shlex.join(("adb", "shell", str(task.shell_command(self.pipeline.command))))
        elif isinstance(task, DeviceProfile):
            place = self._place(task) if task.is_built else (0, 1)
            yield from task.traced_run(self._inputs(task), place).lines(self.sdk)
            yield from (*commands.view_trace().lines(self.sdk), *commands.view_timings().lines(self.sdk))

    def _toolchain_calls(self, task: Task) -> Sequence[Invocation]:
        pipeline, graphs = self.pipeline, [graph_name(graph) for graph in self.pipeline.graphs]
        match task:
            case Convert():
                return [commands.convert(graph_name(task.graph), *self._edges(task))]
            case Quantize():
                return [commands.quantize(pipeline)]
            case Context():
                return _compile(graphs, task.target)
            case Verify():
                twin = _compile([graph_name(task.graph)], task.target) if len(graphs) > 1 else []
                run = commands.run(commands.CONTEXT, self._inputs(task), 1)
                return [*twin, commands.describe_context(), run] * len(pipeline.parts)
            case Bundle() if pipeline.bundle:
                return [commands.bundle(graphs, pipeline.targets, pipeline.bundle.weight_sharing)]
            case HostProfile() if task.entry.route == "hextimate":
                return [commands.estimate([graph_name(task.graph)], task.target), commands.view_trace()]
            case HostProfile() | DeviceProfile() if (
                task.entry.prepare == "offline" and task.target not in pipeline.targets
            ):
                return _compile([graph_name(task.graph)], task.target)
        return ()

    def _place(self, stage: Stage) -> tuple[int, int]:
        return self.pipeline.graphs.index(stage.graph), len(self.pipeline.graphs)

    def _inputs(self, stage: Stage) -> dict[str, int]:
        """Only the embedded toolchain's contexts keep names as the model spells them."""
        online = isinstance(stage, DeviceProfile) and stage.entry.prepare == "online"
        spelt = qnn_name if online or self.pipeline.toolchain == "sdk" else str
        return {spelt(edge.name): index for index, edge in enumerate(self._edges(stage)[0])}

    def _edges(self, stage: Stage) -> tuple[list[Edge], list[Edge]]:
        """From the user's file, or else from the model stage's result if that is built."""
        from htpflow.model.proto import pb, read_model

        pipeline, model = self.pipeline, Model(self.pipeline, graph=stage.graph)
        source = [pipeline.resolve(pipeline.model.path)] if isinstance(pipeline.model.path, str) else []
        path = next(
            filter(Path.is_file, (*source, Path("build", model.group, model.folder, "model.onnx"))), None
        )
        if path is None or pipeline.split:
            return _UNKNOWN_EDGES
        graph = read_model(path).graph
        constants = {tensor.name for tensor in graph.initializer}
        quantizes = pipeline.io.dtype == "native" and pipeline.encodings.precision != "fp16"

        def edge(value: pb.ValueInfoProto) -> Edge:
            kind = value.type.tensor_type
            real = kind.elem_type in (pb.TensorProto.FLOAT, pb.TensorProto.FLOAT16, pb.TensorProto.DOUBLE)
            turned = pipeline.io.layout == "channel_last" and len(kind.shape.dim) == 4
            return Edge(value.name, real and quantizes, real and turned)

        return [edge(value) for value in graph.input if value.name not in constants], [
            *map(edge, graph.output)
        ]


def _compile(graphs: Sequence[str], target: Target) -> list[Invocation]:
    return [commands.compile_context(graphs, target), commands.describe_context()]
