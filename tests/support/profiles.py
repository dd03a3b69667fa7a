"""Small profiles in every format, laid out as the vendor's tools lay them out, with figures of our own."""

import argparse
import io
import json
from pathlib import Path

import jsonschema

from htpflow.profiles.profile import Op, Profile, Total
from htpflow.profiles.read import read_profile

ROOT = Path(__file__).parents[2]


def validate(document, schema):
    jsonschema.validate(document, json.loads((ROOT / "schemas" / f"{schema}.schema.json").read_text()))


def command(module, *arguments):
    parser = argparse.ArgumentParser()
    module.add_arguments(parser)
    return module.run(parser.parse_args([str(argument) for argument in arguments]))


def read(content, **options):
    text = content if isinstance(content, str) else json.dumps(content)
    return read_profile(io.BytesIO(text.encode()), **options)


def estimate(soc="SA8255", **cycles):
    """A Hextimate profile of nodes that run one after another at 1 GHz."""
    total = sum(cycles.values())
    ops = tuple(Op(node, f"q::{node.title()}", cycles=cost) for node, cost in cycles.items())
    return Profile("hextimate", soc, False, Total(total, total, total / 1000), ops)


def moved_transpose():
    """441 cycles slower, while a transpose of 3,700 cycles goes from no node to `head`."""
    before = (
        Op("conv", "q::Conv", cycles=6000),
        Op("head", "q::Add", cycles=1000),
        Op(None, "q::Transpose", cycles=3700),
    )
    after = Op("conv", "q::Conv", cycles=6002), before[1], Op("head", "q::Transpose", cycles=4222)
    return [
        Profile("hextimate", "SA8255", False, Total(cycles, sum(op.cycles for op in ops)), ops)
        for cycles, ops in ((9000, before), (9441, after))
    ]


def static(soc="SM8550", spill=0, **dram):
    ops = tuple(Op(node, "q::Conv", dram_read_bytes=size) for node, size in dram.items())
    return Profile("static", soc, False, Total(dram_read_bytes=sum(dram.values()), spill_bytes=spill), ops)


def optrace(old=False):
    """conv runs 100 cycles on HMX, then add in two slices of 30 and 50 on HVX: 160 elapsed, 180 of work."""
    events = [{"ph": "X", "name": "$Const", "pid": 0, "tid": 1, "ts": 900, "dur": 5, "args": {}}]
    uses = [
        ("conv", 5, "q::Conv", 256, 0, 100),
        ("add", 6, "q::Add", 512, 100, 30),
        ("add", 6, "q::Add", 513, 110, 50),
    ]
    for node, pid, kernel, tid, start, cycles in uses:
        args = {
            "ID": hex(pid),
            "QNN Op Name": node,
            "Dims": [1, 8],
            "Data Type": "QUInt8",
            "Duration (cycles)": 77,
        }
        if old:
            args = {"opid": hex(pid), "outputs": [{"dims": [1, 8], "dtype": "QUInt8"}], "cyc/pkt": "N/A"}
        event = {
            "ph": "X",
            "name": kernel,
            "tid": tid,
            "ts": start + old * 8 * 10**10,
            "dur": cycles,
            "args": args,
        }
        lane = {"name": "Type: HMX" if tid == 256 else "Type: HVX"}
        events += [
            {**event, "pid": 0},
            {**event, "pid": pid},
            {"ph": "M", "name": "process_name", "pid": pid, "args": {"name": node}},
            {"ph": "M", "name": "thread_name", "pid": 0, "tid": tid, "args": lane},
        ]
    return {"traceEvents": [*events, {"ph": "C", "name": "DRAM read", "pid": 0, "ts": 0, "args": {"": 9}}]}


def hextimate(node="conv"):
    """A weight's transfer in three steps, then the convolution, which ends at cycle 1,000."""

    def event(name, op_id, tid, start, cycles, dram):
        args = {"id": op_id, "runlist_idx": 0, "node": node, "dims": [], "bw_info": {"dram_read": dram}}
        return {"name": name, "ph": "X", "pid": 0, "tid": tid, "ts": start, "dur": cycles, "args": args}

    lanes = {0: "FG:", 5: "DMA:"}
    return {
        "Hextimate Configuration": {"soc_type": "SA8255", "sim_core_freq": 500},
        "traceEvents": [
            event("default_dma_start (q::weights_to_vtcm)", "0x100000019", 0, 0, 150, 4096),
            event("default_dma (q::weights_to_vtcm)", "0x100000019", 5, 150, 250, 4096),
            event("default_dma_sync (q::weights_to_vtcm)", "0x200000019", 0, 300, 150, 0),
            event("q::Conv", "0x300000019", 0, 450, 550, 0),
            *(
                {"name": "thread_name", "ph": "M", "pid": 0, "tid": tid, "args": {"name": name}}
                for tid, name in lanes.items()
            ),
        ],
    }


