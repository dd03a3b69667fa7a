import io
import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from htpflow.errors import InputError
from htpflow.profiles.figures import costs_by
from htpflow.profiles.markdown import profile_markdown
from htpflow.profiles.profile import Profile, Run
from htpflow.profiles.read import read_profile
from tests.support import profiles as made
from tests.support.profiles import read

FORMATS = {
    "optrace": json.dumps(made.optrace(), indent=1),
    "hextimate": json.dumps(made.hextimate(), indent=1),
    "qhas": json.dumps(made.qhas(), indent=1),
    "mapping": json.dumps(made.mapping(), indent=1),
    "profile": json.dumps(made.estimate(conv=5).to_json(), indent=1),
    "text": made.viewer_text(),
    "csv": made.viewer_csv(),
    "llama": made.llama_line(pmu=1),
}


@pytest.mark.parametrize("old", [False, True])
def test_an_optrace_counts_each_slice_once_and_no_placeholder(old):
    profile = read(made.optrace(old))
    assert (profile.route, profile.measured) == ("optrace", True)
    assert (profile.total.cycles, profile.total.work_cycles) == (160, 180)
    rows = [(op.node, op.kernel, op.count, op.cycles, op.dims, op.dtypes) for op in profile.ops]
    assert rows == [("conv", "q::Conv", 1, 100, "1x8", "QUInt8"), ("add", "q::Add", 2, 80, "1x8", "QUInt8")]


def test_a_trace_may_be_a_bare_list_or_have_trailing_commas():
    trace = made.optrace()
    assert read(trace["traceEvents"]) == read(json.dumps(trace).replace("}]}", "},]}")) == read(trace)


def test_a_hextimate_trace_is_an_estimate_and_counts_each_transfer_once():
    profile = read(made.hextimate())
    assert (profile.route, profile.soc, profile.measured) == ("hextimate", "SA8255", False)
    assert (profile.total.cycles, profile.total.usec, profile.total.dram_read_bytes) == (1000, 2, 4096)
    assert [(op.kernel, op.count, op.cycles) for op in profile.ops] == [
        ("q::weights_to_vtcm", 1, 550),
        ("q::Conv", 1, 550),
    ]


def test_a_hextimate_trace_without_node_names_falls_back_to_op_ids():
    assert read(made.hextimate(node=None)).ops[0].node == "OpId_25"


def test_a_qhas_gives_rows_by_node_and_kernel():
    profile = read(made.qhas())
    assert (profile.total.cycles, profile.total.work_cycles, profile.total.usec) == (160, 180, 40)
    assert [(op.node, op.kernel, op.cycles) for op in profile.ops] == [
        ("conv", "q::Conv", 100),
        ("add", "q::Add", 80),
    ]


def test_a_qhas_without_instances_uses_its_tables_of_sums():
    profile = read(made.qhas(instances=False))
    assert [costs_by(profile, by, "cycles") for by in ("node", "kernel")] == [{"conv": 100}, {"q::Conv": 100}]
    assert "55.6%" in profile_markdown(profile)


def test_a_qhas_that_hextimate_truncated_gives_its_totals_and_says_so():
    text = json.dumps(made.qhas(time_us=0), indent=4)
    profile = read(text[: text.index('"inf_per_s":') + len('"inf_per_s":')])
    assert (profile.route, profile.measured, profile.ops) == ("hextimate", False, ())
    assert (profile.total.cycles, profile.total.usec, profile.total.dram_read_bytes) == (160, None, 64)
    assert "truncated" in profile_markdown(profile)


def test_a_mapping_is_static_unless_the_viewer_added_cycles():
    profile = read(made.mapping())
    assert (profile.route, profile.total.cycles, profile.total.dram_read_bytes) == ("static", None, 128)
    assert (profile.ops[0].count, profile.ops[0].dtypes) == (2, "Float16")
    assert read(made.mapping(cycles_duration={"100": 7})).total.work_cycles == 14


@pytest.mark.parametrize("text", [made.viewer_text(), made.viewer_csv(), made.viewer_csv(provider=True)])
def test_a_log_of_inferences_keeps_the_cold_one_apart(text):
    profile = read(text)
    assert (profile.measured, profile.runs.cold, profile.latency_usec) == (True, Run(90, 3010), 32)
    rows = [(op.node.replace(", ", ","), op.cycles, op.warm_cycles) for op in profile.ops]
    assert rows == [("Input", 10, 10), ("a:b,c", 3000, 1100), ("OpId_9", 0, 0)]


def test_inferences_are_told_apart_without_the_thread_count():
    assert read(re.sub(r"Number of HVX.*\n", "", made.viewer_text())) == read(made.viewer_text())


def test_a_log_that_may_be_the_emulators_is_not_called_measured():
    profile = read(re.sub(r"RPC.*\n", "", made.viewer_text()))
    assert not profile.measured
    assert "emulator" in profile.notes[0]


def test_an_inference_that_was_cut_short_is_left_out_with_a_note():
    profile = read(made.viewer_text().rpartition("a:b")[0])
    assert (len(profile.runs.warm), len(profile.notes)) == (2, 1)


def test_a_csv_survives_a_spreadsheet():
    saved = made.viewer_csv(provider=True).replace(",", ";").replace("3010", "3.010")
    assert read(saved).runs == read(made.viewer_csv()).runs


@pytest.mark.parametrize("name", FORMATS)
def test_every_format_fits_the_schema_however_it_was_saved(name):
    profile = read(FORMATS[name])
    made.validate(profile.to_json(), "profile")
    assert Profile.from_json(profile.to_json()) == profile
    for encoding in ("utf-8-sig", "utf-16", "utf-16-le"):
        assert read_profile(io.BytesIO(FORMATS[name].replace("\n", "\r\n").encode(encoding))) == profile


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        ("", "the file is empty"),
        ("Finished Executing Graphs", "no profile in this file"),
        ('{"name": "x"}', "no profile in this file"),
        (
            '{"traceEvents": [{"ph": "X", "pid": 0, "tid": 0, "ts": 0, "dur": 1, "name": "paint"}]}',
            "no HTP op",
        ),
        ('{"traceEvents": [{"ph": "X"}]}', "'pid' is missing"),
        (FORMATS["optrace"][:300], "truncated or damaged JSON at line"),
        (FORMATS["qhas"][:-200], "truncated or damaged JSON at line"),
        ("ggml-hex: Hexagon backend\n", "GGML_HEXAGON_PROFILE"),
        (made.viewer_text(runs=()), "holds no inference"),
        (made.viewer_csv().replace("3010", "3.01E+3"), "line 6: Time is '3.01E+3'"),
    ],
    ids=range(10),
)
def test_an_unusable_file_is_named_with_its_fault(content, reason):
    with pytest.raises(InputError, match=f"^x.txt: .*{re.escape(reason)}"):
        read(content, name="x.txt")


def test_a_missing_file_is_an_input_error(tmp_path):
    with pytest.raises(InputError, match="No such file"):
        read_profile(tmp_path / "none.json")


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(
    st.sampled_from(sorted(FORMATS)),
    st.integers(0, 999),
    st.sampled_from(["null", '"x"', "[]", "-1", "1e999", ""]),
)
def test_a_damaged_figure_gives_a_usable_profile_or_an_input_error(name, index, damage):
    figures = list(re.finditer(r"\d+", FORMATS[name]))
    start, end = figures[index % len(figures)].span()
    try:
        profile = read(FORMATS[name][:start] + damage + FORMATS[name][end:])
    except InputError:
        return
    assert profile_markdown(Profile.from_json(profile.to_json()))
