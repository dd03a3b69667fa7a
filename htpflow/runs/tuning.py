"""Mixed precision: pick 16-bit tensors on the CPU, verify on the emulator, and aim higher if short."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from itertools import zip_longest
from typing import Literal, cast

from htpflow.accuracy.evidence import Scores, Search
from htpflow.engine.result import Result
from htpflow.errors import InputError
from htpflow.runs.run import build_in_cache
from htpflow.runs.workspace import Workspace
from htpflow.spec.pipeline import Pipeline
from htpflow.stages.checks.diagnosis import Diagnose, Diagnosed
from htpflow.stages.checks.metric import misses_bound
from htpflow.stages.checks.tensor_error import Overrides
from htpflow.stages.plan import final_stages
from htpflow.stages.verify import Verify, VerifyEvidence, verify_stages

# Each round's margin above the goal on the CPU. The last round gives 16 bits to every tensor that can take
# them.
_MARGINS_DB = (0.3, 0.5, 1.5, 400)
# Further than this below its goal on the CPU, a set is not worth compiling.
_HOPELESS_DB = 3
# A later round that passes the bound by this much took too many tensors.
_SURPLUS_DB = 3
# SQNR does not predict a metric. So each round for one aims this much above the SQNR that the model has.
_GAINS_DB = (3, 6, 12, 400)
_HALVINGS = 5
_NO_BOUND_DB = -1000


@dataclass(frozen=True)
class Tuning:
    """An attempt to meet the accuracy gates with mixed precision.

    Attributes:
        overrides: To add to the spec's. If the bound was not reached, those of the best attempt.
        sqnr_db: With them, for the worst output. None if a gate failed before anything was measured.
        failures: The tasks whose gates fail with them.
        scores: The worst by verify.metric with them, and `scores_before` without.
        precision: That of the spec as it stands, for saying what is usual.
    """

    pipeline: Pipeline
    before_db: float | None
    overrides: Overrides
    sqnr_db: float | None
    measured_on: Literal["emulator", "cpu"] = "emulator"
    failures: tuple[Result, ...] = ()
    scores: Scores | None = None
    scores_before: Scores | None = None
    precision: str = ""

    @property
    def reached(self) -> bool:
        return self.meets_sqnr and not (self.scores and misses_bound(self.scores, self.pipeline.gates))

    @property
    def meets_sqnr(self) -> bool:
        least = self.pipeline.gates.min_sqnr_db
        return self.measured_on == "emulator" and self.sqnr_db is not None and self.sqnr_db >= least

    @property
    def tuned(self) -> Pipeline:
        return _with_overrides(self.pipeline, self.overrides)


def tune(workspace: Workspace, pipeline: Pipeline) -> Tuning:
    if not pipeline.verify.targets:
        raise InputError(
            f"{pipeline.where('verify.targets')}: name a target, so that tune can verify its result."
        )
    start = _Proof.of(workspace, pipeline)
    best = Tuning(pipeline, start.sqnr_db, {}, None, scores_before=start.scores, precision=start.precision)
    best = start.applied(best, {})
    if start.sqnr_db is not None and not best.meets_sqnr:
        best = _widen(workspace, best, start)
    if best.meets_sqnr and not best.reached:
        best = _aim_at_metric(workspace, best)
    return replace(best, failures=_build_the_rest(workspace, best.tuned)) if best.reached else best


@dataclass(frozen=True)
class _Proof:
    """The verify stages' figures, as the lowest for each graph."""

    emulator_db: Mapping[str, float]
    oracle_db: Mapping[str, float]
    blockers: tuple[Result, ...]
    scores: Scores | None = None
    precision: str = ""

    @classmethod
    def of(cls, workspace: Workspace, pipeline: Pipeline) -> "_Proof":
        # Without the bound, a shortfall starts no diagnosis. No other Action depends on it.
        stages = verify_stages(replace(pipeline, gates=replace(pipeline.gates, min_sqnr_db=_NO_BOUND_DB)))
        results = build_in_cache(workspace, stages)
        failed = (result for result in results.values() if not result.usable)
        if blockers := tuple(result for result in failed if not isinstance(result.task, Verify)):
            return cls({}, {}, blockers)

        def lowest(figure: Literal["sqnr_db", "oracle_sqnr_db"]) -> dict[str, float]:
            found = [
                (output[figure], stage.graph.name)
                for stage in stages
                if (made := results[stage.name].made)
                for output in cast(VerifyEvidence, made.evidence)["outputs"].values()
            ]
            return {graph: db for db, graph in sorted(found, reverse=True)}

        evidence = [cast(VerifyEvidence, made.evidence) for it in stages if (made := results[it.name].made)]
        scores = min(
            (each["scores"] for each in evidence if each["scores"]),
            key=lambda each: (not misses_bound(each, pipeline.gates), each["compiled"]),
            default=None,
        )
        precision = next((each["survey"]["precision"] for each in evidence), "")
        return cls(lowest("sqnr_db"), lowest("oracle_sqnr_db"), (), scores, precision)

    def applied(self, tuning: Tuning, overrides: Overrides) -> Tuning:
        return replace(
            tuning, overrides=overrides, sqnr_db=self.sqnr_db, failures=self.blockers, scores=self.scores
        )

    @property
    def sqnr_db(self) -> float | None:
        return min(self.emulator_db.values(), default=None)


