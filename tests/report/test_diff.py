import json
import shutil

import pytest

from htpflow.cli import diff as diff_command
from htpflow.errors import InputError
from htpflow.report.diff import diff_profiles, diff_snapshots
from htpflow.report.snapshot import Snapshot
from tests.support.builds import HOSTILE, write_build, write_gate
from tests.support.profiles import (
    command,
    estimate,
    hextimate,
    llama_line,
    mapping,
    moved_transpose,
    optrace,
    qhas,
    read,
    static,
    validate,
    viewer_text,
)


@pytest.fixture
def before(tmp_path):
    return write_build(tmp_path / "a")


@pytest.fixture
def after(tmp_path):
    return write_build(tmp_path / "b", size=1500, sqnr=27.5, profile=estimate(conv=12000, cast=500))


def lines(text):
    return [" ".join(line.split()) for line in text.splitlines()]


def test_text_says_what_moved_and_that_it_is_an_estimate(before, after):
    shown = lines(diff_snapshots(before, after).text())
    assert "context:SM8550 context size 2.0 kB 1.5 kB -500 B (-25.0%)" in shown
    assert "verify:SM8550 SQNR 30.0 dB 27.5 dB -2.5 dB" in shown
    assert "profile:SA8255 (estimate) cycles 10,000 12,500 +2,500 (+25.0%)" in shown
    nodes = shown.index("Node, by cycles Before After Change")
    assert shown[nodes + 1 : nodes + 4] == [
        "conv 9,000 12,000 +3,000 (+33.3%)",
        "add 1,000 - -1,000 (gone)",
        "cast - 500 +500 (new)",
    ]


def test_tables_leave_out_rounding_and_json_keeps_it():
    diff = diff_profiles(estimate(conv=9000, pool=500), estimate(conv=4000, pool=501))
    assert "pool" not in diff.text()
    assert [node["name"] for node in diff.to_json()["sections"][0]["nodes"]] == ["conv", "pool"]


def test_equal_builds_say_so(before):
    diff = diff_snapshots(before, before)
    assert diff.text().startswith("No figure moved.")
    assert not diff.to_json()["changed"]


def test_unchanged_means_the_same_bytes(tmp_path, before, capsys):
    write_build(tmp_path / "b")
    command(diff_command, tmp_path / "a", tmp_path / "b")
    assert "Unchanged: context:SM8550, profile:SA8255." in capsys.readouterr().out
    (tmp_path / "b/context/SM8550/context.bin").write_bytes(b"x" * 2000)
    command(diff_command, tmp_path / "a", tmp_path / "b")
    assert "Changed, with the same figures: context:SM8550.\nUnchanged: profile" in capsys.readouterr().out
    command(diff_command, tmp_path / "a", tmp_path / "b", "--json")
    document = json.loads(capsys.readouterr().out)
    assert (document["changed"], document["sections"][0]["state"]) == (True, "changed")


def test_a_build_that_was_recorded_without_digests_is_never_called_unchanged(tmp_path, before):
    older = Snapshot.read(tmp_path / "a")
    text = diff_snapshots(older, write_build(tmp_path / "a", sqnr=20)).text()
    assert ("Unchanged" in text, "bytes not compared: context:SM8550" in text) == (False, True)


def test_blame_adds_up_when_work_moves_from_no_node_to_a_node():
    shown = lines(diff_profiles(*moved_transpose()).text(top=2))
    start = shown.index("Node, by cycles Before After Change")
    assert shown[start + 1 : start + 6] == [
        "head 1,000 5,222 +4,222 (+422.2%)",
        "q::Transpose (no node) 3,700 - -3,700 (gone)",
        "(1 other node) +2",
        "(remainder: overlap and idle time) -83",
        "Total cycles 9,000 9,441 +441 (+4.9%)",
    ]


