"""The only code that knows a vendor's tool. Every run imports this module, so it stays light."""

from collections.abc import Sequence
from typing import ClassVar, Protocol

from htpflow.engine.action import File, Files, Record
from htpflow.engine.task import Job, Made
from htpflow.spec.pipeline import Pipeline, Target
from htpflow.toolchains.evidence import Io


class Toolchain(Protocol):
    """Each method runs Actions through `job`. The evidence's shapes are in `evidence`.

    A model that a tool refuses is no error: the evidence lists the refusals, and the artifact is absent.
    Each tool's log is among the files, as "<stage>.log". What one method returns in `kept` comes back to the
    later ones, inside `graph` or `graphs`. A graph's name is from `names.graph_name`.
    """

    # The passes that avoid the faults of its tools.
    workarounds: ClassVar[tuple[str, ...]]

    def convert(self, job: Job, model: Files, overrides: File, qdq: Files, io: Io, graph: str) -> Made:
        """The model with its encodings. Evidence: the lists `float_fallback` and `ignored_encodings`."""

    def quantize(self, job: Job, converted: Made, graph: str) -> Made:
        """model.dlc, from all that the convert stage made. Evidence: Quantized."""

    def compile(self, job: Job, graphs: Sequence[Made], target: Target) -> Made:
        """context.bin, op_mapping.json and each <graph>_schematic.bin. Evidence: Compiled.

        `graphs` are results of `quantize`. Several share their weights in the one context.
        """

    def bundle(
        self, job: Job, graphs: Sequence[Made], targets: Sequence[Target], weight_sharing: bool
    ) -> Made:
        """bundle.dlc, with one context of all `graphs` for each target. Evidence: Bundled."""

    def estimate(self, job: Job, graph: Made, target: Target) -> Made:
        """Hextimate's profile.json, profile.md and chrometrace.json. Evidence: Compiled."""

    def emulate(self, job: Job, context: File, inputs: Files, io: Io) -> Record:
        """Run a context of one graph on the x86 emulator.

        Inputs and outputs are native raw files, "<sample number>/<index in io's list>.raw". They are bound
        by the names in `io`, since a converter may reorder them.
        """


def toolchain_for(pipeline: Pipeline) -> Toolchain:
    if pipeline.toolchain == "sdk":
        from htpflow.toolchains.sdk import SdkToolchain

        return SdkToolchain(pipeline)

    from htpflow.toolchains.embedded import EmbeddedToolchain

    return EmbeddedToolchain()
