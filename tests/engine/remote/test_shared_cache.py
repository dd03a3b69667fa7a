"""Checkouts `a` and `b` share only a cache."""

import hashlib
import http.server
import json
import shutil
import socket
import threading
import time
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial

import pytest

from htpflow.engine.cache.memo import unseal
from htpflow.engine.digests import digest_bytes
from htpflow.engine.execution.executor import LocalExecutor
from htpflow.engine.records import Attempt
from htpflow.engine.remote.address import Address
from htpflow.engine.remote.cache import SharedCache
from htpflow.engine.remote.entries import Damaged, pack, record_from_json
from htpflow.engine.remote.transport import Transport
from htpflow.engine.session import Session
from htpflow.engine.store import Store
from tests.support.s3 import free_port
from tests.support.toy import Chain, Reader, Step, build, statuses


@pytest.fixture
def a(tmp_path):
    return tmp_path / "a"


@pytest.fixture
def b(tmp_path):
    return tmp_path / "b"


@pytest.fixture
def step(text):
    return Step("first", text)


@pytest.fixture
def chain(text):
    """HELLO? is its intermediate, and HELLO??? its artifact."""
    return Chain("chain", text, params={"suffix": "?"})


@pytest.fixture
def warnings(capsys):
    return lambda: capsys.readouterr().err.splitlines()


def shown(folder, word="first"):
    return (folder / "build/toy" / word / "out.txt").read_text()


def blob(remote, text):
    return remote / "v1/blobs" / hashlib.sha256(text.encode()).hexdigest()


def holds(folder, text):
    return (folder / "store/v1/blobs" / digest_bytes(text.encode())).exists()


def edit_entries(folder, edit):
    for path in folder.iterdir():
        value = json.loads(unseal(path.read_bytes()))["value"]
        path.write_bytes(pack(path.name, edit(value)))


@contextmanager
def web_server(folder, delay_s=0.0, status=None, headers=()):
    class Handler(http.server.SimpleHTTPRequestHandler):
        def send_head(self):
            time.sleep(delay_s)
            return self.send_error(status) if status else super().send_head()

        def end_headers(self):
            for header in headers:
                self.send_header(*header)
            super().end_headers()

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=folder)) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield f"127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def test_a_second_checkout_restores_and_then_needs_the_cache_no_more(a, b, remote, chain, warnings):
    build(a, chain, remote=remote)
    result = build(b, chain, remote=remote)["chain"]
    assert (result.status, result.shared, shown(b, "chain")) == ("restored", True, "HELLO???")
    shutil.rmtree(remote)
    assert statuses(build(b, chain, remote=remote)) == statuses(build(b, chain)) == ["fresh"]
    assert not remote.exists()
    assert warnings() == []


def test_a_fetched_record_is_restored_even_when_its_files_are_in_place(a, remote, step):
    build(a, step, remote=remote)
    shutil.rmtree(a / "store")
    assert statuses(build(a, step, remote=remote)) == ["restored"]


def test_an_intermediate_is_fetched_only_when_an_action_needs_it(a, b, remote, chain):
    build(a, chain, remote=remote)
    assert build(b, chain, remote=remote)["chain"].made.evidence["first_word"] == "HELLO?"
    assert not holds(b, "HELLO?")
    assert statuses(build(b, Reader("reader", chain), remote=remote)) == ["fresh", "ran"]
    assert holds(b, "HELLO?")


def test_an_intermediate_is_fetched_when_a_task_must_read_it(a, b, remote, chain):
    build(a, chain, remote=remote)
    shutil.rmtree(remote / "v1/notes")
    assert statuses(build(b, chain, remote=remote)) == ["restored"]
    assert holds(b, "HELLO?")


@pytest.mark.parametrize("damage", [None, b"HELLO#", b"HELL", b"HELLO" * 1000])
def test_a_lost_or_damaged_artifact_is_built_here_and_the_cache_is_mended(
    a, b, remote, text, warnings, damage
):
    step = Step("first", text, params={"suffix": "!"})
    build(a, step, remote=remote)
    blob(remote, "HELLO!").write_bytes(damage) if damage else blob(remote, "HELLO!").unlink()
    assert statuses(build(b, step, remote=remote)) == ["ran"]
    assert shown(b) == blob(remote, "HELLO!").read_text() == "HELLO!"
    assert len(warnings()) == 1


