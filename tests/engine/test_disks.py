"""Full and read-only disks: real ones, mounted where only the test's own processes see them."""

import json

import pytest

from htpflow.engine.cache.memo import seal
from htpflow.errors import ToolError
from tests.support.disks import private_disks
from tests.support.toy import Step, build, statuses


@pytest.fixture
def disks():
    with private_disks() as disks:
        yield disks


@pytest.fixture
def last(tmp_path):
    (tmp_path / "text").write_text("hello")
    large = {"suffix": "!" * 200_000}
    return Step("large", Step("small", tmp_path / "text"), params=large, max_length=10**6)


def files(folder):
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())


@pytest.mark.parametrize(
    ("disk", "size"), [("store", 100), ("store", 300), ("build", 100)], ids=["call", "tool", "copy"]
)
def test_a_full_disk_is_one_clear_error_and_loses_no_finished_work(tmp_path, disks, last, disk, size):
    disks.small(tmp_path / disk, size)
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
    disks.small(tmp_path / disk, 2000)
    assert statuses(build(tmp_path, last)) == ["fresh", "ran" if disk == "store" else "restored"]
    assert (tmp_path / "build/toy/large/out.txt").stat().st_size == 200_005


def test_a_disk_that_fills_during_a_download_is_not_blamed_on_the_cache(tmp_path, disks, last, capsys):
    build(tmp_path / "other", last, remote=tmp_path / "remote")
    disks.small(tmp_path / "store", 100)
    assert "No space left" in str(build(tmp_path, last, remote=tmp_path / "remote")["large"].error)
    assert (capsys.readouterr().err, files(tmp_path / "store/v1/tmp")) == ("", [])
    disks.small(tmp_path / "store", 2000)
    assert statuses(build(tmp_path, last, remote=tmp_path / "remote")) == ["fresh", "restored"]


def test_a_full_shared_cache_is_one_warning_and_holds_nothing_half_written(tmp_path, disks, last, capsys):
    disks.small(tmp_path / "remote", 100)
    assert statuses(build(tmp_path, last, remote=tmp_path / "remote")) == ["ran", "ran"]
    (warning,) = capsys.readouterr().err.splitlines()
    assert "cannot be written (No space left on device)" in warning
    assert [len(files(tmp_path / "remote/v1" / kind)) for kind in ("blobs", "records")] == [1, 1]


@pytest.mark.parametrize("disk", ["store", "build"])
def test_a_read_only_folder_fails_only_what_must_write_to_it(tmp_path, disks, last, disk):
    build(tmp_path, last.source)
    disks.read_only(tmp_path / disk)
    results = build(tmp_path, last)
    assert statuses(results) == ["fresh", "failed"]
    assert f"Read-only file system at {tmp_path / disk}" in str(results["large"].error)


@pytest.mark.parametrize("record", [[], {"files": ["out.txt"]}, {"files": {"out.txt": {"blake3": "00"}}}])
def test_a_whole_record_of_another_shape_is_not_misread(tmp_path, last, record):
    build(tmp_path, last.source)
    next((tmp_path / "store/v1/records").iterdir()).write_bytes(seal(json.dumps(record).encode()))
    assert statuses(build(tmp_path, last.source)) == ["ran"]
