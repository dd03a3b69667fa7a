import zipfile

from htpflow.runs.difference import first_difference


def test_a_difference_in_an_archive_is_named_by_its_member(tmp_path):
    for name, weights in (("a.dlc", b"1111"), ("b.dlc", b"1121")):
        with zipfile.ZipFile(tmp_path / name, "w") as archive:
            for member, data in (("model", b"same"), ("model.params", weights), ("last", b"same")):
                archive.writestr(zipfile.ZipInfo(member), data)
    assert first_difference(tmp_path / "a.dlc", tmp_path / "b.dlc") == "in its member model.params"


def test_a_difference_in_any_other_file_is_named_by_its_offset(tmp_path):
    (tmp_path / "a.bin").write_bytes(bytes(3_000_000))
    (tmp_path / "b.bin").write_bytes(bytes(2_000_000) + b"x")
    assert first_difference(tmp_path / "a.bin", tmp_path / "b.bin") == "at byte 2,000,000"
