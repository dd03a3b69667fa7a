"""The toy pipeline on a real scheduler and real workers."""

import os
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from htpflow.engine.action import Action
from htpflow.engine.cache.digest_cache import DigestCache
from htpflow.engine.cluster.resources import offered, shortfall, wanted
from htpflow.engine.cluster.service import Request
from htpflow.engine.digests import digest_bytes
from htpflow.engine.identity import versions
from htpflow.errors import InputError, ToolError
from htpflow.toolchains.capabilities import Capabilities
from htpflow.toolchains.sdk.installation import Installation
from tests.support.cluster import running_cluster
from tests.support.project import ROOT
from tests.support.s3 import free_port
from tests.support.toy import Chain, Reader, Step, build, is_alive, statuses, wait_until

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("cluster")]


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """`good` differs only in code that no Action reaches, and `forked` in code that all do."""
    folder = tmp_path_factory.mktemp("cluster")
    for name in ("htpflow", "schemas"):
        shutil.copytree(ROOT / name, folder / "fork" / name)
    shutil.copytree(folder / "fork", folder / "restyled")
    for path in ("fork/htpflow/errors.py", "restyled/htpflow/report/html/page.py"):
        with (folder / path).open("a") as source:
            source.write("# changed\n")
    (folder / "restyled/tests").symlink_to(ROOT / "tests")
    with running_cluster(folder) as cluster:
        cluster.start(
            "good", "--jobs", "2", "--memory", "2GB", "--device", "phone", PYTHONPATH=str(folder / "restyled")
        )
        cluster.start("forked", "--memory", "64GB", PYTHONPATH=str(folder / "fork"))
        cluster.wait_for("good", "forked")
        yield cluster


@pytest.fixture
def text(tmp_path):
    """New in each test, since the workers keep their stores."""
    (tmp_path / "text").write_text(digest_bytes(bytes(tmp_path))[:8])
    return tmp_path / "text"


@pytest.fixture
def run(tmp_path, remote, cluster, monkeypatch):
    monkeypatch.setenv("HTPFLOW_CLUSTER_WAIT", "30")
    return lambda *tasks, **options: build(
        tmp_path, *tasks, remote=remote, scheduler=cluster.address, **options
    )


def shown(folder, word):
    return (folder / "build/toy" / word / "out.txt").read_text()


def test_workers_build_and_one_with_other_code_is_refused_by_name(
    tmp_path, text, remote, run, cluster, capsys
):
    last = Reader("reader", Chain("chain", text, params={"suffix": "?"}), params={"suffix": "!"})
    assert statuses(run(last)) == ["ran", "ran"]
    assert shown(tmp_path, "reader") == f"{text.read_text().upper()}?!"
    assert capsys.readouterr().err == "worker forked is refused: it runs other htpflow code.\n"
    assert not list(cluster.store("forked").glob("records/*"))
    assert statuses(build(tmp_path / "other", last, remote=remote)) == ["restored", "restored"]


def test_a_crash_fails_its_task_with_its_log_and_the_worker_goes_on(tmp_path, text, run):
    crash, refusal = (Step(how, text, "misbehave", {"how": how}) for how in ("segfault", "refuse"))
    results = run(crash, refusal, Step("after", text))
    assert str(results["segfault"].error) == "on worker good, the tool crashed (Segmentation fault)."
    assert "before the end" in (tmp_path / "build/toy/segfault/error.log").read_text()
    assert type(results["refuse"].error) is InputError
    assert results["after"].status == "ran"


def test_a_worker_that_lacks_a_module_of_the_users_does_not_run_the_action(tmp_path, text, run, monkeypatch):
    (tmp_path / "my_pass.py").write_text("")
    monkeypatch.syspath_prepend(tmp_path)
    error = run(Step("mine", text, params={"module": "my_pass"}))["mine"].error
    assert "on worker good, my_pass is missing or differs" in str(error)


def test_a_device_result_comes_back_but_gets_no_shared_record(text, remote, run):
    assert statuses(run(Step("measured", text, options={"needs": ("device:phone",)}))) == ["ran"]
    assert not list(remote.glob("v1/records/*"))


