"""A user's folder, in which tests run the real commands."""

import json
import os
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path

import yaml

from tests.support import workers

ROOT = Path(__file__).parents[2]
SAMPLES = ROOT.parent / "shared" / "samples"
# Without bytecode, each of the suite's many processes would compile the package again.
_NOT_INHERITED = ("HTPFLOW_", "GITHUB_", "QAIRT_", "QNN_", "PYTHONDONTWRITEBYTECODE")


@dataclass
class Outcome:
    code: int
    out: str
    err: str

    @property
    def tasks(self):
        """By name without the pipeline, from `--json`."""
        return {task["name"].partition(":")[2]: task for task in json.loads(self.out)["tasks"]}

    def having(self, status):
        return {name for name, task in self.tasks.items() if task["status"] == status}

    @property
    def ran(self):
        return self.having("ran")

    def ok(self):
        assert self.code == 0, self.err or self.out
        return self


@dataclass
class Project:
    folder: Path
    name: str = "net"
    env: dict = field(default_factory=dict)

    def __truediv__(self, name):
        return self.folder / name

    @property
    def build(self):
        return self.folder / "build" / self.name

    def spec(self, **sections):
        """Write the spec. Sections default to a calibrated model.onnx for SM8650; None leaves one out."""
        defaults = {"model": "model.onnx", "encodings": {"calibration": "calib.npz"}, "targets": ["SM8650"]}
        spec = {key: value for key, value in (defaults | sections).items() if value is not None}
        (self / f"{self.name}.yaml").write_text(yaml.safe_dump(spec, sort_keys=False), encoding="utf-8")
        return self

    def start(self, *arguments, module="htpflow", **options):
        """Start a command as a user does, with a fork server of its own."""
        inherited = {key: value for key, value in os.environ.items() if not key.startswith(_NOT_INHERITED)}
        return subprocess.Popen(
            [sys.executable, "-m", module, *map(str, arguments)],
            cwd=self.folder,
            env=inherited | {"PYTHONPATH": str(ROOT)} | self.env,
            **{"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "encoding": "utf-8"} | options,
        )

    def htpflow(self, *arguments, module="htpflow"):
        """Run a command to its end, on the tests' shared fork server where that makes no difference."""
        if module in ("htpflow", "doit") and workers.can_share(self.env):
            server = workers.shared_server().fileno()
            process = self.start(server, module, *arguments, module=workers.__name__, pass_fds=[server])
        else:
            process = self.start(*arguments, module=module)
        with process:
            out, err = process.communicate()
        assert "Traceback" not in out + err, err
        return Outcome(process.returncode, out, err)

    def doit(self, *arguments):
        return self.htpflow(*arguments, module="doit")

    def run(self, *arguments):
        return self.htpflow("run", f"{self.name}.yaml", "--json", *arguments)

    def status(self, *arguments):
        return self.htpflow("status", f"{self.name}.yaml", "--json", *arguments)

    def json(self, name):
        return json.loads((self.build / name).read_bytes())

    def checks(self, task):
        """The checks of a task such as "context:SM8650", by id."""
        return {check["id"]: check for check in self.json(f"{task.replace(':', '/')}/gate.json")["checks"]}