def qhas(time_us=40, instances=True):
    lanes = [
        {"type": "HMX", "start_cycle": 1000, "end_cycle": 1100, "cycles_used": 100, "dram_read": 64},
        {"type": "HVX", "start_cycle": 1100, "end_cycle": 1160, "cycles_used": 80, "dram_read": 0},
    ]
    summary = {
        "htp_resources": {"data": lanes},
        "percent_utilization": 50,
        "time_us": time_us,
        "inf_per_s": 1,
    }
    uses = [("conv", "q::Conv", 100), ("add", "q::Add", 30), ("add", "q::Add", 50)]
    tables = {
        "htp_overall_summary": [{**summary, "timeline_cycles": 160, "total_dram_read": 64}],
        "qnn_op_types": [{"op": "Conv2d", "cycles": 100, "num_htp_ops": 1}],
        "qnn_op_instances_nodes": [{"qnn_op": "conv", "cycles": 100, "num_htp_ops": 1}],
        "htp_op_types": [{"op": "q::Conv", "cycles": 100, "instances": 1}],
        "htp_op_instances": [{"qnn_op": n, "htp_op": k, "cycles": c} for n, k, c in uses if instances],
    }
    return {
        "header": {"artifact_type": "QHAS"},
        "data": {name: {"data": rows} for name, rows in tables.items()},
    }


def mapping(**extra):
    params = {"qnn_op_name": {"1544": "conv"}, "mem_dram_read": {"100": 64}, **extra}
    node = {"type": "q::Conv.fp16", "grouping": "conv", "scalar_params": params}
    return {
        "graph": {"tensors": {"0x1": {"data_type": 534, "dims": [1, 8]}}, "nodes": {"0x1": node, "0x2": node}}
    }


def _events(conv, usec):
    return [
        ("Number of HVX threads used", 4, "count"),
        ("RPC (execute) time", 900, "us"),
        ("Accelerator (execute) time (cycles)", conv + 10, "cycles"),
        ("Input OpId_2 (cycles)", 10, "cycles"),
        ("a:b, c:OpId_7 (cycles)", conv, "cycles"),
        ("OpId_9 (cycles)", 0, "cycles"),
        ("Accelerator (execute) time", usec, "us"),
    ]


RUNS = ((3000, 90), (1000, 30), (1200, 34), (1100, 32))


def viewer_text(runs=RUNS):
    lines = [
        "Input Log File Location: x.log",
        "Init Stats:",
        "    NetRun: 17 us",
        "RPC (load binary) time : 8  us",
    ]
    for number, run in enumerate(runs, 1):
        lines += [f"Execute Stat {number}", "", *(f"{name} : {n}  {unit}" for name, n, unit in _events(*run))]
    return "\n".join([*lines, "Unknown event type :   object", ""])


def viewer_csv(provider=False):
    """The provider's dialect has no preamble and no spaces, and repeats each inference's cycles."""
    header = ["Msg Timestamp", "Message", "Time", "Unit of Measurement", "Timing Source", "Event Level"]
    rows = [[*header, "Event Identifier"], [0, "UNKNOWN", "UNKNOWN", "OBJECT", "BACKEND", "ROOT", "Unknown"]]
    for run in RUNS:
        events = _events(*run)
        for name, value, unit in [*events[:-1], events[2], events[-1]] if provider else events:
            rows.append([0, "EXECUTE", value, unit.upper(), "BACKEND", "ROOT", name])
    lines = [("," if provider else ", ").join(map(str, row)) for row in rows]
    return "\n".join([*([] if provider else ["Time Scale, 1e-06"]), *lines, ""])


def llama_line(generation=5, op="MUL_MAT", usec=10, pmu=None, names="w x (view) -> out"):
    dims, types, strides = "64:32 x 64:1 -> 32:1", "q4_0 x f32 -> f32", "18:36 x 4:256! -> 4:128"
    timing = f"usec {usec} cycles {usec * 1500}" + (" start 7 mhz 1500.0" if generation >= 3 else "")
    timing += f" pmu [{','.join(str(pmu + index) for index in range(8))}]" if pmu is not None else ""
    early = f"op-usec {usec} op-cycles {usec * 1500} op-pkts 9 (1.5) call-usec 99"
    text = [
        f"{op} w 64:32:1:1 x in put 64:1:1:1 -> out 32:1:1:1 : {early}",
        f"profile-op {op}: {names} : {dims} : {types} : {strides} : HTP0 x HTP0 -> HTP0 : {early}",
        *[f"profile-op {op}: {names} : {dims} : {types} : {strides} : {timing}"] * 2,
        *[f"profile-op {op}|{names}|{dims}|{types}|{strides}|hmx-tiled vtcm 8|{timing}"] * 2,
    ][generation]
    return f"0.01.002.003 D ggml-hex: HTP0:0 {text}\n"
