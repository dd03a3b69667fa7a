import json
import os
import shutil
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from htpflow.cli import main
from htpflow.engine.action import Action
from htpflow.engine.cache import pruning
from htpflow.engine.cache.memo import Memo
from htpflow.engine.cache.pruning import prune, size_of
from htpflow.engine.store import Store
from tests.support.bench import assert_valid
from tests.support.small import TWO_TARGETS
from tests.support.toy import Step, build, statuses, wait_until

DAY_S = 86_400


@pytest.fixture
def store(tmp_path):
    return Store(tmp_path / "store")


@pytest.fixture
def cache(store, monkeypatch, capsys):
    monkeypatch.setenv("HTPFLOW_CACHE", str(store.root))

    def command(*arguments):
        assert main(["cache", *arguments]) == 0
        out = capsys.readouterr().out
        return json.loads(out) if "--json" in arguments else out

    return command


def large(word, text):
    return Step(word, text, params={"suffix": word * 1_000_000}, max_length=10**7)


def age(store, days):
    for path in store.root.rglob("*"):
        os.utime(path, (time.time() - days * DAY_S,) * 2)


def test_the_least_recently_used_goes_first(tmp_path, text, cache):
    a, b, c = (large(word, text) for word in "abc")
    build(tmp_path, a, b, c)
    build(tmp_path, a)  # With nothing to do, which counts as a use.
    facts = cache("prune", "--max-size", "2500kB", "--json")
    assert 2_000_000 < facts["bytes"] <= 2_500_000
    assert facts["freed_bytes"] > 1_000_000
    assert statuses(build(tmp_path, a, b, c)) == ["fresh", "ran", "fresh"]


def test_results_and_memos_go_by_their_age(tmp_path, text, store, cache):
    old, used, memo = large("a", text), large("b", text), Memo(store.memos / "scope")
    build(tmp_path, old, used)
    memo.put("old", b"1")
    memo.put("used", b"2")
    age(store, days=40)
    build(tmp_path, used)
    memo.get("used")
    cache("prune", "--max-age", "30d")
    assert (memo.get("old"), memo.get("used")) == (None, b"2")
    assert statuses(build(tmp_path, old, used)) == ["ran", "fresh"]


def test_a_blob_stays_while_any_record_names_it(tmp_path, text, store):
    old, used = Step("old", text, params={"suffix": ""}), Step("used", text)
    build(tmp_path, old, used)
    age(store, days=40)
    build(tmp_path, used)
    prune(store, max_age_s=DAY_S)
    assert statuses(build(tmp_path, used, old)) == ["fresh", "ran"]


def test_a_running_build_keeps_what_it_uses_and_only_that(tmp_path, text, store):
    first, other = Step("first", text), large("other", text)
    build(tmp_path, first, other)
    waiting = Step("waiting", first, "wait_for", {"path": str(tmp_path / "go")})
    with ThreadPoolExecutor() as pool:
        running = pool.submit(build, tmp_path, waiting)
        wait_until(lambda: list(tmp_path.glob("go.*")))
        pruned = prune(store, max_bytes=0)
        (tmp_path / "go").touch()
    assert pruned.in_use
    assert statuses(running.result()) == ["fresh", "ran"]
    assert statuses(build(tmp_path, waiting, other)) == ["fresh", "fresh", "ran"]
    assert prune(store, max_bytes=0).left_bytes == 0


def test_builds_stay_right_under_constant_pruning(tmp_path, text, store):
    last = Step("third", Step("second", Step("first", text), params={"suffix": "!"}), params={"suffix": "?"})

    def builds():
        return [result for _ in range(4) for result in build(tmp_path, last).values()]

    with ThreadPoolExecutor() as pool:
        running = pool.submit(builds)
        while not running.done():
            prune(store, max_bytes=0)
            time.sleep(0.005)
    assert all(result.usable for result in running.result())
    assert (tmp_path / "build/toy/third/out.txt").read_text() == "HELLO!?"


def test_the_hit_rate_counts_work_and_not_idle_runs(tmp_path, text, remote, cache):
    assert cache("--json")["hit_rate"] is None
    one, two, three = (Step("it", text, params={"suffix": suffix}) for suffix in "123")
    build(tmp_path / "elsewhere", three, remote=remote)
    for step in (one, two, one, one, one, three):
        build(tmp_path, step, remote=remote)
    facts = cache("--json")
    assert [facts[name] for name in ("local_hits", "shared_hits", "misses", "hit_rate")] == [1, 1, 2, 0.5]
    assert "50% (1 from the store, 1 from a shared cache, 2 run)" in cache()


def test_another_format_is_reported_and_never_pruned(tmp_path, store, cache):
    (store.root / "v2").mkdir(parents=True)
    (store.root / "v2/blob").write_text("12345")
    facts = cache("prune", "--max-size", "0", "--json")
    assert facts["other_formats"] == {"v2": (store.root / "v2/blob").stat().st_blocks * 512}
    (tmp_path / "facts.json").write_text(json.dumps(facts))
    assert_valid("cache", tmp_path / "facts.json")


