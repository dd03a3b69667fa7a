import io
from types import SimpleNamespace

from htpflow.report.progress import Progress
from htpflow.spec.pipeline import Split
from htpflow.stages.checks.split import graph_size
from tests.support.bench import pipeline


def checks(nodes, **fields):
    source = {"nodes": dict.fromkeys(range(nodes)), "added_nodes": dict.fromkeys(range(nodes * 5 // 2))}
    return list(graph_size(source, pipeline(**fields)))


def test_a_long_quantize_is_foretold_with_a_split_that_avoids_it():
    (check,) = checks(5000)
    assert (check.id, check.status, check.data["suggested_parts"]) == ("graph-size", "warn", 3)
    assert checks(5000 // 3, split=Split(3)) == checks(5000, toolchain="sdk") == []

    stream, task = io.StringIO(), SimpleNamespace(name="net:convert")
    Progress(stream).finished(SimpleNamespace(task=task, status="ran", seconds=1, why="", checks=[check]))
    assert "`split: {parts: 3}`" in stream.getvalue()
