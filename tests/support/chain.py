"""A built graph behind ONNX Runtime's session interface: float in, each part in turn, float out."""

from contextlib import closing, contextmanager
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from htpflow.engine.execution.executor import LocalExecutor
from htpflow.engine.records import Attempt
from htpflow.engine.session import Session
from htpflow.engine.store import Store
from htpflow.model.proto import read_model
from htpflow.model.runtime import open_session
from htpflow.quantization.graph_io import from_native, to_native
from htpflow.spec.load import load_specs
from htpflow.stages.convert import Convert
from htpflow.stages.model import Model
from htpflow.stages.plan import final_stages
from htpflow.stages.verify import Verify
from tests.support.workers import SharedProcesses


@contextmanager
def open_chains(spec, kind):
    """A chain of `kind` for each graph, by name. The spec must have been built in its own folder."""
    (pipeline,) = load_specs([spec])
    store = Store(spec.parent / ".htpflow")
    session = Session(final_stages(pipeline), store, spec.parent / "build")
    with closing(store), closing(LocalExecutor(store)) as executor:
        executor.processes = SharedProcesses()
        job = session.job(group=pipeline.name, attempt=Attempt(executor))
        yield {graph.name: kind(job, pipeline, graph) for graph in pipeline.graphs}


def source_session(path):
    """A float model as it was exported, to compare with."""
    return open_session(read_model(Path(path)), Path(path).parent)


class _Chain:
    def __init__(self, job, pipeline, graph):
        self.job, self.pipeline, self.graph = job, pipeline, graph
        self.model = job.made(Model(pipeline, graph=graph)).evidence
        self.ios = {
            part: job.made(Convert(pipeline, graph=graph, part=part)).evidence["io"]
            for part in pipeline.parts
        }

    def get_inputs(self):
        return [SimpleNamespace(**each) for each in self.model["inputs"]]

    def run(self, names, feeds):
        """Tensors cross each cut as the native bytes that they are."""
        native, entries = {}, {}
        for part, io in self.ios.items():
            native |= {e["name"]: to_native(feeds[e["name"]], e) for e in io["inputs"] if e["name"] in feeds}
            results = self.run_part(part, io, [native[each["name"]] for each in io["inputs"]])
            for entry, result in zip(io["outputs"], results, strict=True):
                native[entry["name"]], entries[entry["name"]] = result, entry
        return [from_native(native[name], entries[name]) for name in names]


class Emulated(_Chain):
    """On the emulator, through the unshared twins that the verify stage runs."""

    def run_part(self, part, io, arrays):
        stage = Verify(self.pipeline, target=self.pipeline.verify.targets[0], graph=self.graph)
        inputs = {f"0/{index}.raw": self.job.put(array.tobytes()) for index, array in enumerate(arrays)}
        files = stage.execute(self.job, part, inputs, io).files
        return [
            np.fromfile(self.job.path(files[f"0/{index}.raw"]), entry["dtype"])
            for index, entry in enumerate(io["outputs"])
        ]


class Oracle(_Chain):
    """The QDQ model of each part, on the CPU."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.sessions = {}

    def run_part(self, part, io, arrays):
        if part not in self.sessions:
            stage = Convert(self.pipeline, graph=self.graph, part=part)
            folder = self.pipeline.spec.parent / "build" / stage.group / stage.folder
            self.sessions[part] = open_session(read_model(folder / "model_encoded.onnx"), folder)
        feeds = {entry["name"]: array for entry, array in zip(io["inputs"], arrays, strict=True)}
        return self.sessions[part].run([entry["name"] for entry in io["outputs"]], feeds)
