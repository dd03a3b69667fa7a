"""Signals, a compiler that crashes, and runs that meet."""

import os
import shutil
import signal
from contextlib import suppress

import psutil
import pytest

from htpflow.engine.cache.memo import read_sealed, seal
from tests.support.faults import (
    assert_equal,
    assert_no_litter,
    assert_nothing_half_written,
    compilers_of,
    complete,
    ending,
    ran,
    records,
    running,
)
from tests.support.toy import wait_until


def forget_bundle(project):
    project.doit("forget", "net:bundle").ok()
    shutil.rmtree(project / "build")


def hold_a_compiler(process):
    """Stop a process that has the compiler loaded, so that the run cannot finish by itself."""

    def held():
        assert process.poll() is None
        for compiler in compilers_of(process):
            with suppress(psutil.NoSuchProcess):
                compiler.suspend()
                return True
        return False

    wait_until(held)


@pytest.mark.parametrize(
    ("command", "send", "number", "word"),
    [
        ("htpflow", os.killpg, signal.SIGINT, "Ctrl-C"),
        ("htpflow", os.kill, signal.SIGTERM, "SIGTERM"),
        ("doit", os.killpg, signal.SIGINT, "Ctrl-C"),
        ("doit", os.kill, signal.SIGTERM, "SIGTERM"),
    ],
)
def test_a_signal_during_a_compile_ends_the_run_cleanly(built, clean, command, send, number, word):
    forget_bundle(built)
    with running(built, command) as process:
        hold_a_compiler(process)
        send(process.pid, number)
        outcome = ending(built, process)
    (message,) = outcome.err.strip().splitlines()
    assert (outcome.code, message.startswith(f"Stopped by {word}.")) == (128 + number, True)
    assert not (built.build / "manifest.json").exists()
    assert_nothing_half_written(built, clean)
    assert_no_litter(built)


def test_after_a_kill_during_a_compile_another_run_finishes_the_work(built, clean):
    """The second run is already waiting for that compile's lock."""
    forget_bundle(built)
    with running(built) as first:
        hold_a_compiler(first)
        with running(built, "doit") as second:
            assert any(line.startswith("running  net:bundle") for line in second.stdout)
            first.kill()
            outcome = ending(built, second).ok()
    assert not outcome.err
    assert_equal(built, clean)


def test_two_runs_at_once_run_each_action_once_between_them(built, clean):
    built.doit("forget", "net:context", "net:verify", "net:bundle").ok()
    shutil.rmtree(built / "build")
    written = {}

    def both_done():
        now = records(built)
        assert written.items() <= now.items(), "an Action ran twice"
        written.update(now)
        return first.poll() is not None and second.poll() is not None

    with running(built) as first, running(built, "doit") as second:
        wait_until(both_done, seconds=200)
        one, other = (ending(built, process).ok() for process in (first, second))
    assert ran(one) ^ ran(other) >= {"context:SM8550", "context:SM8650"}
    assert (one.err, other.err) == ("", "")
    assert_equal(built, clean)


def test_a_segfault_in_the_compiler_that_repeats_fails_the_gate_at_its_node(built):
    """Block weights crash it unless it is told of them, so a record is changed to say that there are none."""
    blocks = {"calibration": "calib.npz", "precision": "w4a16", "granularity": "lpbq", "block_size": 32}
    built.spec(encodings=blocks).run("--stage", "convert").ok()
    for path in (built / ".htpflow/v1/records").iterdir():
        path.write_bytes(seal(read_sealed(path).replace(b'"blockwise": true', b'"blockwise": false')))
    assert (complete(built).code, built.checks("quantize")["runs-on-htp"]["status"]) == (1, "fail")
    assert "(Segmentation fault) on this Conv" in built.checks("quantize")["runs-on-htp"]["message"]
    assert (built.build / "quantize/crash.onnx").is_file()
    assert_no_litter(built)


@pytest.mark.parametrize("command", ["htpflow", "doit"])
def test_a_reader_that_hangs_up_ends_the_run_quietly(built, clean, command):
    shutil.rmtree(built / "build")
    with running(built, command) as process:
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == ("", 141)
    assert_nothing_half_written(built, clean)
    assert_no_litter(built)
