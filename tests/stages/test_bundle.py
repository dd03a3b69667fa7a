import re
from dataclasses import replace

import pytest

from htpflow.engine.task import Made
from htpflow.spec import pipeline as spec
from htpflow.stages.bundle import Bundle
from htpflow.stages.quantize import Quantize
from htpflow.toolchains.artifacts.container import members
from htpflow.toolchains.embedded.toolchain import EmbeddedToolchain
from tests.support.bench import Bench, bench_fixture, pipeline
from tests.support.qdq_graphs import float_bias, float_conv, one_conv

pytestmark = pytest.mark.slow

bench = bench_fixture()
SOCS = ("SM8550", "SM8650")


def bundle(*socs, sharing=True, **fields):
    return Bundle(pipeline(*socs or SOCS, bundle=spec.BundleOptions(sharing), **fields))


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
    load = replace(bench.job.actions[-1], function="htpflow.toolchains.embedded.emulator:load_contexts")
    socs = {str(target.soc.id): target.soc.name for target in task.pipeline.targets}
    load = replace(load, inputs={"bundle.dlc": bench.put(bytes(data))}, params={"socs": socs})
    errors = bench.job.run(load).evidence
    checks = {check.id: check for check in task.check(replace(made, evidence={**made.evidence, **errors}))}
    assert (checks["loads-on-x86"].status, checks["loads-on-x86"].subjects) == ("fail", ("SM8650",))


def test_a_new_last_target_compiles_that_soc_alone(bench):
    bench.given(heavy()).make(bundle())
    longer = bundle(*SOCS, "SM8750")
    assert bench.given(heavy()).faults(longer) == {}
    assert [action.params["target"]["soc"]["name"] for action in bench.ran] == ["SM8750", "SM8750"]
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


def test_an_fcb_that_lacks_a_target_fails(bench):
    made = bench.given(heavy()).make(bundle())
    (check,) = (check for check in bundle(*SOCS, "SM8750").check(made) if check.status == "fail")
    assert (check.id, check.subjects) == ("one-per-target", ("SM8750",))


def test_a_context_of_another_model_fails(bench):
    """The library appends it without a word."""
    other = bench.given(one_conv(channels=1024, size=2)).make(Quantize(pipeline())).files["model.dlc"]
    task = bundle(sharing=False)
    made = bench.given(heavy()).make(task)
    append = next(action for action in reversed(bench.job.actions) if "base.dlc" in action.inputs)
    mixed = bench.job.run(replace(append, inputs={**append.inputs, "model/model.dlc": other}))
    made = Made(mixed.files, {**made.evidence, "contexts": mixed.evidence["contexts"]})
    failed = {check.id: check.subjects for check in task.check(made) if check.status == "fail"}
    assert failed == {"same-io": ("SM8650",), "bundled-contexts": ("SM8650",)}


def test_a_float_kernel_in_a_bundled_context_fails(bench):
    (check,) = bench.given(float_bias()).faults(bundle("SM8650")).values()
    assert check.id == "bundled-contexts"
    assert "In the FCB's SM8650 context: add_bias runs as q::Add.fp16" in check.message


def test_targets_that_can_share_no_weights_are_a_warning(bench):
    (check,) = bench.given(heavy()).faults(bundle("SM8450", "SM8650")).values()
    assert (check.id, check.status) == ("bytes-saved", "warn")
