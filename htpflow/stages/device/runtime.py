"""What the stages that use a device share: the run that they ask of it, and the runtime that goes with it."""

from htpflow.devices.address import as_word
from htpflow.engine.task import Job
from htpflow.errors import SpecError
from htpflow.spec.pipeline import Pipeline
from htpflow.spec.socs import Soc
from htpflow.stages.stage import Stage
from htpflow.toolchains.evidence import ContextInfo, GraphInfo
from htpflow.toolchains.sdk.actions import SdkJob
from htpflow.toolchains.sdk.installation import sdk_for
from htpflow.toolchains.sdk.invocation import Invocation
from htpflow.toolchains.sdk.on_device import DeviceRun


def device_folder(pipeline: Pipeline) -> str:
    if not pipeline.devices.folder.startswith("/"):
        raise SpecError.at(pipeline.where("devices.folder"), "devices.folder must start with /.")
    return pipeline.devices.folder.rstrip("/")


def job_word(stage: Stage, part: str) -> str:
    """Each job has a folder of its own on the device, so that jobs do not push over each other."""
    words = (stage.pipeline.name, stage.stage, part)
    return as_word(":".join(filter(None, words)))


def device_run(stage: Stage, part: str, soc: Soc, invocation: Invocation) -> DeviceRun:
    return DeviceRun(invocation, soc, device_folder(stage.pipeline), job_word(stage, part))


def runtime_for(job: Job, pipeline: Pipeline, artifact: str, compiler: str) -> SdkJob:
    """qnn-net-run and the device's libraries come from the SDK, whichever toolchain built the artifact."""
    sdk = sdk_for(pipeline)
    sdk.require_able_to_load(artifact, compiler)
    return SdkJob(job, sdk)


def graph_in(context: ContextInfo, name: str) -> tuple[GraphInfo, tuple[int, int]]:
    """The graph, and its `place` for `commands.run`."""
    names = [graph["name"] for graph in context["graphs"]]
    return context["graphs"][names.index(name)], (names.index(name), len(names))