@pytest.mark.parametrize("field", ["digest", "sha256"])
def test_a_blob_must_match_both_of_its_digests(a, b, remote, step, warnings, field):
    build(a, step, remote=remote)
    blob(remote, "HELLO" if field == "digest" else "OTHER").write_text("HELLO")
    lie = {"digest": digest_bytes(b"OTHER"), "sha256": blob(remote, "OTHER").name}[field]
    edit_entries(
        remote / "v1/records", lambda it: it | {"files": {"out.txt": it["files"]["out.txt"] | {field: lie}}}
    )
    assert statuses(build(b, step, remote=remote)) == ["ran"]
    assert "damaged file" in warnings()[0]


def test_a_record_cannot_lie_about_a_blob_that_is_here_already(a, remote, step, warnings):
    build(a, step, remote=remote)
    shutil.rmtree(a / "store/v1/records")
    lie = {"sha256": "0" * 64}
    edit_entries(remote / "v1/records", lambda it: it | {"files": {"out.txt": it["files"]["out.txt"] | lie}})
    assert statuses(build(a, step, remote=remote)) == ["ran"]
    assert "damaged record" in warnings()[0]


def test_a_chain_of_lost_blobs_is_made_again_from_its_start(a, b, remote, chain, warnings):
    build(a, chain, remote=remote)
    shutil.rmtree(remote / "v1/blobs")
    assert statuses(build(b, chain, remote=remote)) == ["ran"]
    assert shown(b, "chain") == "HELLO???"
    assert len(warnings()) == 1


def test_when_a_lost_intermediate_comes_out_differently_all_that_used_it_follows(a, b, remote, chain):
    chain = replace(chain, function="roll")
    build(a, chain, remote=remote)
    blob(remote, shown(a, "chain").removesuffix("??")).unlink()
    reader = Reader("reader", chain, params={"suffix": "!"})
    assert all(result.usable for result in build(b, reader, remote=remote).values())
    assert shown(b, "chain")[:-2] == shown(b, "reader")[:-1] != shown(a, "chain")[:-2]
    assert statuses(build(b, reader, remote=remote)) == ["fresh", "fresh"]


def test_work_after_the_tasks_sees_a_lost_blob_made_again(a, b, remote, chain, capsys):
    """As `package` does. The blob comes out differently, so the task's artifact must follow it."""
    chain = replace(chain, function="roll")
    build(a, chain, remote=remote)
    blob(remote, shown(a, "chain").removesuffix("??")).unlink()
    store = Store(b / "store")
    store.shared = {"toy": SharedCache(Address(str(remote)), store, print)}
    session = Session([chain], store, b / "build")
    with closing(LocalExecutor(store)) as executor:
        assert session.build(chain, executor).status == "restored"
        job = session.job(group="toy", attempt=Attempt(executor))
        path = session.recovering(lambda: job.path(job.made(chain).kept["first"]), Attempt(executor))
    assert f"{path.read_text()}??" == shown(b, "chain") != shown(a, "chain")
    assert len(capsys.readouterr().out.splitlines()) == 1


FILE = {"digest": "0" * 32, "size": 5, "sha256": "0" * 64}
BAD_FILES = [
    *(
        {name: FILE}
        for name in ("../x", "a/../../x", "/tmp/x", "", ".", "a//b", "a/", "a\0", "x" * 300, "\ud800")
    ),
    {"a": FILE, "a/b": FILE},
    *({"a": FILE | {"digest": digest}} for digest in ("../../x", "0" * 31, "0" * 32 + "\n", 0)),
    *({"a": FILE | {"size": size}} for size in (-1, 1.5, True, "5", 10**30)),
    {"a": FILE | {"sha256": "../records/x"}},
    {"a": FILE | {"source": "/etc/hostname"}},
    {"a": None},
    [],
]


