from htpflow.engine.cache.memo import Memo
from htpflow.engine.history import History, tool_causes
from htpflow.engine.task import Cause


def changes(tmp_path, before, after):
    History(Memo(tmp_path), "net").save(["task"], {"task": {"task": before}})
    return History(Memo(tmp_path), "net").changes("task", {"task": after})


def test_a_new_tool_version_is_named(tmp_path):
    before, after = (tool_causes({"onnxruntime-qnn": version}) for version in ("2.6.0", "2.7.0"))
    assert changes(tmp_path, before, after) == ["onnxruntime-qnn version 2.6.0 -> 2.7.0"]


def test_a_tool_that_was_not_reached_is_no_change(tmp_path):
    assert changes(tmp_path, tool_causes({"numpy": "2"}), {}) == []


def test_a_removed_override_goes_back_to_its_default(tmp_path):
    assert changes(tmp_path, {"fc bits": Cause(4, default=8)}, {}) == ["fc bits 4 -> 8"]


def test_an_upgrade_is_named_first_and_its_new_causes_are_no_edits(tmp_path):
    before = {"bits": Cause(8), "old_pass": Cause(True), "htpflow version": Cause("a", shown=False)}
    after = {"bits": Cause(4), "toolchain": Cause("sdk"), "htpflow version": Cause("b", shown=False)}
    assert changes(tmp_path, before, after) == ["new htpflow version", "bits 8 -> 4"]
