"""Full and read-only disks: real ones, mounted where only the test's own processes see them."""

import ctypes
import json
import os
import subprocess
from pathlib import Path

import pytest

from htpflow.engine.memo import seal
from htpflow.errors import ToolError
from tests.support.adb import unavailable
from tests.support.toy import Step, build, statuses

CLONE_NEWNS = 0x20000


@pytest.fixture
def mount():
    """`mount(folder, options)` puts a small disk there, or changes its options."""
    if not Path("/proc/thread-self/ns/mnt").exists():
        unavailable("these tests need Linux's mount namespaces")
    libc, here, mounted = ctypes.CDLL(None, use_errno=True), Path.cwd(), []

    def mount(folder, options):
        folder.mkdir(parents=True, exist_ok=True)
        options = f"remount,{options}" if folder in mounted else options
        subprocess.run(["mount", "-t", "tmpfs", "-o", options, "disk", folder], check=True)
        mounted.append(folder)

    with Path("/proc/thread-self/ns/mnt").open() as outside:
        if libc.unshare(CLONE_NEWNS):
            pytest.skip(f"cannot make a mount namespace: {os.strerror(ctypes.get_errno())}")
        try:
            subprocess.run(["mount", "--make-rprivate", "/"], check=True)
            yield mount
        finally:
            assert libc.setns(outside.fileno(), CLONE_NEWNS) == 0
            os.chdir(here)


@pytest.fixture
def last(tmp_path):
    (tmp_path / "text").write_text("hello")
    large = {"suffix": "!" * 200_000}
    return Step("large", Step("small", tmp_path / "text"), params=large, max_length=10**6)


def files(folder):
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())


@pytest.mark.parametrize(
    ("disk", "size"), [("store", "100k"), ("store", "300k"), ("build", "100k")], ids=["call", "tool", "copy"]
)
def test_a_full_disk_is_one_clear_error_and_loses_no_finished_work(tmp_path, mount, last, disk, size):
    mount(tmp_path / disk, f"size={size}")
    results = build(tmp_path, last)
    assert statuses(results) == ["ran", "failed"]
    assert type(results["large"].error) is ToolError
    assert "No space left on device" in str(results["large"].error)
    assert "htpflow cache prune" in str(results["large"].error)
    assert not files(tmp_path / "store/v1/tmp")
    assert [name for name in files(tmp_path / "build/toy") if not name.endswith(".log")] == [
        "small/gate.json",
        "small/out.txt",
    ]
    mount(tmp_path / disk, "size=2m")
    assert statuses(build(tmp_path, last)) == ["fresh", "ran" if disk == "store" else "restored"]
    assert (tmp_path / "build/toy/large/out.txt").stat().st_size == 200_005


def test_a_disk_that_fills_during_a_download_is_not_blamed_on_the_cache(tmp_path, mount, last, capsys):
    build(tmp_path / "other", last, remote=tmp_path / "remote")
    mount(tmp_path / "store", "size=100k")
    assert "No space left" in str(build(tmp_path, last, remote=tmp_path / "remote")["large"].error)
    assert (capsys.readouterr().err, files(tmp_path / "store/v1/tmp")) == ("", [])
    mount(tmp_path / "store", "size=2m")
    assert statuses(build(tmp_path, last, remote=tmp_path / "remote")) == ["fresh", "restored"]


def test_a_full_shared_cache_is_one_warning_and_holds_nothing_half_written(tmp_path, mount, last, capsys):
    mount(tmp_path / "remote", "size=100k")
    assert statuses(build(tmp_path, last, remote=tmp_path / "remote")) == ["ran", "ran"]
    (warning,) = capsys.readouterr().err.splitlines()
    assert "cannot be written (No space left on device)" in warning
    assert [len(files(tmp_path / "remote/v1" / kind)) for kind in ("blobs", "records")] == [1, 1]


@pytest.mark.parametrize("disk", ["store", "build"])
def test_a_read_only_folder_fails_only_what_must_write_to_it(tmp_path, mount, last, disk):
    mount(tmp_path / disk, "size=2m")
    build(tmp_path, last.source)
    mount(tmp_path / disk, "ro")
    results = build(tmp_path, last)
    assert statuses(results) == ["fresh", "failed"]
    assert f"Read-only file system at {tmp_path / disk}" in str(results["large"].error)


@pytest.mark.parametrize("record", [[], {"files": ["out.txt"]}, {"files": {"out.txt": {"blake3": "00"}}}])
def test_a_whole_record_of_another_shape_is_not_misread(tmp_path, last, record):
    build(tmp_path, last.source)
    next((tmp_path / "store/v1/records").iterdir()).write_bytes(seal(json.dumps(record).encode()))
    assert statuses(build(tmp_path, last.source)) == ["ran"]
