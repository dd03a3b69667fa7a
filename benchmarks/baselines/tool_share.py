"""Run the quantize and context Actions on a QDQ model, and print the CPU seconds of each party in them."""

import contextlib
import json
import os
import sys
import time
from collections import Counter
from pathlib import Path

import onnx
import onnxruntime

from htpflow.spec.socs import find_soc
from htpflow.spec.target import Target
from htpflow.toolchains.embedded.compiler import write_context
from htpflow.toolchains.embedded.library import Library
from htpflow.toolchains.embedded.quantize import MODEL, convert_to_dlc

seconds = Counter()


def timed(party, function):
    def call(*args, **kwargs):
        started = time.process_time()
        try:
            return function(*args, **kwargs)
        finally:
            seconds[party] += time.process_time() - started

    return call


def main(source, folder):
    graph = onnx.load(source).graph
    added = {node.name: "" for node in graph.node if node.op_type.endswith("uantizeLinear")}
    nodes = {node.name: node.op_type for node in graph.node if node.name not in added}
    inputs, outputs = ([value.name for value in side] for side in (graph.input, graph.output))
    (folder / "model").mkdir(parents=True)
    os.chdir(folder)
    onnxruntime.InferenceSession = timed("provider", onnxruntime.InferenceSession)
    Library.call = timed("compiler", Library.call)
    with contextlib.chdir("model"):
        for path in source.parent.glob(f"{MODEL}*"):
            Path(path.name).hardlink_to(path)
        timed("all", convert_to_dlc)("model", inputs, outputs, nodes, added, blockwise=False)
    timed("all", write_context.__wrapped__)(["model"], Target(find_soc("SM8650"), 8).to_json())
    seconds["htpflow"] = seconds.pop("all") - seconds["provider"] - seconds["compiler"]
    print(f"\n{json.dumps(seconds)}", flush=True)
    os._exit(0)


main(*(Path(argument).absolute() for argument in sys.argv[1:]))
