"""qnn-profile-viewer, with the optrace reader or the text reader."""

import json
import sys
from pathlib import Path

from tests.standins.program import load

FLAGS = {
    "--reader": {"required": True},
    "--input_log": {"required": True},
    "--schematic": {},
    "--config": {},
    "--output": {},
}
CYCLES_PER_OP = 1000


def run(args):
    load(args.reader)
    log = json.loads(Path(args.input_log).read_text())
    if Path(args.reader).name == "libQnnHtpProfilingReader.so":
        _print_timings(args.input_log, log["usec"])
    else:
        _write_reports(args, log)


def _print_timings(path, times):
    print(f"Input Log File Location: {path}\nTime Scale: 1e-06\n\nExecute Stats: \n")
    for number, usec in enumerate(times, 1):
        print(f"Execute Stat {number}\n\nNumber of HVX threads used : 4  count")
        print(f"RPC (execute) time : {usec + 50}  us")
        print(f"Accelerator (execute) time (cycles) : {usec * 1000}  cycles")
        print(f"    Input OpId_2 (cycles) : {usec * 1000}  cycles\nAccelerator (execute) time : {usec}  us\n")


def _write_reports(args, log):
    from htpflow.toolchains.artifacts.schematic import read_schematic
    from tests.standins.generator import mapping

    lowered = read_schematic(Path(args.schematic).read_text(errors="replace"), str)
    ops = {op_id: op for op_id, op in lowered.ops.items() if op.kernel[0] != "$"}
    invented = [[op_id, index * CYCLES_PER_OP, CYCLES_PER_OP] for index, op_id in enumerate(ops)]
    spans = [span for span in (invented if log["spans"] is None else log["spans"]) if span[0] in ops]
    if not spans:
        sys.exit("Error: the log holds no optrace payload")
    spans = _slowed(spans, {op_id for op_id, op in ops.items() if args.slow and args.slow in op.node})
    events = [
        {"ph": "X", "name": ops[op_id].kernel, "pid": pid, "tid": 256, "ts": start, "dur": cycles}
        | {"args": {"ID": f"0x{op_id:016x}", "QNN Op Name": ops[op_id].node, "Dims": ops[op_id].dims}}
        for op_id, start, cycles in spans
        for pid in (0, 7)  # The real one, too, writes every op twice.
    ]
    stem = args.output.removesuffix(".json")
    Path(args.output).write_text(json.dumps({"header": {"artifact_type": "OP_TRACE"}, "traceEvents": events}))
    Path(f"{stem}_qnn_htp_analysis_summary.html").write_text("<title>QNN HTP Analysis Summary</title>")
    features = json.loads(Path(args.config).read_text())["features"]
    if features.get("htp_json"):
        Path(f"{stem}_htp.json").write_text(json.dumps(mapping(lowered.ops)))
        Path(f"{stem}_htp_graph_before.json").write_text(json.dumps(mapping(lowered.before)))
    if features.get("qhas_json"):
        Path(f"{stem}_qnn_htp_analysis_summary.json").write_text(_qhas(log, spans))
    print("[12/12]\tQHAS JSON Generation |\b\b 0.52 ms\nComplete!")


def _slowed(spans, slow):
    """The `slow` ops take twice as long, and delay all that start after their end."""
    delays = [(start + cycles, cycles) for op_id, start, cycles in spans if op_id in slow]
    return [
        [op_id, start + sum(more for end, more in delays if end <= start), cycles * (1 + (op_id in slow))]
        for op_id, start, cycles in spans
    ]


def _qhas(log, spans):
    """An estimate has no time, and the real writer stops where it would divide by that."""
    usec, end = log["usec"][0] if log["usec"] else 0, max(start + cycles for _, start, cycles in spans)
    lane = {"type": "HMX", "start_cycle": 0, "end_cycle": end, "cycles_used": sum(span[2] for span in spans)}
    core = {
        "htp_resources": {"data": [lane]},
        "time_us": usec,
        "inf_per_s": usec and 1e6 / usec,
        "timeline_cycles": end,
    }
    text = json.dumps(
        {"header": {"artifact_type": "QHAS"}, "data": {"htp_overall_summary": {"data": [core]}}}
    )
    return text if usec else text[: text.index('"inf_per_s":') + len('"inf_per_s":')]
