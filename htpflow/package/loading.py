"""Whether ONNX Runtime loads a package's wrappers: tried on the emulator wherever x86 can."""

import shutil
from collections.abc import Sequence
from pathlib import Path

from htpflow.engine.action import Action
from htpflow.engine.identity import versions
from htpflow.engine.task import Job
from htpflow.errors import ToolError
from htpflow.package.graphs import Choice, ShippedGraph
from htpflow.toolchains.embedded.wheel import compiler_problem, compiler_version

# From an FCB, the emulator takes this SoC's context or none.
_EMULATED_SOC = "SM8350"


def try_wrappers(job: Job, choice: Choice, graphs: Sequence[ShippedGraph], wrappers: dict[str, bytes]) -> str:
    """Says what was tried. Raises ToolError for a wrapper that should load here and does not."""
    if obstacle := _obstacle(choice):
        return f"The wrappers were not loaded, because {obstacle}. Load them on a device before you ship."
    for graph in graphs:
        artifact = graph.artifact
        job.run(
            Action(
                f"{__name__}:load",
                inputs={graph.wrapper: job.put(wrappers[graph.wrapper]), artifact.name: artifact.file},
                params={"wrapper": graph.wrapper, "artifact": artifact.name},
                tools=versions("onnxruntime") | compiler_version(),
                memory_bytes=3 * artifact.file.size,
                needs=("toolchain:embedded",),
            )
        )
    which = f", with the FCB's {_EMULATED_SOC} context" * choice.fcb
    return f"ONNX Runtime loaded each wrapper on the x86 emulator{which}."


def _obstacle(choice: Choice) -> str | None:
    pipeline = choice.pipeline
    if len(pipeline.graphs) > 1 or (choice.fcb and pipeline.bundle and pipeline.bundle.weight_sharing):
        return "x86 cannot load shared weights"
    if choice.fcb and all(target.soc.name != _EMULATED_SOC for target in choice.targets):
        return f"x86 can load only the {_EMULATED_SOC} context of an FCB"
    if pipeline.toolchain != "embedded":
        return "the SDK's contexts need the SDK's own runtime"
    return "this machine has no HTP emulator" if compiler_problem() else None


def load(wrapper: str, artifact: str) -> None:
    import onnxruntime as ort

    from htpflow.toolchains.embedded.provider import use_provider

    # Inputs are links into the store, and ONNX Runtime wants the artifact in the wrapper's real folder.
    for name in (wrapper, artifact):
        shutil.copyfile(name, Path("scratch", name))
    options = ort.SessionOptions()
    use_provider(options, {})
    try:
        ort.InferenceSession(Path("scratch", wrapper), options, enable_fallback=False)
    except Exception as error:  # ONNX Runtime's exceptions share no base class.
        raise ToolError(f"ONNX Runtime does not load {wrapper}, so nothing was packaged: {error}") from None
