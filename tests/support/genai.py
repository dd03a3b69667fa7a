"""The two-layer decoder as a pipeline, and ONNX Runtime GenAI as the app that runs its package."""

import json
import shutil
import subprocess
import sys

import numpy as np

from htpflow.engine.session import Session
from htpflow.engine.store import Store
from htpflow.package.graphs import choose, shipped_graphs
from htpflow.package.wrappers import wrapper
from htpflow.spec.load import load_specs
from htpflow.stages.context import runnable_context
from htpflow.stages.plan import final_stages
from tests.support.decoder import HEAD_SIZE, KINDS, KV_HEADS, VOCABULARY, decoder_dims, save_decoder
from tests.support.project import ROOT, Project

WINDOWS, SLOTS = {"prefill": 4, "decode": 1}, 16
OWN_CONFIG = {
    "model": {
        "type": "llama",
        "context_length": 8192,
        "bos_token_id": 1,
        "eos_token_id": [2, 3],
        "decoder": {"filename": "model.onnx", "inputs": {"input_ids": "input_ids"}},
    },
    "search": {"max_length": 8192, "top_k": 7},
}
_APP = """
import json, sys, numpy as np, onnxruntime_genai as genai
from htpflow.toolchains.embedded.wheel import library_path
genai.disable_telemetry_events()
config, prompt = genai.Config(sys.argv[1]), json.loads(sys.argv[2])
if prompt:
    provider = library_path("libonnxruntime_providers_qnn.so")
    genai.register_execution_provider_library("QNNExecutionProvider", str(provider))
    model = genai.Model(config)
    generator = genai.Generator(model, genai.GeneratorParams(model))
    generator.append_tokens(prompt)
    logits, tokens = [], []
    for _ in range(4):
        logits.append(np.array(generator.get_logits()).ravel())
        generator.generate_next_token()
        tokens.append(generator.get_next_tokens()[0])
    np.savez("answer.npz", logits=logits, tokens=tokens)
"""


class DecoderProject(Project):
    def spec(self, **sections):
        graphs = {
            name: {"dims": decoder_dims(window, SLOTS), "calibration": f"{name}.npz"}
            for name, window in WINDOWS.items()
        }
        return super().spec(**{"graphs": graphs, "encodings": {"precision": "w8a16"}, "genai": {}} | sections)


def decoder_project(folder, **sections):
    random = np.random.default_rng(0)
    save_decoder(folder / "model.onnx")
    (folder / "genai_config.json").write_text(json.dumps(OWN_CONFIG))
    (folder / "tokenizer.json").write_text("{}")
    for name, window in WINDOWS.items():
        shape = (8, 1, KV_HEADS, SLOTS - window, HEAD_SIZE)
        np.savez(
            folder / f"{name}.npz",
            input_ids=random.integers(0, VOCABULARY, (8, 1, window)),
            attention_mask=(np.arange(SLOTS) >= np.linspace(0, SLOTS - window, 8)[:, None, None]).astype(int),
            **{f"past_key_values.{n}.{kind}": random.normal(size=shape) for n in (0, 1) for kind in KINDS},
        )
    return DecoderProject(folder).spec(**sections)


def with_twins(project, package, folder):
    """A copy of the package in which each wrapper loads its graph's unshared twin, which x86 can run."""
    shutil.copytree(package, folder)
    (pipeline,) = load_specs([project / "net.yaml"])
    job = Session(final_stages(pipeline), Store(project / ".htpflow"), project / "build").job()
    graphs = {graph.name: graph for graph in pipeline.graphs}
    for each in shipped_graphs(job, choose(pipeline, None)):
        twin = runnable_context(job, pipeline, pipeline.targets[0], graphs[each.name], each.part)
        shutil.copyfile(job.path(twin), folder / f"{each.stem}.bin")
        (folder / each.wrapper).write_bytes(wrapper(each.io, each.name, f"{each.stem}.bin"))
    return folder


def run_genai(package, prompt=()):
    """Parse the package's config. With a prompt, also answer it: gives four tokens, and their logits."""
    done = subprocess.run(
        [sys.executable, "-c", _APP, str(package), json.dumps(prompt)],
        cwd=package.parent,
        env={"PYTHONPATH": str(ROOT), "CI": "1", "ORT_DISABLE_TELEMETRY": "1"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    if prompt:
        with np.load(package.parent / "answer.npz") as answer:
            return answer["tokens"].tolist(), answer["logits"]
    return None
