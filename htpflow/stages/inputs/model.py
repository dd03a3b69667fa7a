"""Where a pipeline's model comes from: a path, a hub or a generator script. All are hashed inputs."""

import posixpath
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from htpflow.engine.action import File, Files, within
from htpflow.engine.digests import digest_bytes
from htpflow.engine.task import Cause, Causes, Job
from htpflow.errors import InputError
from htpflow.spec.pipeline import HubFile, Pipeline
from htpflow.stages.inputs.hub import hub_action, hub_file
from htpflow.stages.inputs.script import local_inputs, script_action
from htpflow.text import listing

if TYPE_CHECKING:
    from htpflow.model.outline import Outline

MODEL = "model.onnx"


@dataclass(frozen=True)
class Source:
    """`files` holds model.onnx, and each external weight file under the name that the model gives it."""

    files: Files
    label: str
    log: File | None = None


def model_source(job: Job, pipeline: Pipeline) -> Source:
    path = pipeline.model.path
    if isinstance(path, HubFile):
        download = job.run(hub_action(path))

        def on_hub(name: str) -> File:
            """From the model's own commit, since a branch may have moved."""
            file = posixpath.join(posixpath.dirname(path.file), name)
            return hub_file(job, replace(path, file=file, revision=download.evidence["commit"]))

        return _with_weights(job, download.files["file"], f"{path.repo}/{path.file}", on_hub)
    if path:
        local = pipeline.resolve(path)
        return _with_weights(job, job.source(local), str(local), lambda name: job.source(local.parent / name))
    record = job.run(script_action(job, pipeline))
    made = within("made", record.files)

    def written(name: str) -> File:
        if name not in made:
            raise InputError(
                f"{pipeline.model.script} did not write {name} in its working directory. "
                f"It wrote {listing(made) or 'nothing'}."
            )
        return made[name]

    models = [name for name in made if name.endswith(".onnx") and "/" not in name]
    name = models[0] if len(models) == 1 else MODEL
    source = _with_weights(job, written(name), f"{name} (from {pipeline.model.script})", written)
    return replace(source, log=record.log)


def generated(job: Job, pipeline: Pipeline) -> Files:
    """All that the generator script wrote."""
    return within("made", job.run(script_action(job, pipeline)).files) if pipeline.model.script else {}


def model_causes(job: Job, pipeline: Pipeline) -> Causes:
    model = pipeline.model
    hub = [each for each in (model.path, *model.inputs) if isinstance(each, HubFile)]
    causes = {f"{each.repo}/{each.file} revision": Cause(each.revision) for each in hub}
    if model.script:
        causes |= {
            name: Cause(file.digest, shown=False) for name, file in local_inputs(job, pipeline).items()
        }
        causes["model.args"] = Cause(list(model.args))
    elif isinstance(model.path, str):
        structure, weights = _digests(job, model_source(job, pipeline))
        causes[f"the graph of {Path(model.path).name}"] = Cause(structure, shown=False)
        causes |= {f"weights of {name}": Cause(digest, shown=False) for name, digest in weights.items()}
    return causes


def weight_names(job: Job, pipeline: Pipeline) -> set[str]:
    source = model_source(job, pipeline)
    outline = _outline(job, source.files[MODEL], source.label)
    return set(outline["weights"]).union(*outline["external"].values())


def _with_weights(job: Job, model: File, label: str, beside: Callable[[str], File]) -> Source:
    files = {MODEL: model}
    for location in _outline(job, model, label)["external"]:
        name = posixpath.normpath(location)
        if name.startswith(("/", "../")) or name == MODEL:
            raise InputError(
                f"{label} keeps weights at {location}. Export it with its weights in a file beside it."
            )
        try:
            files[name] = beside(name)
        except InputError as error:
            raise InputError(f"{label} keeps weights in {name}, but {error}") from None
    return Source(files, label)


def _outline(job: Job, model: File, label: str) -> "Outline":
    def read() -> "Outline":
        from htpflow.model.outline import outline

        return outline(job.path(model), label)

    found: Outline = job.remember(["outline", model.digest], read)
    return found


def _digests(job: Job, source: Source) -> tuple[str, dict[str, str]]:
    """Of the model's structure, and of each weight wherever it is kept."""
    outline = _outline(job, source.files[MODEL], source.label)
    weights = dict(outline["weights"])
    for location, spans in outline["external"].items():
        file = source.files[posixpath.normpath(location)]

        def read(file: File = file, location: str = location) -> dict[str, str]:
            with job.path(file).open("rb") as stream:
                return {
                    name: digest_bytes(stream.read(length))
                    for name, (offset, length) in outline["external"][location].items()
                    if stream.seek(offset) == offset
                }

        weights |= job.remember(["weights", file.digest, spans], read)
    return outline["structure"], weights
