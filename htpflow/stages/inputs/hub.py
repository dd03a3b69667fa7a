"""Files on the Hugging Face Hub. The download's record pins its revision, so later runs use no network."""

from htpflow.engine.action import Action, File
from htpflow.engine.task import Job
from htpflow.spec.pipeline import HubFile

DOWNLOAD = "htpflow.stages.inputs.actions:download"


def hub_action(file: HubFile) -> Action:
    """Its evidence holds the `commit` that the revision resolved to."""
    params = {"repo": file.repo, "file": file.file, "revision": file.revision}
    return Action(DOWNLOAD, params=params)


def hub_file(job: Job, file: HubFile) -> File:
    return job.run(hub_action(file)).files["file"]