@pytest.mark.parametrize("arguments", [["prune"], ["--max-size", "1GB"]])
def test_a_prune_needs_both_the_word_and_a_limit(cache, arguments, capsys):
    assert main(["cache", *arguments]) == 2
    assert "--max-size 5GB" in capsys.readouterr().err


@pytest.mark.parametrize("limit", ["--max-size=five", "--max-size=-1GB", "--max-age=30", "--max-age=3y"])
def test_a_bad_limit_is_refused_with_an_example(cache, limit, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["cache", "prune", limit])
    assert "such as" in capsys.readouterr().err


def edit(number, text):
    """One more version of a pipeline whose result takes 1 MB."""
    return Step("it", text, params={"suffix": f"{number:02}" * 500_000}, max_length=10**7)


@pytest.mark.slow
def test_edits_leave_a_bounded_store_that_keeps_the_latest(tmp_path, text, store, cache, monkeypatch):
    monkeypatch.setattr(pruning, "MIN_SPARE_BYTES", 0)
    for number in range(20):
        build(tmp_path, edit(number, text), pin=True)
        facts = cache("--json")
        assert facts["bytes"] <= facts["limit_bytes"] == 2 * facts["pinned_bytes"] < 5_000_000
    assert [statuses(build(tmp_path, edit(n, text))) for n in (18, 17, 0)] == [["restored"]] * 2 + [["ran"]]
    assert "the default; HTPFLOW_CACHE_SIZE" in cache()


def test_no_limit_takes_the_present_or_previous_build_of_any_pipeline(tmp_path, text, monkeypatch):
    monkeypatch.setenv("HTPFLOW_CACHE_SIZE", "0")
    (tmp_path / "store").mkdir()
    (tmp_path / "other").mkdir()
    (tmp_path / "other/store").symlink_to(tmp_path / "store")
    build(tmp_path / "other", edit(9, text), pin=True)
    broken = Step("it", text, "misbehave", {"how": "refuse"})
    for step in (edit(0, text), edit(1, text), edit(1, text), broken, edit(2, text), edit(2, text)):
        build(tmp_path, step, pin=True)
    monkeypatch.setenv("HTPFLOW_CACHE_SIZE", "unlimited")
    found = [statuses(build(tmp_path, edit(number, text))) for number in (2, 1, 9, 0)]
    assert found == [["fresh"], ["restored"], ["restored"], ["ran"]]


def test_a_build_that_was_stopped_and_then_finished_becomes_the_previous_one(tmp_path, store):
    actions = [Action("tests.support.toy_tools:shout", params={"edit": number}) for number in (0, 1)]
    for action, complete in ((actions[0], False), (actions[0], True), (actions[1], True)):
        store.pin(tmp_path, [action], complete=complete)
    assert {action.key for action in actions} <= set(pruning._pinned_names(store))


def test_a_pipeline_whose_folder_is_long_gone_pins_nothing(tmp_path, text, store, cache):
    build(tmp_path, edit(0, text), pin=True)
    age(store, days=40)
    assert cache("--json")["pinned_bytes"] > 1_000_000
    shutil.rmtree(tmp_path / "build")
    assert cache("--json")["pinned_bytes"] == 0


def test_the_store_is_measured_only_when_it_may_be_full(tmp_path, text, monkeypatch):
    build(tmp_path, edit(0, text), pin=True)
    monkeypatch.setattr(pruning, "Contents", None)
    assert [statuses(build(tmp_path, edit(n, text), pin=True)) for n in (0, 1)] == [["fresh"], ["ran"]]


def test_a_real_run_keeps_to_the_limit_and_can_still_undo_its_last_edit(built):
    def profile(soc):
        built.spec(**TWO_TARGETS | {"profile": {"route": "hextimate", "soc": soc}})
        return built.run().ok().ran

    built.env = {"HTPFLOW_CACHE_SIZE": "1kB"}
    before = set((built / ".htpflow/v1/records").iterdir())
    assert (profile("QCS9100"), profile("SA8797")) == ({"profile:QCS9100"}, {"profile:SA8797"})
    assert before - set((built / ".htpflow/v1/records").iterdir())
    assert profile("QCS9100") == set()
    facts = json.loads(built.htpflow("cache", "--json").ok().out)
    assert facts["limit_bytes"] == 1000
    assert facts["bytes"] < 1.2 * facts["pinned_bytes"]


def test_sizes_count_disk_blocks(store):
    store.notes.put("small", b"1")
    (path,) = store.notes.folder.iterdir()
    assert size_of(store.memos) == path.stat().st_blocks * 512 != path.stat().st_size


def test_a_bad_size_in_the_environment_is_refused_with_an_example(monkeypatch, capsys):
    monkeypatch.setenv("HTPFLOW_CACHE_SIZE", "lots")
    assert main(["cache"]) == 2
    assert "such as 5GB" in capsys.readouterr().err
