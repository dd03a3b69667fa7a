"""Files that real tools wrote. They have no licence, so they live beside the checkout, or not at all."""

import pytest

from htpflow.profiles.figures import costs_by
from htpflow.profiles.read import read_profile
from tests.support.profiles import ROOT, validate

SAMPLES = ROOT.parent / "shared" / "samples"
pytestmark = pytest.mark.skipif(not SAMPLES.is_dir(), reason="no samples beside this checkout")


def sample(pattern):
    (path,) = SAMPLES.glob(pattern)
    profile = read_profile(path)
    validate(profile.to_json(), "profile")
    return profile


def top(profile, grouping):
    return next(iter(costs_by(profile, grouping, "cycles").items()))


@pytest.mark.parametrize(
    ("name", "count", "cycles", "kernel"),
    [
        ("indep8", 4, 3057, ("q::*InputSlice", 2751)),
        ("multithread", 5, 3319252, ("GdnSolvePackage::GdnSolve", 3319252)),
        ("oldstyle", 6, 15453, ("q::ConvLayer.opt.weights_to_vtcm", 6029)),
    ],
)
def test_optraces(name, count, cycles, kernel):
    profile = sample(f"optrace/*{name}*")
    assert (sum(op.count for op in profile.ops), profile.total.work_cycles) == (count, cycles)
    assert top(profile, "kernel") == kernel


def test_mappings():
    counts = {
        "q::ConvLayer_s1.opt": 2,
        "q::ConvLayer.opt.bias_to_vtcm": 2,
        "q::Reshape": 1,
        "q::*InputSlice": 1,
    }
    assert costs_by(sample("mapping/*chain8*"), "kernel", "count") == counts
    rows = [(op.kernel, op.dtypes) for op in sample("mapping/*indep8*").ops]
    assert rows == [("q::ConvLayer.opt.weights_to_vtcm", "QInt8")] * 2


def test_qhas_of_resnet():
    profile = sample("qhas/winml*")
    total = profile.total
    assert (total.usec, total.execute_usec, total.cycles) == (1343, 1132, 1582526)
    assert (total.node_count, total.kernel_count) == (86, 1481)
    assert (top(profile, "op type"), top(profile, "kernel")) == (("Conv2d", 2222294), ("q::Add.tcm", 870347))


def test_qhas_with_two_tables():
    profile = sample("qhas/*indep8*")
    total = profile.total
    assert (total.usec, total.cycles, total.work_cycles) == (410, 104608, 252465)
    assert (total.critical_path_cycles, total.kernel_count) == (101836, 99)
    assert top(profile, "op type") == ("FullyConnected", 184418)


def test_viewer_text():
    profile = sample("logs/*profile_text.txt")
    runs = [(run.work_cycles, run.usec) for run in (profile.runs.cold, *profile.runs.warm)]
    assert runs == [(251974, 428), (118273, 55), (109134, 41)]
    assert (len(profile.ops), top(profile, "node")) == (26, ("MatMul_2", 67827))


def test_provider_csv():
    profile = sample("logs/*.csv")
    runs = [run.work_cycles for run in (profile.runs.cold, *profile.runs.warm)]
    assert runs == [3755250, 3422548, 3391653, 3357073, 3351217]
    assert len(profile.ops) == 79
    assert top(profile, "node") == ("/resnet/embedder/embedder/convolution/Conv_token_1_2", 671293)


def test_llama_cpp_log():
    profile = sample("ggml/*.log")
    assert (sum(op.count for op in profile.ops), profile.total.usec, profile.total.cycles) == (
        12,
        1304,
        1961207,
    )
    assert max((op.max_usec, op.kernel) for op in profile.ops) == (484, "MUL_MAT")
