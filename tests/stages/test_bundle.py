import copy
import re
from dataclasses import replace

import pytest

from htpflow.spec import pipeline as spec
from htpflow.stages.bundle import Bundle
from htpflow.toolchains.container import members
from htpflow.toolchains.embedded import EmbeddedToolchain
from tests.support.bench import Bench, bench_fixture, pipeline
from tests.support.qdq_graphs import float_conv, one_conv

bench = bench_fixture()
SOCS = ("SM8550", "SM8650")


def bundle(*socs, sharing=True, **fields):
    return Bundle(pipeline(*socs or SOCS, bundle=spec.Bundle(sharing), **fields))


def heavy():
    return one_conv(channels=1024, size=1)


def test_shared_weights_are_stored_once_and_the_gate_says_they_never_ran(bench):
    checks = bench.given(heavy()).checks(bundle())
    assert bench.faults(bundle()) == {}
    assert checks["bytes-saved"].data["saved_bytes"] > 1_000_000
    assert checks["loads-on-x86"].status == "skip"
    assert checks["runtime-libraries"].data["by_arch"] == {
        "v73": ["libQnnHtpV73Stub.so", "libQnnHtpV73Skel.so"],
        "v75": ["libQnnHtpV75Stub.so", "libQnnHtpV75Skel.so"],
    }


def test_without_sharing_each_context_loads(bench):
    checks = bench.given(heavy()).checks(bundle(sharing=False))
    assert (checks["loads-on-x86"].status, checks["loads-on-x86"].subjects) == ("pass", SOCS)
    assert checks["bytes-saved"].data["bytes"] > 2 * 1024 * 1024


def test_a_damaged_context_does_not_load(bench):
    task = bundle(sharing=False)
    made = bench.given(heavy()).make(task)
    path = bench.store.path(made.files["bundle.dlc"])
    data, member = bytearray(path.read_bytes()), members(path)["htp.cache.sm8650.0"]
    data[member.span] = bytes(member.size)
    load = replace(bench.job.actions[-1], function=f"{EmbeddedToolchain.__module__}.emulator:load_contexts")
    errors = bench.job.run(replace(load, inputs={"bundle.dlc": bench.put(bytes(data))}, params={})).evidence
    checks = {check.id: check for check in task.check(replace(made, evidence={**made.evidence, **errors}))}
    assert (checks["loads-on-x86"].status, checks["loads-on-x86"].subjects) == ("fail", ("SM8650",))


def test_a_new_last_target_compiles_that_soc_alone(bench):
    bench.given(heavy()).make(bundle())
    longer = bundle(*SOCS, "SM8750")
    assert bench.given(heavy()).faults(longer) == {}
    assert [action.params["target"]["soc"] for action in bench.ran] == ["SM8750", "SM8750"]
    assert longer.causes(bench.job).keys() - bundle().causes(bench.job).keys() == {"target SM8750"}


def test_the_fcb_is_the_same_in_another_store(bench, tmp_path):
    """The library writes uninitialised memory into the op range of each older entry."""
    other = Bench(tmp_path)
    try:
        ours, theirs = (each.given(heavy()).make(bundle()).files["bundle.dlc"] for each in (bench, other))
    finally:
        other.executor.close()
    assert ours == theirs
    assert set(re.findall(rb'OpIndex": (\d+)', bench.store.path(ours).read_bytes())) == {b"0"}


def test_several_graphs_go_into_each_context(bench):
    task = bundle(graphs=(spec.Graph("prefill"), spec.Graph("decode")))
    bench.given(prefill=one_conv(), decode=one_conv(size=1))
    assert (task.name, bench.faults(task)) == ("net:bundle", {})
    names = [
        {graph["name"] for graph in context["graphs"]} for context in bench.make(task).evidence["contexts"]
    ]
    assert names == [{"prefill", "decode"}] * 2


def test_a_refusal_names_its_soc_and_leaves_no_fcb(bench):
    task = bundle("SM8650", "SM8635")
    dlc = bench.given(float_conv()).make(task.needs()[0].needs()[0])
    made = EmbeddedToolchain().bundle(bench.job, [dlc], task.pipeline.targets, True)
    (check,) = task.check(made)
    assert check.message.startswith("conv does not compile for SM8635")
    assert "bundle.dlc" not in made.files


def drop_a_context(evidence):
    del evidence["contexts"][1]


def change_a_scale(evidence):
    evidence["contexts"][1]["graphs"][0]["outputs"][0]["scale"] = 1.0


def fall_back(evidence):
    evidence["lowerings"]["SM8650"]["model"]["float_kernels"] = {"conv": {"q::ConvLayer.fp16.s1.tcm": 1}}


def save_nothing(evidence):
    evidence["separate_bytes"] = [520_000, 520_000]


@pytest.mark.parametrize(
    ("damage", "ids"),
    [
        (drop_a_context, {"one-per-target"}),
        (change_a_scale, {"same-io", "bundled-contexts"}),
        (fall_back, {"bundled-contexts"}),
        (save_nothing, {"bytes-saved"}),
    ],
)
def test_each_check_sees_its_fault(bench, damage, ids):
    made = bench.given(heavy()).make(bundle())
    evidence = copy.deepcopy(made.evidence)
    damage(evidence)
    checks = bundle().check(replace(made, evidence=evidence))
    assert {check.id for check in checks if check.status in ("fail", "warn")} == ids
