from htpflow.checks import failed, passed
from htpflow.report.ci import Comparison, summary_markdown
from htpflow.report.diff import diff_snapshots
from htpflow.report.snapshot import Snapshot
from htpflow.report.sweep import sweep_markdown, sweep_table, sweep_text
from tests.support.builds import write_build, write_gate
from tests.support.profiles import estimate, static


def variant(folder, name, cycles=1000, size=100, sqnr=30, soc="SA8255"):
    return write_build(folder / f"net@{name}", size, sqnr, estimate(soc, conv=cycles))


def front(*snapshots):
    return [row[0] for row in sweep_table(snapshots).rows if row[-1]]


def test_the_front_holds_each_variant_that_no_other_beats(tmp_path):
    options = {
        "base": {},
        "twin": {},
        "slow": {"cycles": 2000},
        "exact": {"cycles": 2000, "sqnr": 60},
        "small": {"size": 50, "sqnr": 12},
        "poor": {"sqnr": 20},
    }
    assert front(*(variant(tmp_path, name, **o) for name, o in options.items())) == [
        "base",
        "twin",
        "exact",
        "small",
    ]


def test_a_failed_or_unverified_variant_is_not_on_the_front(tmp_path):
    variant(tmp_path, "failed", cycles=1)
    write_gate(tmp_path / "net@failed", "model", failed("valid", "No."))
    write_gate(tmp_path / "net@unverified", "profile:SA8255", profile=estimate(conv=1))
    others = (Snapshot.read(tmp_path / f"net@{name}") for name in ("failed", "unverified", "unbuilt"))
    assert front(variant(tmp_path, "base"), *others) == ["base"]


def test_a_variant_that_broke_or_was_cut_short_does_not_pass(tmp_path):
    tasks = [
        {"name": "net@broke:bundle", "status": "failed"},
        {"name": "net@cut:bundle", "status": "blocked"},
    ]
    rows = sweep_table([variant(tmp_path, name) for name in ("base", "broke", "cut")], tasks).rows
    assert [row[-2:] for row in rows] == [("pass", "front"), ("fail", ""), ("unfinished", "")]


def test_the_summary_for_a_pull_request_has_the_table(tmp_path):
    snapshots = [variant(tmp_path, "a"), variant(tmp_path, "b")]
    assert sweep_markdown(snapshots) in summary_markdown([(each, Comparison()) for each in snapshots])


def test_latencies_of_different_socs_do_not_compete(tmp_path):
    assert front(variant(tmp_path, "a"), variant(tmp_path, "b", 9000, soc="SA8797")) == ["a", "b"]


def test_without_cycles_dram_traffic_decides(tmp_path):
    assert front(*(write_build(tmp_path / f"net@{n}", profile=static(conv=n)) for n in (2, 1))) == ["1"]


def test_the_parts_of_a_split_model_are_summed(tmp_path):
    for part in ("part1", "part2"):
        write_gate(tmp_path, f"profile:SA8255:{part}", profile=estimate(conv=2000), part=part)
        write_gate(tmp_path, f"context:SA8255:{part}", size=300, part=part)
    (row,) = sweep_table([Snapshot.read(tmp_path)]).rows
    assert (row[2], row[4]) == ("4 us", "600 B")


def test_both_forms_label_the_estimate(tmp_path):
    snapshots = [variant(tmp_path, "base")]
    assert "SA8255 hextimate (estimate)" in sweep_text(snapshots)
    assert "| SA8255 hextimate (estimate) |" in sweep_markdown(snapshots)


def test_a_metric_has_a_column_decides_the_front_and_is_in_the_diff(tmp_path):
    def scored(name, sqnr, score):
        variant(tmp_path, name)
        checks = passed("sqnr", "", sqnr_db=sqnr), passed("metric", "", name="top1", compiled=score)
        write_gate(tmp_path / f"net@{name}", "verify:SM8550", *checks)
        return Snapshot.read(tmp_path / f"net@{name}")

    close, right = scored("close", 40, 0.875), scored("right", 30, 0.9375)
    table = sweep_table([close, right])
    assert [row[table.header.index("top1")] for row in table.rows] == ["0.875", "0.9375"]
    assert front(close, right) == ["right"]
    assert ("", "top1", "0.875", "0.9375", "+0.0625 (+7.1%)") in diff_snapshots(
        close, right
    ).totals_table().rows
