"""A package's folder is replaced whole, and only when it is a package."""

import json

import pytest

from htpflow.errors import InputError
from htpflow.package.folder import replacing, require_replaceable
from tests.support.packages import tree


def write(folder, *names):
    with replacing(folder) as new:
        for name in names:
            (new / name).write_text(name)
        manifest = {"package": {}, "deliverables": [{"path": name} for name in names]}
        (new / "manifest.json").write_text(json.dumps(manifest))
    return folder


def test_a_package_replaces_the_one_before_it_whole(tmp_path):
    (write(tmp_path / "out", "old.bin") / ".DS_Store").touch()
    write(tmp_path / "out", "new.bin")
    assert set(tree(tmp_path)) == {"out/new.bin", "out/manifest.json"}


def test_a_failure_midway_keeps_the_old_package_and_leaves_no_litter(tmp_path):
    before = tree(write(tmp_path / "out", "old.bin").parent)
    with pytest.raises(SystemExit), replacing(tmp_path / "out") as new:
        (new / "half").touch()
        raise SystemExit(143)
    assert tree(tmp_path) == before
    assert [path.name for path in tmp_path.iterdir()] == ["out"]


def test_what_a_killed_run_left_is_cleared_by_the_next(tmp_path):
    (tmp_path / ".out.htpflow-partial/new").mkdir(parents=True)
    (tmp_path / ".out.htpflow-partial/new/half").touch()
    (tmp_path / ".out.htpflow-lock").touch()
    write(tmp_path / "out", "a.bin")
    assert set(tree(tmp_path)) == {"out/a.bin", "out/manifest.json"}


def test_a_link_to_a_folder_stays_a_link(tmp_path):
    (tmp_path / "real").mkdir()
    (tmp_path / "link").symlink_to("real")
    assert write(tmp_path / "link", "a.bin").is_symlink()
    assert (tmp_path / "real/a.bin").exists()


@pytest.mark.parametrize(
    "manifest", ['{"deliverables": [{"path": "a.bin"}]}', '{"package": 1}', "[]", "junk"]
)
def test_a_folder_with_any_other_manifest_is_not_ours(tmp_path, manifest):
    (write(tmp_path / "out", "a.bin") / "manifest.json").write_text(manifest)
    with pytest.raises(InputError, match="did not write"):
        require_replaceable(tmp_path / "out")


def test_a_file_that_the_user_adds_even_meanwhile_is_never_deleted(tmp_path):
    folder = write(tmp_path / "out", "a.bin")
    with pytest.raises(InputError, match=r"did not write: mine\.txt"), replacing(folder):
        (folder / "mine.txt").touch()
    assert set(tree(folder)) == {"a.bin", "manifest.json", "mine.txt"}


def test_a_file_and_the_working_directory_are_refused(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match="working directory"):
        require_replaceable(tmp_path)
    (tmp_path / "file").touch()
    with pytest.raises(InputError, match="is a file"):
        require_replaceable(tmp_path / "file")