def test_inputs_that_the_cache_has_lost_are_sent_or_made_again(tmp_path, text, remote, run):
    chain = Chain("chain", text, params={"suffix": "?"})
    build(tmp_path / "other", chain, remote=remote)
    run(chain)
    shutil.rmtree(remote / "v1/blobs")
    assert statuses(run(Reader("reader", chain))) == ["fresh", "ran"]
    assert shown(tmp_path, "reader") == f"{text.read_text().upper()}?"


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"memory_bytes": 10**10}, "good has 2.0 GB of memory, not 10.2 GB"),
        ({"tools": {"numpy": "1.0"}}, f"good has numpy {versions('numpy')['numpy']}, not 1.0"),
    ],
)
def test_an_action_that_no_worker_can_take_fails_and_says_why(text, run, monkeypatch, options, words):
    monkeypatch.setenv("HTPFLOW_CLUSTER_WAIT", "1")
    error = run(Step("big", text, options=options))["big"].error
    assert type(error) is ToolError
    assert words in str(error)
    assert "forked runs other htpflow code" in str(error)


def test_a_stopped_worker_ends_its_tool_and_the_action_goes_to_one_that_joins(tmp_path, text, run, cluster):
    step = Step(
        "slow", text, "wait_for", {"path": str(tmp_path / "go")}, options={"needs": ("device:spare",)}
    )
    cluster.start("leaver", "--device", "spare")
    with ThreadPoolExecutor() as pool:
        running = pool.submit(run, step)
        try:
            wait_until(lambda: list(tmp_path.glob("go.*")))
            tool = next(tmp_path.glob("go.*")).suffix[1:]
            cluster.start("joiner", "--device", "spare")
            os.kill(cluster.workers["leaver"].pid, signal.SIGTERM)
            assert cluster.workers["leaver"].wait() == 0
            wait_until(lambda: not is_alive(tool))
        finally:
            (tmp_path / "go").touch()
    assert statuses(running.result()) == ["ran"]
    assert list(cluster.store("joiner").glob("records/*"))
    cluster.workers["joiner"].terminate()


def test_a_lost_scheduler_ends_the_wait(tmp_path, text, remote):
    with running_cluster(tmp_path) as cluster, ThreadPoolExecutor() as pool:
        running = pool.submit(build, tmp_path, Step("it", text), remote=remote, scheduler=cluster.address)
        wait_until(lambda: list(remote.glob("v1/blobs/*")))
        cluster.scheduler.kill()
    assert "lost the scheduler" in str(running.result()["it"].error)


def test_a_worker_listens_only_where_its_scheduler_is(cluster):
    sockets = psutil.Process(cluster.workers["good"].pid).net_connections()
    assert {each.laddr.ip for each in sockets if each.status == "LISTEN"} == {"127.0.0.1"}


def test_without_a_scheduler_the_error_says_so(tmp_path, text, remote, monkeypatch):
    monkeypatch.setenv("HTPFLOW_CLUSTER_WAIT", "0.2")
    results = build(tmp_path, Step("it", text), remote=remote, scheduler=f"tcp://127.0.0.1:{free_port()}")
    assert "no Dask scheduler answers at tcp://127.0.0.1" in str(results["it"].error)


@pytest.mark.parametrize(
    ("fields", "why"),
    [
        ({"needs": ("toolchain:embedded", "device:a"), "tools": versions("numpy", "no-such-tool")}, None),
        ({"needs": ("toolchain:sdk",)}, "lacks toolchain:sdk"),
        ({"needs": ("device:b",)}, "was not started with --device b"),
        ({"tools": {"qairt": "2.51", "bin/tool": "0" * 32}}, "has qairt 2.50, not 2.51"),
    ],
)
def test_a_worker_falls_short_only_of_what_it_lacks(fields, why):
    offer = offered(10**9, ["embedded"], ["a"], {"qairt": "2.50"})
    assert shortfall(wanted(Action("m:f", **fields)), offer) == why


def test_a_plain_dask_worker_is_refused():
    assert shortfall(wanted(Action("m:f")), {}) == "was not started with `htpflow worker`"


def test_an_action_keeps_its_key_on_the_way():
    action = Action("m:f", params={"shape": (1, 2), "name": "größe"}, tools={"a": "1"}, needs=("device:a",))
    assert Request.decode(Request(action, False, None).encode()).action.key == action.key


def test_a_worker_uses_its_own_sdk_if_that_has_the_same_files(tmp_path):
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/tool").write_bytes(b"same")
    capabilities = Capabilities(False, Installation(tmp_path, "2.50", "1"), DigestCache(None))
    action = Action("m:f", tools={"bin/tool": digest_bytes(b"same")}, extras={"sdk": {"root": "/elsewhere"}})
    assert capabilities.localise(action).extras["sdk"]["root"] == str(tmp_path)
    (tmp_path / "bin/tool").write_bytes(b"patched")
    with pytest.raises(ToolError, match="bin/tool is not the one"):
        capabilities.localise(action)