@pytest.mark.parametrize(
    "value",
    [None, [], {}, {"files": {}, "evidence": []}, *({"files": files, "evidence": {}} for files in BAD_FILES)],
)
def test_a_record_of_any_other_shape_is_damaged(value):
    with pytest.raises(Damaged):
        record_from_json(value, log=None)


def test_a_record_with_odd_but_harmless_names_is_read():
    files = dict.fromkeys(["made/größe 1.npz", "..a", "a..b/c"], FILE)
    assert record_from_json({"files": files, "evidence": {}}, log=None).files.keys() == files.keys()


@pytest.mark.parametrize(
    "edit",
    [
        lambda it: it | {"files": {"../../../escaped": it["files"]["out.txt"]}},
        lambda it: it | {"evidence": {"length": "five"}},
        lambda it: it | {"files": {}},
    ],
    ids=["a name outside", "senseless evidence", "no output"],
)
def test_a_bad_record_gives_one_warning_and_a_local_build(tmp_path, a, b, remote, step, warnings, edit):
    last = Step("last", step, params={"suffix": "!"})
    build(a, last, remote=remote)
    edit_entries(remote / "v1/records", edit)
    results = build(b, Step("after", last), remote=remote)
    assert all(result.usable for result in results.values())
    assert (shown(b), shown(b, "last"), shown(b, "after")) == ("HELLO", "HELLO!", "HELLO!")
    assert len(warnings()) == 1
    assert not list(tmp_path.rglob("escaped"))


def test_a_senseless_note_is_worked_out_again(a, b, remote, chain):
    build(a, chain, remote=remote)
    edit_entries(remote / "v1/notes", lambda _: 7)
    assert build(b, chain, remote=remote)["chain"].made.evidence["first_word"] == "HELLO?"
    assert statuses(build(b, chain, remote=remote)) == ["fresh"]


@pytest.mark.parametrize("data", [b"", b"junk", pack("another key", {"files": {}, "evidence": {}})])
def test_a_torn_or_misfiled_record_is_built_here_and_replaced(tmp_path, a, b, remote, step, warnings, data):
    build(a, step, remote=remote)
    next((remote / "v1/records").iterdir()).write_bytes(data)
    assert statuses(build(b, step, remote=remote)) == ["ran"]
    assert statuses(build(tmp_path / "c", step, remote=remote)) == ["restored"]
    assert len(warnings()) == 1


def test_a_cache_of_another_format_is_not_read(a, b, remote, step):
    build(a, step, remote=remote)
    (remote / "v1").rename(remote / "v2")
    assert statuses(build(b, step, remote=remote)) == ["ran"]


def test_results_from_before_the_cache_was_set_are_published(a, b, remote, chain):
    build(a, chain)
    assert statuses(build(a, chain, remote=remote)) == ["fresh"]
    assert statuses(build(b, chain, remote=remote)) == ["restored"]
    assert not holds(b, "HELLO?")


def test_a_read_only_cache_is_read_and_never_written(a, b, remote, step):
    build(a, step, remote=remote)
    before = sorted(remote.rglob("*"))
    results = build(
        b, Step("last", step, params={"suffix": "!"}), remote=Address(str(remote), read_only=True)
    )
    assert statuses(results) == ["restored", "ran"]
    assert sorted(remote.rglob("*")) == before


def test_logs_and_device_results_are_not_shared(a, b, remote, step, text):
    measured = Step("measured", text, params={"suffix": "!"}, options={"needs": ("device:phone",)})
    build(a, step, measured, remote=remote)
    assert statuses(build(b, step, measured, remote=remote)) == ["restored", "ran"]
    shared = b"".join(path.read_bytes() for path in remote.rglob("*") if path.is_file())
    assert b"HELLO" in shared
    assert b"shouting" not in shared
    assert b"HELLO!" not in shared


def test_a_cache_that_cannot_be_written_gives_one_warning_and_is_tried_again(a, b, remote, chain, warnings):
    (remote / "v1").mkdir(parents=True)
    (remote / "v1/blobs").write_text("in the way")
    assert statuses(build(a, chain, remote=remote)) == ["ran"]
    assert len(warnings()) == 1
    (remote / "v1/blobs").unlink()
    build(a, chain, remote=remote)
    assert statuses(build(b, chain, remote=remote)) == ["restored"]


