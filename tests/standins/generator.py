"""qnn-context-binary-generator."""

import json
import os
import tempfile
from pathlib import Path

from tests.standins.program import load, read_settings

FLAGS = {
    "--backend": {"required": True},
    "--model": {"required": True},
    "--dlc_path": {"required": True},
    "--binary_file": {"required": True},
    "--output_dir": {"default": "output"},
    "--output_dlc": {},
    "--config_file": {"required": True},
    "--profiling_level": {"choices": ["basic", "detailed"]},
    "--profiling_option": {"choices": ["optrace"]},
    "--save_backend_op_mapping": {"action": "store_true"},
}
TYPE_KINDS = {"Int": 0, "UInt": 1, "Float": 2, "QInt": 3, "QUInt": 4}
HEXTIMATE_TRACE = 600


def run(args):
    from tests.standins.compiler import Compiler

    print(f"qnn-context-binary-generator pid:{os.getpid()}\n <W> Initializing HtpProvider")
    load(args.backend, args.model)
    out, compiler, dlcs = Path(args.output_dir), Compiler(), args.dlc_path.split(",")
    out.mkdir(exist_ok=True)
    if args.output_dlc:
        _write_fcb(compiler, dlcs, read_settings(args.config_file), out / args.output_dlc)
        return
    (settings,) = read_settings(args.config_file)
    context, profiles = compiler.compile(dlcs, settings)
    (out / f"{args.binary_file}.bin").write_bytes(compiler.htp.binary(context))
    for graph, profile in profiles.items():
        schematic = Path(f"{graph}_schematic.bin")
        if args.profiling_option != "optrace":
            schematic.unlink()
            continue
        _write_log(dict(compiler.htp.events(profile)), graph, out)
        if args.save_backend_op_mapping:
            _write_mapping(schematic, out / f"{graph}_bottom_mapping")


def _write_fcb(compiler, dlcs, settings_per_soc, path):
    with tempfile.TemporaryDirectory() as folder:
        fcb = compiler.system.open_fcb(None, Path(folder))
        for settings in settings_per_soc:
            context, _ = compiler.compile(dlcs, settings)
            compiler.htp.add_to_dlc(context, fcb)
            compiler.htp.free(context)
        path.write_bytes(compiler.system.dlc_binary(fcb))


def _write_log(events, graph, out):
    """Only for a SoC that Hextimate has a model of does the log hold a trace."""
    data = events.get(HEXTIMATE_TRACE, b"").decode(errors="replace")
    start = data.rfind("{", 0, data.find('"traceEvents"')) if '"traceEvents"' in data else None
    trace = {"traceEvents": []} if start is None else json.JSONDecoder().raw_decode(data[start:])[0]
    spans = [
        [int(event["args"].get("id", "0"), 16), event["ts"], event["dur"]]
        for event in trace["traceEvents"]
        if event["ph"] == "X"
    ]
    (out / "qnn-profiling-data_0.log").write_text(json.dumps({"graph": graph, "spans": spans, "usec": []}))


def _write_mapping(schematic, stem):
    from htpflow.toolchains.artifacts.lowering import SPILL
    from htpflow.toolchains.artifacts.schematic import read_schematic

    lowered = read_schematic(schematic.read_text(errors="replace"), str)
    spill = sum(op.traffic.dram_write_bytes for op in lowered.ops.values() if op.kernel == SPILL)
    print(
        f"\n====== DDR bandwidth summary ======\nspill_bytes={spill}\n\nCompleted stage: Completion (12 us)"
    )
    before = {
        index: op._replace(kernel=op.kernel.removeprefix("q::").removeprefix("QNN_"))
        for index, op in lowered.before.items()
    }
    Path(f"{stem}.json").write_text(json.dumps(mapping(lowered.ops)))
    Path(f"{stem}_graph_before.json").write_text(json.dumps(mapping(before)))
    print(f"[1/4]\tProcessing Schematic Files: {schematic.absolute()} /\b\b 1.40 ms\nComplete!")


def mapping(ops):
    """Constants are tensors only, and spills and fills are left out."""
    tensors = {
        _key(op_id): {
            "type": 4 if op.kernel == "$Const" else 3,
            "data_type": _code(op.dtype),
            "dims": op.dims,
        }
        for op_id, op in ops.items()
        if op.dtype
    }
    nodes = {_key(op_id): _node(op_id, op) for op_id, op in ops.items() if op.kernel[0] not in "$@"}
    return {"header": {"artifact_type": "HTP_GRAPH"}, "graph": {"tensors": tensors, "nodes": nodes}}


def _node(op_id, op):
    traffic = {
        f"mem_{name.removesuffix('_bytes')}": {"100": size} for name, size in op.traffic._asdict().items()
    }
    return {
        "type": op.kernel,
        "grouping": op.node,
        "tensor_params": {},
        "scalar_params": {"qnn_op_name": {"1544": op.node}, **traffic},
        "input_names": list(map(_key, op.inputs)),
        "output_names": [_key(op_id)],
    }


def _key(op_id):
    return f"0x{op_id:016x}"


def _code(dtype):
    kind = dtype.rstrip("0123456789")
    return TYPE_KINDS[kind] << 8 | int(dtype.removeprefix(kind), 16) if kind in TYPE_KINDS else 0x7FFFFFFF