@pytest.mark.parametrize(
    "pair",
    [
        (optrace(), hextimate()),
        (qhas(instances=False), hextimate()),
        (mapping(), mapping(mem_dram_read={"100": 640})),
        (viewer_text(), viewer_text([(3000, 90), (1700, 40), (1500, 41)])),
        (llama_line() + llama_line(op="ADD"), llama_line(usec=25)),
        (llama_line(), optrace()),
    ],
)
def test_blame_adds_up_in_every_format(pair):
    document = diff_profiles(*map(read, pair)).to_json()
    validate(document, "diff")
    (section,) = document["sections"]
    assert section["blamed"]["delta"]
    for rows in filter(None, (section["nodes"], section["kernels"])):
        assert sum(row["delta"] for row in rows) == section["blamed"]["delta"]


def test_what_a_partial_run_left_out_is_marked_and_compared_later(tmp_path, before, after):
    shutil.rmtree(tmp_path / "a" / "context")
    partial = Snapshot.read(tmp_path / "a")
    for side in (partial, partial.carried_over(before)):
        assert "Not rebuilt: context:SM8550." in diff_snapshots(before, side).text()
    assert "-500 B" in diff_snapshots(partial.carried_over(before), after).text()
    assert "New: context:SM8550." in diff_snapshots(partial, after).text()


def test_the_brief_form_lists_the_rows_of_the_timed_profile_only(tmp_path, before, after):
    for folder, size in (("a", 1000), ("b", 3000)):
        write_gate(tmp_path / folder, "profile:QCS6490", profile=static("QCS6490", fc=size))
    diff = diff_snapshots(Snapshot.read(tmp_path / "a"), Snapshot.read(tmp_path / "b"))
    assert "Node, by DRAM traffic" in diff.text()
    assert ("Node, by DRAM traffic" in diff.brief(), "Node, by cycles" in diff.brief()) == (False, True)
    assert "+2.0 kB" in diff.brief()


def test_different_socs_and_routes_are_not_compared_silently():
    diff = diff_profiles(estimate(conv=1), estimate("SA8797", conv=2))
    assert all("SoCs differ" in text for text in (diff.text(), diff.markdown(), json.dumps(diff.to_json())))
    assert (
        "no total in common, and the routes differ" in diff_profiles(estimate(conv=1), static(conv=1)).text()
    )


def test_names_stay_text():
    diff = diff_profiles(estimate(conv=1), estimate(**{HOSTILE: 2, "::error::x": 3, "##[error]y": 4}))
    assert not [line for line in lines(diff.text()) if line.startswith("::") or "##[" in line]
    assert "\x1b" not in diff.text()
    assert "<img" not in diff.markdown()


def test_the_command_compares_folders_as_json(tmp_path, before, after, capsys):
    assert command(diff_command, tmp_path / "a", tmp_path / "b", "--json") == 0
    document = json.loads(capsys.readouterr().out)
    validate(document, "diff")
    assert document["sections"][0]["totals"][0]["delta"] == -500


def test_the_command_compares_files_of_different_formats(tmp_path, capsys):
    for name, document in (("trace", optrace()), ("qhas", qhas())):
        (tmp_path / name).write_text(json.dumps(document))
    command(diff_command, tmp_path / "trace", tmp_path / "qhas", "--format", "markdown")
    assert capsys.readouterr().out.startswith("No figure moved.")


def test_against_a_file_a_folder_stands_for_its_only_profile(tmp_path, before, after, capsys):
    baseline = tmp_path / "a" / "profile" / "SA8255" / "profile.json"
    command(diff_command, baseline, tmp_path / "b")
    assert "+2,500" in capsys.readouterr().out
    with pytest.raises(InputError, match="several profiles"):
        command(diff_command, baseline, tmp_path)


def test_a_folder_that_is_no_build_is_refused(tmp_path):
    with pytest.raises(InputError, match=r"holds no gate\.json"):
        command(diff_command, tmp_path, tmp_path)
