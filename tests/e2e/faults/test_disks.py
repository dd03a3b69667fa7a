"""Whole runs on disks that are full or read-only."""

import shutil

import pytest

from tests.support.faults import (
    FULL,
    assert_equal,
    assert_no_litter,
    assert_nothing_half_written,
    complete,
    only_error,
    ran,
)
from tests.support.packages import tree
from tests.support.small import copy_of


@pytest.mark.parametrize(("command", "free"), [("htpflow", 0), ("doit", 100)])
def test_a_full_disk_is_one_error_and_loses_no_finished_work(built, clean, disks, tmp_path, command, free):
    built.doit("forget", "net:bundle").ok()
    shutil.rmtree(built.build / "bundle")
    disks.small(tmp_path / "disk", 50_000)
    project = copy_of(built, tmp_path / "disk")
    disks.leave_free(project.folder, free)
    assert FULL.search(only_error(complete(project, command)))
    assert_nothing_half_written(project, clean)
    assert_no_litter(project)
    disks.small(project.folder, 50_000)
    assert ran(complete(project, command).ok()) == {"bundle"}
    assert_equal(project, clean)


def test_a_full_disk_keeps_the_earlier_package(built, disks):
    disks.small(built / "dist", 50_000)
    built.htpflow("package", "net.yaml").ok()
    before = tree(built / "dist")
    disks.leave_free(built / "dist", 20)
    assert "No space left on device" in only_error(built.htpflow("package", "net.yaml"))
    assert tree(built / "dist") == before


@pytest.mark.parametrize("command", ["htpflow", "doit"])
def test_a_run_with_nothing_to_do_needs_no_writable_folder(built, disks, command):
    disks.read_only(built.folder)
    assert not complete(built, command).ok().err


@pytest.mark.parametrize(
    ("command", "folder"), [("htpflow", "build"), ("doit", "build"), ("htpflow", ".htpflow")]
)
def test_a_read_only_folder_is_one_error_when_there_is_work(built, clean, disks, command, folder):
    if folder == "build":
        shutil.rmtree(built.build / "context")
        (built.build / "manifest.json").unlink()
    else:
        built.doit("forget", "net:profile").ok()
    disks.read_only(built / folder)
    assert "Read-only file system" in only_error(complete(built, command))
    assert_nothing_half_written(built, clean)
    disks.writable(built / folder)
    complete(built, command).ok()
    assert_equal(built, clean)
