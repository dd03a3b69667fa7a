"""Runs the stages after convert on hand-built QDQ models, with the real store, workers and compiler."""

import json
from dataclasses import replace
from pathlib import Path

import jsonschema
import pytest
from onnx.external_data_helper import set_external_data

from htpflow.engine.action import Failure
from htpflow.engine.execution.executor import LocalExecutor
from htpflow.engine.job import TaskJob
from htpflow.engine.sources import Sources
from htpflow.engine.store import Store
from htpflow.engine.task import Made
from htpflow.spec.pipeline import Pipeline
from htpflow.spec.socs import find_soc
from htpflow.spec.target import Target
from tests.support.project import ROOT
from tests.support.workers import SharedProcesses


def target(name, **options):
    soc = find_soc(name)
    return Target(soc, **{"vtcm_mb": soc.vtcm_mb} | options)


def pipeline(*targets, **fields):
    targets = tuple(target(each) if isinstance(each, str) else each for each in targets or ["SM8650"])
    return replace(Pipeline(Path("net.yaml"), targets=targets), **fields)


class Bench:
    """`ran` lists the Actions that were not in the store."""

    def __init__(self, folder):
        self.store = Store(folder)
        self.executor = LocalExecutor(self.store)
        self.executor.processes = SharedProcesses()
        self.ran, self.models = [], {}
        self.job = TaskJob(self.store, Sources(self.store.digests), self.make, self._obtain)

    def given(self, qdq=None, **by_graph_or_part):
        self.models = by_graph_or_part or {"": qdq}
        self.ran.clear()
        return self

    def make(self, task):
        if task.stage == "model":
            whole = self.models.get("whole") or self.models[task.graph.name]
            return Made({"model.onnx": self.put(whole.model().SerializeToString())}, {"dropped": []})
        if task.stage == "convert":
            qdq = self.models[task.part or task.graph.name]
            return Made(self._files(qdq), qdq.facts)
        return task.make(self.job)

    def checks(self, task):
        return {check.id: check for check in task.check(self.make(task))}

    def faults(self, task):
        return {name: check for name, check in self.checks(task).items() if check.status in ("fail", "warn")}

    def put(self, data):
        return self.store.put(data)

    def path(self, task, name):
        return self.store.path(self.make(task).files[name])

    def _files(self, qdq):
        model, files = qdq.model(), {}
        if qdq.external:
            tensor = max(model.graph.initializer, key=lambda tensor: len(tensor.raw_data))
            files["model_encoded.onnx.data"] = self.put(tensor.raw_data)
            set_external_data(tensor, "model_encoded.onnx.data", 0, len(tensor.raw_data))
            tensor.ClearField("raw_data")
        return files | {"model_encoded.onnx": self.put(model.SerializeToString())}

    def _obtain(self, action):
        if record := self.store.find(action.key):
            return record
        self.ran.append(action)
        outcome = self.executor.execute(action, force=False, confirm_inputs=lambda: None).outcome
        if isinstance(outcome, Failure):
            print(self.store.path(outcome.log).read_text(errors="replace"))
        return outcome


def bench_fixture():
    """For a test module: `bench = bench_fixture()`."""

    @pytest.fixture(scope="module")
    def bench(tmp_path_factory):
        bench = Bench(tmp_path_factory.mktemp("store"))
        yield bench
        bench.executor.close()

    return bench


def assert_valid(name, path):
    schema = json.loads((ROOT / "schemas" / f"{name}.schema.json").read_bytes())
    jsonschema.validate(json.loads(path.read_bytes()), schema)
