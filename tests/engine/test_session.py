import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from htpflow.errors import InputError, ToolError
from tests.support.toy import Step, build, is_alive, statuses, wait_until


@pytest.fixture
def text(tmp_path):
    (tmp_path / "text").write_text("hello")
    return tmp_path / "text"


@pytest.fixture
def last(text):
    return Step("second", Step("first", text), params={"suffix": "!"})


def shown(folder, word="second"):
    return (folder / "build/toy" / word / "out.txt").read_text()


def test_a_second_run_and_a_touch_run_nothing(tmp_path, text, last):
    assert statuses(build(tmp_path, last)) == ["ran", "ran"]
    text.touch()
    assert statuses(build(tmp_path, last)) == ["fresh", "fresh"]
    assert shown(tmp_path) == "HELLO!"


def test_new_bytes_under_the_old_mtime_and_size_are_noticed(tmp_path, text, last):
    build(tmp_path, last)
    build(tmp_path, last)  # By now the file has settled, so its digest is cached.
    before = text.stat()
    text.write_text("world")
    os.utime(text, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert statuses(build(tmp_path, last)) == ["ran", "ran"]
    assert shown(tmp_path) == "WORLD!"


def test_equal_bytes_stop_the_rebuild(tmp_path, text, last):
    build(tmp_path, last)
    text.write_text("Hello\n")
    assert statuses(build(tmp_path, last)) == ["ran", "fresh"]


def test_undoing_an_edit_restores(tmp_path, text, last):
    build(tmp_path, last)
    build(tmp_path, replace(last, params={"suffix": "?"}))
    assert statuses(build(tmp_path, last)) == ["fresh", "restored"]
    assert shown(tmp_path) == "HELLO!"


def test_force_runs_despite_the_store(tmp_path, last):
    build(tmp_path, last)
    assert statuses(build(tmp_path, last, force=True)) == ["ran", "ran"]


def test_a_damaged_file_in_the_build_folder_is_restored_and_never_flows_on(tmp_path, last):
    build(tmp_path, last.source)
    (tmp_path / "build/toy/first/out.txt").write_text("JUNK!")
    assert statuses(build(tmp_path, last)) == ["restored", "ran"]
    assert (shown(tmp_path, "first"), shown(tmp_path)) == ("HELLO", "HELLO!")


@pytest.mark.parametrize("kind", ["blobs", "records", "memos/notes"])
def test_damage_in_the_store_never_reaches_the_build_folder(tmp_path, last, kind):
    build(tmp_path, last)
    for path in (tmp_path / "store/v1" / kind).iterdir():
        path.chmod(0o644)
        path.write_bytes(path.read_bytes()[:-1] + b"#")
    shutil.rmtree(tmp_path / "build")
    assert statuses(build(tmp_path, last)) == ["restored" if kind == "memos/notes" else "ran"] * 2
    assert shown(tmp_path) == "HELLO!"


def test_a_failed_gate_keeps_its_artifact_blocks_the_rest_and_fails_again(tmp_path, text):
    last = Step("second", Step("first", text, max_length=3))
    assert statuses(build(tmp_path, last)) == statuses(build(tmp_path, last)) == ["failed", "blocked"]
    assert shown(tmp_path, "first") == "HELLO"
    assert json.loads((tmp_path / "build/toy/first/gate.json").read_text())["status"] == "fail"


def test_a_changed_threshold_rewrites_the_gate_and_runs_nothing(tmp_path, text):
    build(tmp_path, Step("first", text, max_length=3))
    assert statuses(build(tmp_path, Step("first", text))) == ["fresh"]
    assert json.loads((tmp_path / "build/toy/first/gate.json").read_text())["status"] == "pass"


@pytest.mark.parametrize(
    ("how", "kind", "words"),
    [
        ("segfault", ToolError, "crashed (Segmentation fault)"),
        ("exit", ToolError, "without a result"),
        ("raise", ToolError, "unexpected KeyError"),
        ("refuse", InputError, "no good"),
    ],
)
def test_a_broken_tool_caches_nothing_and_leaves_only_its_log(tmp_path, text, how, kind, words):
    result = build(tmp_path, Step("bad", text, "misbehave", {"how": how}))["bad"]
    assert type(result.error) is kind
    assert words in str(result.error)
    assert [path.name for path in (tmp_path / "build/toy/bad").iterdir()] == ["error.log"]
    assert "before the end" in (tmp_path / "build/toy/bad/error.log").read_text()
    assert not list(tmp_path.glob("store/v1/records/*")) + list(tmp_path.glob("store/v1/tmp/*"))


def test_a_hung_tool_is_ended_with_its_children(tmp_path, text, monkeypatch):
    monkeypatch.setenv("HTPFLOW_TIMEOUT", "2")
    step = Step("bad", text, "misbehave", {"how": "hang", "path": str(tmp_path / "pids")})
    assert "stopped after 2 s" in str(build(tmp_path, step)["bad"].error)
    wait_until(lambda: not any(map(is_alive, (tmp_path / "pids").read_text().split())))


def test_an_action_may_set_a_shorter_time_limit(tmp_path, text):
    step = Step(
        "bad", text, "misbehave", {"how": "hang", "path": str(tmp_path / "pids")}, options={"timeout_s": 1}
    )
    assert "stopped after 1 s, and may hang" in str(build(tmp_path, step)["bad"].error)


def test_an_input_edited_while_its_stage_runs_publishes_nothing(tmp_path, text):
    result = build(tmp_path, Step("bad", text, "misbehave", {"how": "edit", "path": str(text)}))["bad"]
    assert "changed during the run" in str(result.error)
    assert not list(tmp_path.glob("store/v1/records/*"))


def test_runs_at_once_run_each_action_once(tmp_path, last):
    with ThreadPoolExecutor(3) as pool:
        runs = list(pool.map(lambda _: statuses(build(tmp_path, last)), range(3)))
    assert [column.count("ran") for column in zip(*runs, strict=True)] == [1, 1]
    assert shown(tmp_path) == "HELLO!"


def test_a_missing_input_suggests_its_neighbour(tmp_path, text):
    error = build(tmp_path, Step("first", tmp_path / "txet"))["first"].error
    assert "does not exist. Did you mean 'text'?" in str(error)


def test_a_store_of_another_format_is_left_alone(tmp_path, last):
    build(tmp_path, last)
    (tmp_path / "store/v1").rename(tmp_path / "store/v2")
    before = sorted((tmp_path / "store/v2").rglob("*"))
    assert statuses(build(tmp_path, last)) == ["ran", "ran"]
    assert sorted((tmp_path / "store/v2").rglob("*")) == before
