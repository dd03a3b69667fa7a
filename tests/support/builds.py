"""Build folders as a run leaves them, for the reports to read."""

import json
from itertools import product

from htpflow.checks import passed, skipped, warned, worst
from htpflow.engine.digests import digest_file
from htpflow.profiles.regression import compare_to_baseline, regression_check
from htpflow.report.snapshot import Snapshot
from tests.support.profiles import estimate, hextimate

HOSTILE = "</script><img src=//x onerror=document.title='pwned'>\"&|*a*`[l](u)\x1b[2J\n::error::%0A"


def write_gate(folder, name, *checks, needs=(), size=None, profile=None, trace=None, **labels):
    stage, *qualifiers = name.split(":")
    place = folder.joinpath(stage, *qualifiers)
    place.mkdir(parents=True, exist_ok=True)
    report = {
        "schema": 1,
        "task": f"{folder.name}:{name}",
        "stage": stage,
        "target": qualifiers[0] if qualifiers else None,
        "status": worst(checks),
        "needs": [f"{folder.name}:{need}" for need in needs],
        "figure": "",
        **labels,
        "checks": [check.to_json() for check in checks],
    }
    files = {"gate.json": report, "profile.json": profile and profile.to_json(), "chrometrace.json": trace}
    for file, document in files.items():
        if document:
            (place / file).write_text(json.dumps(document))
    if size is not None:
        (place / ("bundle.dlc" if stage == "bundle" else "context.bin")).write_bytes(bytes(size))


def write_build(folder, size=2000, sqnr=30.0, profile=None):
    """A passing build: model, one context, its verify, and a Hextimate profile."""
    write_gate(folder, "model", passed("valid", "It is valid."))
    write_gate(folder, "context:SM8550", passed("spill", "No spill."), needs=["model"], size=size)
    close = passed("sqnr", "Close.", sqnr_db=sqnr, outputs={"y": sqnr})
    write_gate(folder, "verify:SM8550", close, needs=["model", "context:SM8550"])
    profile = profile or estimate(conv=9000, add=1000)
    write_gate(folder, f"profile:{profile.soc}", needs=["model"], profile=profile, trace=hextimate())
    return Snapshot.read(folder, digest_file)


def write_crowded_build(folder):
    """Six targets of three parts, long names and a long message. Returns the previous build."""
    long = "/model/layers.23/self_attn/rotary_emb/" + "VeryLongNodeName_" * 12 + "MatMul_output_0"
    previous = write_build(folder, profile=estimate(conv=9000, **{long: 1000}))
    slower = estimate(conv=9000, **{long: 4000})
    grew = regression_check(compare_to_baseline(slower, previous.gates["profile:SA8255"].profile), 2)
    write_gate(folder, "profile:SA8255", grew, needs=["model"], profile=slower, trace=hextimate(long))
    for soc, part in product(("SM8450", "SM8650", "SM8750", "SM8850", "QCS6490", "QCS9100"), (1, 2, 3)):
        context, labels = f"context:{soc}:prefill_of_a_long_prompt:part{part}", {"figure": long}
        check = warned("spill", f"{long} spills. " * 3, [long]) if part == 2 else passed("spill", long)
        write_gate(
            folder, context, check, skipped("loads", long), needs=["model"], size=9000 * part, **labels
        )
    close = passed("sqnr", "Close.", sqnr_db=30, outputs={long: 30, "y": 41})
    write_gate(folder, "verify:SM8550", close, needs=["context:SM8550"])
    return previous
