import threading
from contextlib import closing

import pytest

from htpflow.engine.action import Action
from htpflow.engine.execution.admission import Admission
from htpflow.engine.execution.executor import LocalExecutor
from htpflow.engine.execution.processes import Processes
from htpflow.engine.store import Store
from tests.support.toy import wait_until


@pytest.mark.parametrize("fork", [True, False])
def test_each_action_has_its_own_process_and_folder(tmp_path, monkeypatch, fork):
    monkeypatch.setenv("TZ", "Asia/Tokyo")
    store = Store(tmp_path)
    executor = LocalExecutor(store)
    executor.processes = Processes(fork=fork)
    actions = [Action("tests.support.toy_tools:where_am_i", {name: store.put(b"x")}) for name in "ab"]
    try:
        first, second = (
            executor.execute(action, force=False, confirm_inputs=lambda: None).outcome.evidence
            for action in actions
        )
    finally:
        executor.close()
    assert first["pid"] != second["pid"]
    assert (first["files"], second["files"], first["zone"]) == (["a", "scratch"], ["b", "scratch"], "UTC")


def test_the_server_imports_what_a_missing_value_asks_for_before_any_call(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "slow_module.py").write_text("open(__file__ + '.imported', 'w').close()")
    store = Store(tmp_path / "store")
    with closing(Processes()) as processes:
        store.on_miss = processes.warm_up
        assert store.remember("key", lambda: 1, preload=["slow_module"]) == 1
        wait_until((tmp_path / "slow_module.py.imported").exists)
    assert store.remember("other key", lambda: 2, preload=["json"]) == 2  # A closed server is no error.


def test_a_key_covers_content_and_tools_but_not_order_or_places():
    action = Action("m:f", params={"a": 1, "b": 2}, tools={"numpy": "2"})
    assert action.key == Action("m:f", params={"b": 2, "a": 1}, tools={"numpy": "2"}, extras={"at": "/x"}).key
    assert action.key != Action("m:f", params={"a": 1, "b": 2}, tools={"numpy": "3"}).key
    assert action.key != Action("m:f", params={"a": 1, "b": 3}, tools={"numpy": "2"}).key


@pytest.mark.parametrize(
    ("first", "second", "together"),
    [
        ({"memory_bytes": 10**8}, {"memory_bytes": 10**8}, True),
        ({"memory_bytes": 10**8}, {"memory_bytes": 10**10}, False),
        ({"needs": ("device:a",)}, {"needs": ("device:b",)}, True),
        ({"needs": ("device:a",)}, {"needs": ("device:a",)}, False),
    ],
)
def test_actions_wait_for_memory_and_for_their_device(monkeypatch, first, second, together):
    monkeypatch.setenv("HTPFLOW_MEMORY_GB", "1")
    admission, admitted = Admission(), threading.Event()

    def enter():
        with admission.admit(Action("m:second", **second)):
            admitted.set()

    with admission.admit(Action("m:first", **first)):
        threading.Thread(target=enter).start()
        assert admitted.wait(30 if together else 0.2) == together
    assert admitted.wait(30)
