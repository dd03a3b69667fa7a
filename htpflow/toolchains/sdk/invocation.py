"""One call of an SDK program, as data that holds no path of this machine and so can be in a key."""

import json
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from htpflow.toolchains.sdk.installation import HOST, Installation

_PYTHON_TOOLS = ("qairt-converter", "qairt-quantizer")
_LIBRARY_FLAGS = ("--backend", "--model", "--reader")


@dataclass(frozen=True)
class Invocation:
    """Paths are relative to the folder that it runs in, and libraries go by their bare names.

    Attributes:
        files: The config files and lists to write there first, with their text.
        libraries: Those that it loads without their being among its arguments.
        probed: Flags that not every release has. Its `--help` must list them.
    """

    tool: str
    args: Sequence[str]
    files: Mapping[str, str] = field(default_factory=dict)
    libraries: Sequence[str] = ()
    probed: Sequence[str] = ()

    @property
    def all_libraries(self) -> list[str]:
        named = (value for flag, value in self._with_flags() if flag in _LIBRARY_FLAGS)
        return [*named, *self.libraries]

    @property
    def host_files(self) -> list[str]:
        """What it uses of the SDK when it runs on this machine."""
        return [f"bin/{HOST}/{self.tool}", *(f"lib/{HOST}/{name}" for name in self.all_libraries)]

    def program(self, sdk: Installation) -> list[str]:
        python = [sdk.python] if sdk.python and self.tool in _PYTHON_TOOLS else []
        return [*python, str(sdk.root / "bin" / HOST / self.tool)]

    def argv(self, sdk: Installation) -> list[str]:
        folder = sdk.root / "lib" / HOST
        args = (
            str(folder / value) if flag in _LIBRARY_FLAGS else value for flag, value in self._with_flags()
        )
        return [*self.program(sdk), *args]

    def write_files(self, folder: Path) -> dict[str, Path]:
        folder.mkdir(parents=True, exist_ok=True)
        for name, text in self.files.items():
            (folder / name).write_text(text, encoding="utf-8")
        return {name: folder / name for name in self.files}

    def file_lines(self) -> list[str]:
        """Shell commands that do what `write_files` does."""
        return [
            f"printf '%s\\n' {shlex.join(text.splitlines())} > {name}" for name, text in self.files.items()
        ]

    def lines(self, sdk: Installation) -> list[str]:
        return [*self.file_lines(), shlex.join(self.argv(sdk))]

    def _with_flags(self) -> list[tuple[str, str]]:
        return list(zip(("", *self.args), self.args, strict=False))


def json_text(value: Any) -> str:
    return json.dumps(value) + "\n"
