"""A command for a device, as data. Rendering it quotes every word."""

import re
import shlex
from collections.abc import Mapping
from dataclasses import dataclass, field

from htpflow.errors import InputError


@dataclass(frozen=True)
class ShellCommand:
    """A command to run on a device.

    `log` is a file on the device that takes all of its output, where that may be large.
    """

    argv: tuple[str, ...]
    folder: str | None = None
    env: Mapping[str, str] = field(default_factory=dict)
    seconds: int = 1800
    log: str | None = None

    def __post_init__(self) -> None:
        for name in self.env:
            if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
                raise InputError(f"{name!r} cannot name an environment variable. Use letters, digits and _.")
        if any("\0" in word for word in (*self.argv, *self.env.values(), self.folder or "")):
            raise InputError("a device command cannot hold a NUL character.")

    def __str__(self) -> str:
        """The shell line, with a time limit.

        The device enforces the deadline too, since a program outlives the shell that adb hangs up on.
        """
        enter = f"cd -- {shlex.quote(self.folder)} && " if self.folder else ""
        settings = "".join(f"{name}={shlex.quote(value)} " for name, value in self.env.items())
        script = f"{enter}{settings}timeout -s KILL {self.seconds} {shlex.join(self.argv)} </dev/null"
        return f"{{ {script}; }} >{shlex.quote(self.log)} 2>&1" if self.log else script
