import json
import zipfile

import pytest

from htpflow.stages.context import Context
from htpflow.toolchains import contents as module
from htpflow.toolchains.embedded.toolchain import EmbeddedToolchain
from tests.support.bench import bench_fixture, pipeline
from tests.support.qdq_graphs import one_conv

bench = bench_fixture()


@pytest.fixture(scope="module")
def artifacts(bench):
    spec = pipeline("SM8650", "SM8750")
    context = Context(spec, target=spec.targets[0])
    dlc = bench.given(one_conv(channels=256)).make(*context.needs())
    fcb = EmbeddedToolchain().bundle(bench.job, [dlc], spec.targets, True)
    files = {**dlc.files, **bench.make(context).files, **fcb.files}
    return {name: bench.store.path(file) for name, file in files.items()}


@pytest.mark.parametrize(
    ("name", "kind", "lines"),
    [
        ("model.dlc", "dlc", ["1 Conv2d", "model.params.bin"]),
        ("context.bin", "context", ["SM8650: v75", "graph model (vtcm_mb 8)"]),
        ("bundle.dlc", "fcb", ["SM8650: v75", "SM8750: v79", "Weights shared between SoCs"]),
    ],
)
def test_each_kind_is_listed(project, artifacts, name, kind, lines):
    text = project.htpflow("inspect", artifacts[name]).ok().out
    for line in (*lines, "input  x: uint8 [1, 256, 8, 8], scale 0.05, offset -128"):
        assert line in text
    assert json.loads(project.htpflow("inspect", artifacts[name], "--json").ok().out)["kind"] == kind


def test_containers_are_listed_with_no_compiler(artifacts, monkeypatch):
    monkeypatch.setattr(module, "compiler_problem", lambda: "No compiler.")
    assert {each["soc"] for each in module.contents(artifacts["bundle.dlc"])["contexts"]} == {
        "SM8650",
        "SM8750",
    }
    listed = module.contents(artifacts["model.dlc"])
    assert (listed["graphs"], "model.params.bin" in listed["members"]) == (None, True)


def test_junk_gets_one_message_and_exit_2(project, artifacts):
    with zipfile.ZipFile(project / "other.zip", "w") as archive:
        archive.writestr("readme", "text")
    (project / "empty").touch()
    (project / "text").write_text("not a binary\n" * 100)
    (project / "cut.dlc").write_bytes(artifacts["model.dlc"].read_bytes()[:5000])
    (project / "cut.bin").write_bytes(artifacts["context.bin"].read_bytes()[:5000])
    for name in ("other.zip", "empty", "text", "cut.dlc", "cut.bin", "absent"):
        outcome = project.htpflow("inspect", name)
        assert (outcome.code, outcome.out, len(outcome.err.splitlines())) == (2, "", 1), name
        assert name in outcome.err
