"""The files that came with the model: its own genai_config.json, and its tokenizer."""

import json
import posixpath
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from htpflow.engine.action import Json
from htpflow.engine.task import Job
from htpflow.errors import InputError
from htpflow.spec.pipeline import HubFile, Pipeline
from htpflow.stages.inputs.model import generated, hub_file

CONFIG = "genai_config.json"
TOKENIZER = "tokenizer.json"
_NAMES = (
    CONFIG, TOKENIZER, "tokenizer_config.json", "tokenizer.model", "special_tokens_map.json",
    "added_tokens.json", "vocab.json", "merges.txt", "chat_template.jinja",
)  # fmt: skip


def companions(job: Job, pipeline: Pipeline) -> dict[str, Path]:
    """From the folder that the spec names, or else from wherever the model is."""
    model = pipeline.model.path
    if named := (pipeline.genai or {}).get("files"):
        if not pipeline.resolve(named).is_dir():
            raise InputError(
                f"{pipeline.where('genai.files')}: {named} is no folder. Paths are from the spec."
            )
        return _in_folder(pipeline.resolve(named))
    if isinstance(model, HubFile):
        return _on_hub(job, model)
    if model:
        return _in_folder(pipeline.resolve(model).parent)
    return {name: job.path(file) for name, file in generated(job, pipeline).items() if name in _NAMES}


def read_config(path: Path) -> dict[str, Json]:
    with suppress(ValueError, LookupError, TypeError, AttributeError):
        config: dict[str, Json] = json.loads(path.read_bytes())
        decoder = config["model"]["decoder"]
        sections = (decoder.get("inputs", {}), decoder.get("outputs", {}), config.get("search", {}))
        if all(isinstance(section, dict) for section in sections):
            return config
    raise InputError(f"the model's own {CONFIG} is damaged or describes no decoder. Export the model again.")


def _in_folder(folder: Path) -> dict[str, Path]:
    return {name: folder / name for name in _NAMES if (folder / name).is_file()}


def _on_hub(job: Job, model: HubFile) -> dict[str, Path]:
    found = {}
    for name in _NAMES:
        beside = replace(model, file=posixpath.join(posixpath.dirname(model.file), name))
        with suppress(InputError):  # The repository has no such file.
            found[name] = job.path(hub_file(job, beside))
    return found