def _widen(workspace: Workspace, best: Tuning, start: _Proof) -> Tuning:
    pipeline, least = best.pipeline, best.pipeline.gates.min_sqnr_db
    short = [graph.name for graph in pipeline.graphs if start.emulator_db[graph.name] < least]
    # How far the search's figure lies above the gate's: it may use fewer samples, and never the emulator.
    diagnoses = _diagnose(workspace, pipeline, dict.fromkeys(short))
    excess = {name: _sample_bias(diagnoses[name], start.oracle_db[name]) for name in short}
    for margin in _MARGINS_DB:
        found = _search(workspace, pipeline, {name: least + excess[name] + margin for name in short})
        overrides = _merged(found.values())
        hopeless = any(found[name]["sqnr_db"] < least + excess[name] - _HOPELESS_DB for name in found)
        if overrides and hopeless and margin == _MARGINS_DB[0]:
            on_cpu = min(each["sqnr_db"] for each in found.values())
            return replace(best, overrides=overrides, sqnr_db=on_cpu, measured_on="cpu", scores=None)
        proof = _Proof.of(workspace, _with_overrides(pipeline, overrides))
        attempt = proof.applied(best, overrides)
        if attempt.sqnr_db is None:
            return attempt
        if attempt.meets_sqnr:
            overshot = attempt.reached and margin != _MARGINS_DB[0] and attempt.sqnr_db > least + _SURPLUS_DB
            return shortened(attempt, partial(_tried, workspace, attempt)) if overshot else attempt
        best = max(best, attempt, key=lambda tuning: tuning.sqnr_db or 0)
        excess = {name: found[name]["sqnr_db"] - proof.emulator_db[name] for name in found}
    return best


def _aim_at_metric(workspace: Workspace, best: Tuning) -> Tuning:
    """Raise the SQNR until the emulator's score meets its bounds, and then drop what is not needed."""
    pipeline = best.pipeline
    diagnoses = _diagnose(workspace, pipeline, dict.fromkeys(graph.name for graph in pipeline.graphs))
    starts = {name: max(each["ranking"]["sqnr_db"], best.sqnr_db or 0) for name, each in diagnoses.items()}
    for gain in _GAINS_DB:
        found = _search(workspace, pipeline, {name: start + gain for name, start in starts.items()})
        attempt = _tried(workspace, best, _merged(found.values()))
        if attempt.reached:
            return shortened(attempt, partial(_tried, workspace, attempt))
        if attempt.meets_sqnr:
            best = max(best, attempt, key=lambda tuning: tuning.scores["compiled"] if tuning.scores else 0)
    return best


def shortened(tuning: Tuning, attempt_with: Callable[[Overrides], Tuning]) -> Tuning:
    """Bisect the ranked overrides on the emulator, where the CPU predicts the result badly."""
    entries, too_few = list(tuning.overrides.items()), 0
    for _ in range(_HALVINGS):
        if (size := (too_few + len(tuning.overrides)) // 2) == too_few:
            break
        if (attempt := attempt_with(dict(entries[:size]))).reached:
            tuning = attempt
        else:
            too_few = size
    return tuning


def _tried(workspace: Workspace, tuning: Tuning, overrides: Overrides) -> Tuning:
    return _Proof.of(workspace, _with_overrides(tuning.pipeline, overrides)).applied(tuning, overrides)


def _diagnose(
    workspace: Workspace, pipeline: Pipeline, goals_db: Mapping[str, float | None]
) -> dict[str, Diagnosed]:
    """Run the sensitivity analysis and the search.

    `goals_db` has a goal for each graph to study, by its name.
    """
    graphs = {graph.name: graph for graph in pipeline.graphs}
    tasks = {name: Diagnose(pipeline, graph=graphs[name], goal_db=db) for name, db in goals_db.items()}
    results = build_in_cache(workspace, tasks.values())
    return {name: made.evidence for name, task in tasks.items() if (made := results[task.name].made)}


def _search(workspace: Workspace, pipeline: Pipeline, goals_db: Mapping[str, float]) -> dict[str, Search]:
    diagnoses = _diagnose(workspace, pipeline, goals_db)
    return {name: search for name, each in diagnoses.items() if (search := each["search"])}


def _merged(searches: Iterable[Search]) -> Overrides:
    """Merge the graphs' overrides, with the most needed of each first."""
    ranks = zip_longest(*(each["overrides"].items() for each in searches))
    return dict(entry for rank in ranks for entry in rank if entry)


def _sample_bias(diagnosis: Diagnosed, oracle_db: float) -> float:
    ranking = diagnosis["ranking"]
    uses_all = len(ranking["samples"]) == diagnosis["samples"]
    return 0 if uses_all else min(0, ranking["sqnr_db"] - oracle_db)


def _build_the_rest(workspace: Workspace, pipeline: Pipeline) -> tuple[Result, ...]:
    """Build every remaining stage that needs no device. Returns those that fail."""
    profiles = tuple(entry for entry in pipeline.profiles if entry.route != "optrace")
    on_host = replace(pipeline, verify=replace(pipeline.verify, devices=()), profiles=profiles)
    return tuple(
        result for result in build_in_cache(workspace, final_stages(on_host)).values() if not result.usable
    )


def _with_overrides(pipeline: Pipeline, overrides: Overrides) -> Pipeline:
    options = pipeline.encodings
    return replace(pipeline, encodings=replace(options, overrides={**options.overrides, **overrides}))
