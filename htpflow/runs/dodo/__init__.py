"""Pipelines as the tasks of a dodo.py.

The rest of htpflow is imported only once Ctrl-C is handled, since doit would print a traceback for it.
"""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from htpflow.runs.signals import exit_on_signals


class Pipelines:
    """The specs in some files or folders, as doit tasks. A whole dodo.py:

    from htpflow import Pipelines

    pipelines = Pipelines("pipelines")
    DOIT_CONFIG = pipelines.doit_config()
    """

    def __init__(self, *specs: str | os.PathLike[str]) -> None:
        self._specs = [Path(spec) for spec in specs or ["pipelines"]]
        self._default_tasks: list[str] | None = None
        # doit looks for this on every name in the dodo.py. On the class, it would find it twice.
        self.create_doit_tasks = self._create_doit_tasks

    def doit_config(self) -> dict[str, Any]:
        """Defaults for DOIT_CONFIG: threads on all cores, and the pipelines as default tasks.

        Settings in doit.cfg and pyproject.toml take precedence.
        """
        exit_on_signals()
        from htpflow.runs.dodo.command import default_config

        config = default_config(self._specs)
        self._default_tasks = list(config["default_tasks"])
        return config

    def _create_doit_tasks(self) -> Iterator[Any]:
        exit_on_signals()
        from htpflow.runs.dodo.command import add_to_command

        yield from add_to_command(self._specs, self._default_tasks)