def test_a_web_server_serves_as_a_read_only_cache(a, b, remote, chain, warnings):
    build(a, chain, remote=remote)
    with web_server(remote) as host:
        results = build(b, Reader("new", chain), remote=Address(f"http://{host}/?token=x", read_only=True))
    assert (statuses(results), warnings()) == (["restored", "ran"], [])


@pytest.mark.parametrize("trouble", ["refused", "silent", "forbidden", "unknown", "unmounted"])
def test_an_unreachable_cache_gives_one_warning_with_no_password(
    a, remote, chain, warnings, monkeypatch, trouble
):
    monkeypatch.setenv("HTPFLOW_REMOTE_TIMEOUT", "0.5" if trouble == "silent" else "20")
    with socket.create_server(("127.0.0.1", 0)) as silent, web_server(remote, status=403) as forbidden:
        url, words = {
            "refused": (f"http://me:sesame@127.0.0.1:{free_port()}/c?sig=sesame", "Connection refused"),
            "silent": (
                f"http://me:sesame@127.0.0.1:{silent.getsockname()[1]}/c",
                "did not answer within 0.5 s",
            ),
            "forbidden": (f"http://me:sesame@{forbidden}/c", "HTTP 403"),
            "unknown": ("nonsense://me:sesame@127.0.0.1/c", "does not know"),
            "unmounted": (str(remote), "No such file"),
        }[trouble]
        assert statuses(build(a, chain, remote=Address(url, read_only=True))) == ["ran"]
    (warning,) = warnings()
    assert words in warning
    assert "sesame" not in warning
    assert not any(b"sesame" in path.read_bytes() for path in a.rglob("*") if path.is_file())


@pytest.mark.parametrize(("query", "count"), [("", 0), ("?signature=old", 1)])
def test_a_public_buckets_403_is_a_miss_unless_the_url_is_signed(a, remote, chain, warnings, query, count):
    with web_server(remote, status=403, headers=[("x-amz-request-id", "1")]) as host:
        assert statuses(build(a, chain, remote=Address(f"http://{host}/{query}", read_only=True))) == ["ran"]
    assert len(warnings()) == count


def test_a_cache_that_answers_every_time_but_slowly_is_given_up(a, remote, text, warnings, monkeypatch):
    monkeypatch.setenv("HTPFLOW_REMOTE_TIMEOUT", "1")
    steps = [Step(f"s{number}", text, params={"suffix": str(number)}) for number in range(6)]
    with web_server(remote, delay_s=0.12) as host:
        assert set(statuses(build(a, *steps, remote=Address(f"http://{host}", read_only=True)))) == {"ran"}
    (warning,) = warnings()
    assert "HTPFLOW_REMOTE_TIMEOUT" in warning


def test_a_broken_upload_leaves_nothing_in_the_cache(remote):
    def chunks():
        yield b"half"
        raise ConnectionResetError

    with pytest.raises(Exception, match="cannot be written"):
        Transport(Address(str(remote))).write("v1/blobs/x", chunks())
    assert not list((remote / "v1/blobs").iterdir())


@pytest.mark.parametrize(
    ("url", "name"),
    [
        ("s3://bucket/prefix", "s3://bucket/prefix"),
        ("s3://key:se/cr@et@bucket/prefix", "s3://bucket/prefix"),
        ("https://host/cache?sig=secret#more", "https://host/cache"),
        ("https://host/cache?user=a@b&sig=secret", "https://..."),
        ("simplecache::sftp://me:secret@host/cache", "simplecache::sftp://host/cache"),
    ],
)
def test_a_cache_is_named_without_its_credentials(url, name):
    assert str(Address(url)) == name
    assert "secret" not in repr(Address(url))


def test_a_build_inside_an_except_block_still_uploads(tmp_path, a, b, step):
    build(a, step)
    try:
        raise KeyError
    except KeyError:
        build(a, step, remote=tmp_path / "remote")
    assert statuses(build(b, step, remote=tmp_path / "remote")) == ["restored"]
