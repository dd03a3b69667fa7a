"""Running the SDK's programs on this machine."""

import re
import shlex
import subprocess
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from htpflow.errors import ToolError
from htpflow.text import listing
from htpflow.toolchains.sdk import logs
from htpflow.toolchains.sdk.installation import Installation
from htpflow.toolchains.sdk.invocation import Invocation

_DEADLINE_SECONDS = 6 * 3600


class Outcome(NamedTuple):
    tool: str
    status: int
    log: str
    folder: Path

    def broken(self, what: str) -> ToolError:
        return ToolError(f"{self.tool} {what}. It printed: {logs.ending(self.log)}")

    def require_success(self) -> None:
        if self.status < 0:
            raise self.broken(f"was killed by signal {-self.status}")
        if self.status:
            raise self.broken(f"exited with status {self.status}")
        if unknown := logs.unknown_keys(self.log):
            raise self.broken(f"of this SDK does not know the setting {listing(unknown)}")

    def require_executed(self) -> None:
        self.require_success()
        if not logs.executed(self.log):
            raise self.broken("exited with status 0, but did not finish executing")

    def output(self, pattern: str) -> Path:
        """The file that it had to write. These tools can exit 0 without it."""
        self.require_success()
        written = sorted(path for path in self.folder.glob(pattern) if path.stat().st_size)
        if not written:
            raise self.broken(f"exited with status 0, but wrote no {pattern}")
        return written[0]


class Host(NamedTuple):
    """`log` gets each command line and what the command printed."""

    sdk: Installation
    log: Callable[[str], object] = print

    def run(self, invocation: Invocation, folder: Path, inputs: Mapping[str, Path]) -> Outcome:
        """`folder` must be new: the tools write into their working directory, and old files would pass."""
        folder.mkdir(parents=True)
        for name, path in inputs.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).symlink_to(path.absolute())
        invocation.write_files(folder)
        for name in invocation.host_files:
            self.sdk.file(name)
        if invocation.probed:
            usage = self._call(invocation.tool, [*invocation.program(self.sdk), "--help"], folder)
            require_flags(invocation, usage, self.sdk)
        argv = invocation.argv(self.sdk)
        self.log(f"$ {shlex.join(argv)}")
        outcome = self._call(invocation.tool, argv, folder)
        self.log(outcome.log)
        return outcome

    def _call(self, tool: str, argv: Sequence[str], folder: Path) -> Outcome:
        try:
            done = subprocess.run(
                argv,
                cwd=folder,
                env=self.sdk.environment(),
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                timeout=_DEADLINE_SECONDS,
                check=False,
            )
        except subprocess.TimeoutExpired as error:
            raise ToolError(f"{tool} did not finish within {_DEADLINE_SECONDS} s.") from error
        except OSError as error:
            raise ToolError(
                f"cannot start {argv[0]}: {error.strerror}. The SDK's programs must be executable, on x86-64 "
                "Linux, and sdk.python must name a Python that the SDK supports."
            ) from error
        return Outcome(tool, done.returncode, logs.plain(done.stdout), folder)


def require_flags(invocation: Invocation, usage: Outcome, sdk: Installation) -> None:
    listed = set(re.findall(r"--\w+", usage.log))
    if not listed:
        raise usage.broken("cannot even show its --help. Check the SDK's dependencies and sdk.python")
    if missing := [flag for flag in invocation.probed if flag not in listed]:
        raise ToolError(
            f"{invocation.tool} of SDK {sdk.version} lists no {listing(missing)} in its --help. "
            "Use a newer SDK, or toolchain: embedded."
        )
