"""Chains of convolutions: runs with nothing to do, and growth with a model's size."""

import json
import math
import shutil
import sys

import numpy as np
import onnx
from measuring import HTPFLOW, ROOT, Row, cost, medians, run, seconds
from onnx import TensorProto, helper, numpy_helper

BUILD = [*HTPFLOW, "run", "net.yaml"]
TASKS = 250


def write_chain(folder, layers, channels, tanh=False, **sections):
    folder.mkdir(exist_ok=True)
    random, shape = np.random.default_rng(0), [1, channels, 4, 4]
    nodes, weights = [], []
    for layer in range(layers):
        # Near the identity, so that the signal survives any depth.
        weight = np.eye(channels) + random.normal(0, 0.01 / channels**0.5, (channels, channels))
        weights.append(numpy_helper.from_array(np.float32(weight[..., None, None]), f"w{layer}"))
        product = f"u{layer}" if tanh else f"t{layer + 1}"
        nodes.append(helper.make_node("Conv", [f"t{layer}", f"w{layer}"], [product], name=f"c{layer}"))
        if tanh:
            nodes.append(helper.make_node("Tanh", [product], [f"t{layer + 1}"], name=f"h{layer}"))
    ends = [[helper.make_tensor_value_info(f"t{index}", TensorProto.FLOAT, shape)] for index in (0, layers)]
    graph = helper.make_graph(nodes, "chain", *ends, weights)
    onnx.save(
        helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10),
        folder / "m.onnx",
    )
    np.savez(folder / "data.npz", t0=np.float32(random.normal(size=(4, *shape))))
    spec = {
        "model": "m.onnx",
        "encodings": {"calibration": "data.npz"},
        "targets": ["SM8550", "SM8650"],
        "profile": {"route": "hextimate", "soc": "SA8255"},
    }
    (folder / "net.yaml").write_text(json.dumps(spec | sections))
    return folder


def idle(folder, rounds):
    one = write_chain(folder / "one", 2, 32)
    ranges = [{"t1": {"range": [-end, end]}} for end in range(5, 10)]
    many = write_chain(folder / "many", 2, 32, matrix={"vtcm_mb": [1, 2, 3, 4, 5], "overrides": ranges})
    run(one, *BUILD)
    assert len(json.loads(run(many, *BUILD, "--json"))["tasks"]) == TASKS
    peers = {name: job for name, make in (("DVC", _dvc), ("Snakemake", _snakemake)) if (job := make(folder))}
    took = medians(
        3 * rounds,
        doit=lambda _: seconds(folder, sys.executable, "-c", "import doit"),
        one=lambda _: seconds(one, *BUILD),
        many=lambda _: seconds(many, *BUILD),
        **peers,
    )
    yield Row("Nothing to do", took["one"], "`import doit`", took["doit"], 1.57)
    yield Row(f"Nothing to do, {TASKS} tasks", took["many"], "`import doit`", took["doit"], 3.21)
    for name in peers:
        yield Row("The same", took["many"], name, took[name], 1)


def _copies(folder):
    """As many tasks as htpflow has, in chains of ten, each of which copies a file."""
    folder.mkdir()
    (folder / "input").write_text("bytes")
    return [("input" if number % 10 == 0 else f"out{number - 1}", f"out{number}") for number in range(TASKS)]


def _peer(program):
    if not (found := shutil.which(program)):
        print(f"{program} is not on PATH, so it is left out.", file=sys.stderr)
    return found


def _dvc(folder):
    if not (dvc := _peer("dvc")):
        return None
    folder = folder / "dvc"
    stages = {new: {"cmd": f"cp {old} {new}", "deps": [old], "outs": [new]} for old, new in _copies(folder)}
    (folder / "dvc.yaml").write_text(json.dumps({"stages": stages}))
    run(folder, dvc, "init", "--no-scm")
    run(folder, dvc, "config", "core.check_update", "false")
    run(folder, dvc, "repro")
    return lambda _: seconds(folder, dvc, "repro")


def _snakemake(folder):
    if not (snakemake := _peer("snakemake")):
        return None
    folder = folder / "snakemake"
    copies = _copies(folder)
    rules = (
        f"rule {new}:\n input: {old!r}\n output: {new!r}\n shell: 'cp {old} {new}'\n" for old, new in copies
    )
    (folder / "Snakefile").write_text(f"rule all:\n input: {[new for _, new in copies]}\n" + "".join(rules))
    command = [snakemake, "--cores", "all", "--max-checksum-file-size", "1GB"]
    run(folder, *command)
    return lambda _: seconds(folder, *command)


def growth(folder, _):
    """In CPU seconds. The provider's and the compiler's are only reported: htpflow cannot change them."""
    sizes = {"nodes": ((250, 32, True), (2500, 32, True)), "weights": ((40, 512, False), (40, 1619, False))}
    for what, pair in sizes.items():
        small, large = (_costs(folder / what, *size) for size in pair)
        for key, label, limit, unit in (
            ("own", f"Ten times the {what}: htpflow's own time", 12, "s"),
            ("memory", "Its peak memory", 12, "MB"),
            ("verify", "`verify`, with ONNX Runtime and the emulator", math.inf, "s"),
            ("provider", "The provider", math.inf, "s"),
            ("compiler", "The compiler", math.inf, "s"),
        ):
            yield Row(label, large[key], "the smaller model", small[key], limit, unit)


def _costs(folder, layers, channels, tanh):
    """Own time is the stages up to convert, htpflow's share of the next two, and a run that only reports."""
    write_chain(folder, layers, channels, tanh, targets=["SM8650"], gates={"min_sqnr_db": -100})
    spec = json.loads((folder / "net.yaml").read_text())
    (folder / "net.yaml").write_text(json.dumps(spec | {"profile": {"route": "static"}}))
    front = cost(folder, *BUILD, "--stage", "convert")
    script, qdq = ROOT / "benchmarks/baselines/tool_share.py", "build/net/convert/model_encoded.onnx"
    shares = json.loads(run(folder, sys.executable, script, qdq, "shares").splitlines()[-1])
    run(folder, *BUILD, "--stage", "context")
    verify = cost(folder, *BUILD, "--stage", "verify")
    own = front.cpu_s + shares["htpflow"] + cost(folder, *BUILD).cpu_s
    shutil.rmtree(folder)
    return {**shares, "own": own, "memory": front.together_mb, "verify": verify.cpu_s}
