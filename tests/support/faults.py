"""What must hold after any fault, and the means to cause one in a real run."""

import os
import re
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from tests.support.packages import tree
from tests.support.project import Outcome
from tests.support.toy import wait_until

# Each builds all that it can, so that what a failed gate leaves does not depend on timing.
COMMANDS = {"htpflow": ("run", "net.yaml", "--keep-going"), "doit": ("--continue",)}
FULL = re.compile("No space left on device|disk may be full")


@contextmanager
def running(project, command="htpflow", *arguments):
    """A run in a process group of its own, as a terminal or a CI job gives it."""
    with project.start(*COMMANDS[command], *arguments, module=command, start_new_session=True) as process:
        try:
            yield process
        finally:
            process.kill()


def ending(project, process):
    """Waits for a run, and for every process that it started."""
    out, err = process.communicate(timeout=300)
    assert "Traceback" not in out + err, err
    wait_until(lambda: not processes_in(project), seconds=20)
    return Outcome(process.returncode, out, err)


def complete(project, command="htpflow", *arguments):
    with running(project, command, *arguments) as process:
        return ending(project, process)


def processes_in(project):
    """Workers leave their parent's session, but all work within the project's folder."""
    found = []
    for pid in psutil.pids():
        with suppress(OSError):
            if Path(f"/proc/{pid}/cwd").readlink().is_relative_to(project.folder):
                found.append(pid)
    return found


def compilers_of(process):
    """The run's descendants that have the HTP compiler loaded."""
    found = []
    for child in psutil.Process(process.pid).children(recursive=True):
        with suppress(OSError):
            if "libQnnHtp.so" in Path(f"/proc/{child.pid}/maps").read_text():
                found.append(child)
    return found


def ran(outcome):
    return set(re.findall(r"^ran +net:(\S+)", outcome.out, re.MULTILINE))


def only_error(outcome):
    """htpflow exits with 3 when the machine broke, and doit with 2. Neither blames a gate."""
    assert outcome.code in (2, 3) and len(outcome.err.splitlines()) == 1, outcome
    return outcome.err


def records(project):
    """Each record's inode, which changes when its Action runs again."""
    return {path.name: path.stat().st_ino for path in (project / ".htpflow/v1/records").glob("*")}


def shown(project):
    """build/, without what differs between two clean builds: the text of the logs and the report."""
    files = tree(project / "build")
    if report := files.get("net/report.html"):
        files["net/report.html"] = (report.startswith(b"<!doctype html>"), report.splitlines()[-1])
    folders = {
        Path(top).relative_to(project / "build").as_posix(): None for top, _, _ in os.walk(project / "build")
    }
    return folders | {name: None if name.endswith(".log") else data for name, data in files.items()}


def assert_equal(project, clean):
    """`clean` is what a clean build shows. The store must hold no temporary file."""
    found = shown(project)
    differing = [name for name in {*found, *clean} if found.get(name, 0) != clean.get(name, 0)]
    assert not differing, f"unlike a clean build's: {sorted(differing)}"
    assert_no_litter(project)


def assert_no_litter(project):
    assert not list((project / ".htpflow/v1/tmp").glob("*"))
    assert not list((project / "build").rglob(".*"))


def assert_nothing_half_written(project, clean):
    """Every file is as in the clean build, and only a whole build has a manifest."""
    found = {
        name: data for name, data in shown(project).items() if not name.endswith(("report.html", "error.log"))
    }
    assert not [name for name, data in found.items() if data != clean.get(name, 0)]
    assert "net/manifest.json" not in found or clean.keys() - found.keys() <= {"net/report.html"}
