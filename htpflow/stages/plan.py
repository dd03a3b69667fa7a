"""A pipeline's tasks. They derive from the spec alone."""

from collections.abc import Iterator

from htpflow.spec.pipeline import Pipeline
from htpflow.stages.bundle import Bundle
from htpflow.stages.context import Context
from htpflow.stages.profile import profile_stages
from htpflow.stages.stage import Stage
from htpflow.stages.verify import verify_stages


def final_stages(pipeline: Pipeline) -> Iterator[Stage]:
    """The stages that the spec asks for. The others follow from their needs."""
    if not pipeline.command:
        for target in pipeline.targets:
            yield from (Context(pipeline, target=target, part=part) for part in pipeline.parts)
        yield from verify_stages(pipeline)
        if pipeline.bundle:
            yield from (Bundle(pipeline, part=part) for part in pipeline.parts)
    if pipeline.verify.devices:
        # Imported here, so that an idle run of any other spec does not pay for the SDK's modules.
        from htpflow.stages.device.verify import device_verify_stages

        yield from device_verify_stages(pipeline)
    yield from profile_stages(pipeline)
