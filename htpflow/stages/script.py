"""A generator script as an Action, keyed on its text, its declared inputs and the libraries it imports."""

import glob
import posixpath
import sys
from pathlib import Path

from htpflow.engine.action import Action, File, Files, under
from htpflow.engine.digests import digest_json
from htpflow.engine.identity import installed, versions
from htpflow.engine.task import Job
from htpflow.errors import InputError
from htpflow.spec.pipeline import HubFile, Pipeline
from htpflow.stages.hub import hub_file


def script_action(job: Job, pipeline: Pipeline) -> Action:
    assert pipeline.model.script
    name, path = Path(pipeline.model.script).name, pipeline.resolve(pipeline.model.script)
    files = local_inputs(job, pipeline)
    files |= {each.file: hub_file(job, each) for each in pipeline.model.inputs if isinstance(each, HubFile)}
    code = {name: file for name, file in files.items() if name.endswith(".py")}
    key = ["imports", sorted(file.digest for file in code.values()), digest_json(installed())]
    return Action(
        "htpflow.stages.fetching:generate",
        under("given", files),
        {"script": name, "args": pipeline.model.args},
        versions(*job.remember(key, lambda: _imported_distributions(job, code))),
        extras={"label": str(path)},
    )


def local_inputs(job: Job, pipeline: Pipeline) -> dict[str, File]:
    """The script and its declared files, by their names in its folder."""
    assert pipeline.model.script
    files = {Path(pipeline.model.script).name: job.source(pipeline.resolve(pipeline.model.script))}
    for index, pattern in enumerate(pipeline.model.inputs):
        if isinstance(pattern, str):
            place = pipeline.where(f"model.inputs.{index}")
            if not (found := _expand(pipeline, pattern)):
                raise InputError(f"{place}: no file matches {pattern!r}. Paths are relative to the spec.")
            for name, path in found.items():
                if files.setdefault(name, job.source(path)) != job.source(path):
                    raise InputError(
                        f"{place}: two inputs would be called {name} in the script's folder. Rename one."
                    )
    return files


def _expand(pipeline: Pipeline, pattern: str) -> dict[str, Path]:
    """Inputs keep their path from the spec. One from elsewhere loses its "../", or all of its folders."""
    root = pipeline.spec.parent
    literal = pipeline.resolve(pattern).exists()
    found = {}
    for match in [pattern] if literal else sorted(glob.glob(pattern, root_dir=root, recursive=True)):  # noqa: PTH207
        top = pipeline.resolve(match)
        name = (
            top.name
            if Path(match).expanduser().is_absolute()
            else posixpath.normpath(f"/{match}").lstrip("/")
        )
        for path in sorted(top.rglob("*")) if top.is_dir() else [top]:
            if path.is_file() and "__pycache__" not in path.parts:
                found[(name / path.relative_to(top)).as_posix()] = path
    return found


def _imported_distributions(job: Job, code: Files) -> list[str]:
    import ast
    from importlib.metadata import packages_distributions

    modules = set()
    for file in code.values():
        try:
            nodes = list(ast.walk(ast.parse(job.path(file).read_bytes())))
        except (SyntaxError, ValueError):  # Running it gives the better message.
            continue
        modules |= {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
        modules |= {node.module for node in nodes if isinstance(node, ast.ImportFrom) and node.module}
    packages = {module.partition(".")[0] for module in modules} - sys.stdlib_module_names
    owners = packages_distributions()
    return sorted({name for package in packages for name in owners.get(package, ())})
