"""A generator script as an Action, keyed on its text, its declared inputs and the libraries it imports."""

import glob
import posixpath
import sys
import threading
from pathlib import Path

from htpflow.engine.action import Action, File, Files, under
from htpflow.engine.digests import digest_json
from htpflow.engine.identity import installed, versions
from htpflow.engine.task import Job
from htpflow.errors import InputError
from htpflow.spec.pipeline import HubFile, Pipeline
from htpflow.stages.inputs.hub import hub_file

_PARSING = threading.Lock()  # `ast` is not thread-safe in 3.11.


def script_action(job: Job, pipeline: Pipeline) -> Action:
    assert pipeline.model.script
    name, path = _placed(pipeline.model.script), pipeline.resolve(pipeline.model.script)
    files = local_inputs(job, pipeline)
    hub = {index: each for index, each in enumerate(pipeline.model.inputs) if isinstance(each, HubFile)}
    for index, each in hub.items():
        _add(files, each.file, hub_file(job, each), pipeline.where(f"model.inputs.{index}"))
    code = {name: file for name, file in files.items() if name.endswith(".py")}
    key = ["imports", sorted(file.digest for file in code.values()), digest_json(installed())]
    return Action(
        "htpflow.stages.inputs.actions:generate",
        under("given", files),
        {"script": name, "args": pipeline.model.args},
        versions(*job.remember(key, lambda: _imported_distributions(job, code))),
        extras={"label": str(path)},
    )


def local_inputs(job: Job, pipeline: Pipeline) -> dict[str, File]:
    """The script and its declared files, by their names in its folder."""
    assert pipeline.model.script
    files = {_placed(pipeline.model.script): job.source(pipeline.resolve(pipeline.model.script))}
    for index, pattern in enumerate(pipeline.model.inputs):
        if isinstance(pattern, str):
            place = pipeline.where(f"model.inputs.{index}")
            if not (found := _expand(pipeline, pattern)):
                raise InputError.at(place, f"no file matches {pattern!r}. Paths are relative to the spec.")
            for name, path in found.items():
                _add(files, name, job.source(path), place)
    return files


def _add(files: dict[str, File], name: str, file: File, place: str) -> None:
    if files.setdefault(name, file) != file:
        raise InputError.at(
            place, f"two inputs would be called {name} in the script's folder. Rename one, or leave it out."
        )


def _placed(path: str) -> str:
    """A file keeps its path from the spec. One from elsewhere loses its "../", or all of its folders."""
    if Path(path).expanduser().is_absolute():
        return Path(path).name
    return posixpath.normpath(f"/{path}").lstrip("/")


def _expand(pipeline: Pipeline, pattern: str) -> dict[str, Path]:
    root = pipeline.spec.parent
    literal = pipeline.resolve(pattern).exists()
    found = {}
    for match in [pattern] if literal else sorted(glob.glob(pattern, root_dir=root, recursive=True)):  # noqa: PTH207
        top = pipeline.resolve(match)
        for path in sorted(top.rglob("*")) if top.is_dir() else [top]:
            if path.is_file() and "__pycache__" not in path.parts:
                found[(_placed(match) / path.relative_to(top)).as_posix()] = path
    return found


def _imported_distributions(job: Job, code: Files) -> list[str]:
    import ast
    from importlib.metadata import packages_distributions

    modules = set()
    for file in code.values():
        try:
            with _PARSING:
                nodes = list(ast.walk(ast.parse(job.path(file).read_bytes())))
        except (SyntaxError, ValueError):  # Running it gives the better message.
            continue
        modules |= {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
        modules |= {node.module for node in nodes if isinstance(node, ast.ImportFrom) and node.module}
    packages = {module.partition(".")[0] for module in modules} - sys.stdlib_module_names
    owners = packages_distributions()
    return sorted({name for package in packages for name in owners.get(package, ())})
