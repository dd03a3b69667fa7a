"""`htpflow.build`: `htpflow run` from Python."""

import io
import os
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from htpflow.engine.code import confirm_package
from htpflow.engine.identity import installed
from htpflow.errors import GateError, InputError
from htpflow.runs.run import Run
from htpflow.runs.summary import print_summary
from htpflow.runs.workspace import Options, Workspace, default_jobs
from htpflow.text import listing


@dataclass(frozen=True)
class Build:
    """The result of `build`. It can be used as the path of its folder, so `load(build(spec))` works.

    Attributes:
        folders: Each pipeline's folder by its name. There are several only for a spec with a matrix.
        statuses: Each task's status by its name, such as "ran", "restored" or "fresh".
        warnings: Each warning, as "[check id] task: message".
    """

    folders: dict[str, Path]
    statuses: dict[str, str]
    warnings: list[str]

    def __fspath__(self) -> str:
        if len(self.folders) != 1:
            raise InputError(
                f"The spec has several variants. Take one of `folders`: {listing(self.folders)}."
            )
        return str(*self.folders.values())


def build(
    spec: str | os.PathLike[str],
    *,
    stage: str | None = None,
    jobs: int | None = None,
    strict: bool = False,
    quiet: bool = False,
) -> Build:
    """Build a spec into build/ of the working directory. Only stale stages run.

    Args:
        stage: Only this stage, such as "profile" or "context:SM8650", and what it needs.
        jobs: How many tasks run at once. Default: one for each core.
        strict: Fail on warnings too.
        quiet: Print nothing.

    Raises:
        GateError: A check failed. Its message has the findings.
        InputError: The spec or one of its inputs cannot be used.
        ToolError: A tool or the machine broke.
    """
    if jobs is not None and jobs < 1:
        raise InputError(f"jobs is {jobs}. Give 1 or more.")
    confirm_package()
    installed.cache_clear()  # A notebook may have installed a library since its last call.
    options = Options(jobs or default_jobs(), strict=strict)
    # Not used as a context manager, which would take over the caller's handling of Ctrl-C.
    with closing(Workspace(options, io.StringIO() if quiet else None, eager=True)) as workspace:
        run = Run(workspace, workspace.load([Path(spec)]))
        results = run.execute(run.select(stage))
        print_summary(run, results, workspace.stream)

    def findings(*statuses: str) -> list[str]:
        checks = ((result.task.name, check) for result in results for check in result.checks)
        return [f"[{check.id}] {task}: {check.message}" for task, check in checks if check.status in statuses]

    if error := next((result.error for result in results if result.error), None):
        raise error
    if any(result.exit_code for result in results):
        raise GateError("\n".join(findings("fail", "warn") if strict else findings("fail")))
    folders = {name: (options.build / name).absolute() for name in run.pipelines}
    return Build(folders, {result.task.name: result.status for result in results}, findings("warn"))
