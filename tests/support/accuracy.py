"""Models that lose accuracy in known places, and the stages run on them without a command."""

import io
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np
import onnx

from htpflow.engine.action import Record
from htpflow.engine.store import Store
from htpflow.runs.run import build_in_cache
from htpflow.runs.workspace import Workspace
from htpflow.stages.verify import Verify, verify_stages
from tests.support.onnx_text import model_of
from tests.support.project import Project
from tests.support.workers import SharedProcesses

CULPRIT = 'block 2/"é": out#1'
SHAPE = (1, 8, 4, 6)


def renamed(model, **names):
    for node in model.graph.node:
        for side in (node.input, node.output):
            side[:] = [names.get(name, name) for name in side]
    for value in (*model.graph.input, *model.graph.output):
        value.name = names.get(value.name, value.name)
    return model


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def outlier_model():
    """One channel of CULPRIT is huge and unread, so its own SQNR is fine while the others round to little."""
    loud, deaf = normal(8, 8, 1, 1, seed=1), normal(8, 8, 1, 1, seed=2)
    loud[0] *= 100
    deaf[:, 0] = 0
    model = model_of(
        """(float[1,8,4,6] x) => (float[1,8,4,6] y) {
            a = Conv(x, w1) first = Relu(a) b = Conv(first, w2) second = Relu(b) y = Conv(second, w3)
        }""",
        w1=(8, 8, 1, 1),
        w2=loud,
        w3=deaf,
    )
    return renamed(model, second=CULPRIT)


def save(project, model, **samples):
    onnx.save(model, project / "model.onnx")
    np.savez(project / "calib.npz", **samples)
    return project


def outlier_project(folder):
    return save(Project(folder), outlier_model(), x=normal(4, *SHAPE))


@dataclass(frozen=True, eq=False)
class Faulty(Verify):
    """The emulator's outputs, spoilt as a wrong kernel would."""

    spoil: object = field(kw_only=True)

    def execute(self, job, part, inputs, io):
        record, [entry] = super().execute(job, part, inputs, io), io["outputs"]
        read = {name: np.fromfile(job.path(file), entry["dtype"]) for name, file in record.files.items()}
        spoilt = {name: self.spoil(values.reshape(entry["shape"])) for name, values in read.items()}
        return Record({name: job.put(values.tobytes()) for name, values in spoilt.items()}, {}, record.log)


def spoiling(spoil):
    return lambda task: Faulty(task.pipeline, target=task.target, graph=task.graph, spoil=spoil)


class Verified:
    """The first verify task of a spec."""

    def __init__(self, store, result):
        self.store, self.result = store, result
        self.checks = {check.id: check for check in result.checks}
        self.statuses = {id: check.status for id, check in self.checks.items()}

    def path(self, name):
        return self.store.path(self.result.made.files[name])

    def outputs(self):
        with np.load(self.path("outputs.npz")) as archive:
            return dict(archive)

    def assert_quiet(self, least_db=25):
        assert set(self.statuses.values()) <= {"pass", "skip"}, self.checks
        assert self.checks["sqnr"].data["sqnr_db"] > least_db
        return self


@contextmanager
def verifier(folder):
    """A function from a Project to Verified. Its calls share one store."""
    workspace = Workspace(stream=io.StringIO(), store=Store(folder))
    workspace.executor.processes = SharedProcesses()

    def verify(project, stage=lambda task: task):
        [pipeline] = workspace.load([project / "net.yaml"])
        task = stage(verify_stages(pipeline)[0])
        results = build_in_cache(workspace, [task])
        assert task.name in results, [c for r in results.values() for c in r.checks if c.status == "fail"]
        return Verified(workspace.store, results[task.name])

    try:
        yield verify
    finally:
        workspace.close()
