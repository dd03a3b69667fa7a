"""Finds the parts of a model's outputs that quantization destroys: channels, and a Concat's inputs (pieces).

Channels are judged in each output, and in each tensor that was only reshaped or joined to make it. A piece is
judged at its Concat. If it is lost there, the float model is run with that piece alone quantized. That shows
which output values depend on it, and how much.
"""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from operator import add
from typing import NamedTuple

import numpy as np

from htpflow.accuracy.evidence import Slice, Verdict
from htpflow.accuracy.sensitivity import Study
from htpflow.accuracy.simulator import Arrays, Encodings, rounded
from htpflow.accuracy.slices import FEWEST_VALUES, Moments, axes_of, channel_slice, judge_channels
from htpflow.model.proto import attributes
from htpflow.model.tensors import Array
from htpflow.operators.op import Tie
from htpflow.quantization.graph import Node, op_of

# A piece that keeps less than one bit is lost.
_LOST_DB = 6
# A piece is hidden in the average if the joined tensor's range is this many times its own.
_DWARFED = 16
# Improbable classes may round to 0 under a step that is this fine.
_FINE_STEP = 1 / 128
_PROBABILITIES = ("HardSigmoid", "Sigmoid", "Softmax")
_RESHAPES = (
    "DepthToSpace",
    "Flatten",
    "Identity",
    "Reshape",
    "SpaceToDepth",
    "Squeeze",
    "Transpose",
    "Unsqueeze",
)
# Only the suspects nearest the outputs are followed, since each costs a pass over the samples.
_MOST_SUSPECTS = 8
_WORST_LISTED = 8


class Piece(NamedTuple):
    """The tensor `name`, at `start:stop` along `axis` of the Concat's output `joined`."""

    name: str
    joined: str
    axis: int
    start: int
    stop: int

    @property
    def place(self) -> tuple[slice, ...]:
        return (*[slice(None)] * self.axis, slice(self.start, self.stop))


@dataclass(frozen=True)
class LostPart:
    """`blamed` is the tensor whose encoding loses it. `measure` gives its SQNR from a run of each sample."""

    slice: Slice
    blamed: str
    measure: Callable[[Sequence[Arrays]], float]


class Parts:
    """Give `observe` every tensor of every sample, and then ask for the verdicts."""

    def __init__(self, study: Study, caches: Collection[str]) -> None:
        self._study, self._graph = study, study.graph
        # Skip KV caches, whose heads and positions naturally differ in magnitude.
        self._outputs = [name for name in self._graph.outputs if name not in caches]
        self._sources = self._find_sources()
        self._coarsest = self._find_coarsest()
        self._pieces = {node.output[0]: list(self._pieces_of(node)) for node in self._concats()}
        self._channels: dict[tuple[str, int], Moments] = {}
        self._joined: dict[Piece, Moments] = {}

    def observe(self, name: str, exact: Array, actual: Array) -> None:
        for axis in axes_of(exact.shape) if name in self._sources else ():
            found = Moments.of(exact, actual, axis)
            self._channels[name, axis] = (
                found + known if (known := self._channels.get((name, axis))) else found
            )
        for piece in self._pieces.get(name, ()):
            found = Moments.of(exact[piece.place], self._as_it_ends(piece, actual))
            self._joined[piece] = found + known if (known := self._joined.get(piece)) else found

    def run(self, samples: Sequence[Arrays], encodings: Encodings) -> list[Arrays]:
        """For each sample, the tensors that a LostPart measures."""
        kept = {*self._sources, *self._graph.outputs}
        traces = (self._study.simulator.trace(sample, encodings) for sample in samples)
        return [{name: values for name, values in trace if name in kept} for trace in traces]

    def lost(self, samples: Sequence[Arrays]) -> list[LostPart]:
        """The parts that are lost. `samples` are run again if a part is suspected."""
        suspects = [piece for piece, moments in self._joined.items() if self._is_suspect(piece, moments)]
        verdicts = {key: judge_channels(moments) for key, moments in self._channels.items()}
        if not suspects and all(verdict == "kept" for verdict, _ in verdicts.values()):
            return []
        exact, actual = (self.run(samples, each) for each in (self._study.source, self._study.encodings))
        followed = (self._follow(piece, samples, exact, actual) for piece in suspects[-_MOST_SUSPECTS:])
        parts = [part for part in followed if part]
        # An output whose pieces are lost has lost channels too, for the same cause.
        explained = {part.slice["output"] for part in parts}
        for wanted in ("lost", "doubtful"):
            for (name, axis), (verdict, indices) in verdicts.items():
                if verdict == wanted and self._sources[name] not in explained:
                    explained.add(self._sources[name])
                    parts.append(self._lost_channels(name, axis, indices, verdict, exact))
        return parts

    def worst(self) -> list[Slice]:
        """The pieces and the channels of the outputs that have the lowest SQNR."""
        found = [
            self._piece_slice(piece, self._sources[piece.joined], float(moments.sqnr_db[0]), "kept")
            for piece, moments in self._joined.items()
            if piece.joined in self._sources and moments.live[0] and len(self._pieces[piece.joined]) > 1
        ]
        for (name, axis), moments in self._channels.items():
            if name in self._outputs and (live := np.flatnonzero(moments.live)).size:
                index = live[moments.sqnr_db[live].argmin(0, keepdims=True)]
                found.append(self._channel_slice(name, axis, index, "kept"))
        return sorted(found, key=lambda each: each["sqnr_db"])[:_WORST_LISTED]

    def _is_suspect(self, piece: Piece, moments: Moments) -> bool:
        encoding = self._study.encodings[self._coarsest[piece.joined]]
        (low, high), magnitude = encoding.span, float(moments.magnitude[0])
        if moments.kept_db[0] >= _LOST_DB or magnitude < 1e-5 * min(1, high - low):
            return False
        if moments.improbable[0] and encoding.scale <= _FINE_STEP and self._holds_probabilities(piece.name):
            return False
        is_flat = moments.lows[1, 0] == moments.highs[1, 0]
        varies = moments.varies[0] or moments.count < FEWEST_VALUES
        return bool(varies and (is_flat or _DWARFED * moments.span[0] <= high - low))

    def _follow(
        self, piece: Piece, samples: Sequence[Arrays], exact: Sequence[Arrays], actual: Sequence[Arrays]
    ) -> LostPart | None:
        """The piece as a lost part of the output that suffers most from it, if any does."""
        spoilt = [self._with_only(piece, sample) for sample in samples]
        worst: LostPart | None = None
        for output in (name for name in self._outputs if name in self._sources and name in exact[0]):
            masks = [one[output] != other[output] for one, other in zip(exact, spoilt, strict=True)]
            if not any(mask.any() for mask in masks):
                continue
            moments = partial(_masked, output, masks, exact)
            figure, alone = (float(reduce(add, moments(runs)).kept_db[0]) for runs in (actual, spoilt))
            if max(figure, alone) < _LOST_DB and not (worst and worst.slice["sqnr_db"] <= figure):
                found = self._piece_slice(piece, output, figure, "lost")
                worst = LostPart(found, self._coarsest[piece.joined], partial(_typical_db, moments))
        return worst

    def _with_only(self, piece: Piece, sample: Arrays) -> Arrays:
        """The float model's outputs, when this piece alone has its quantized values."""
        simulator = self._study.simulator
        joined = next(
            each for name, each in simulator.trace(sample, self._study.encodings) if name == piece.joined
        )

        def spoil(values: Array) -> Array:
            values = values.copy()
            values[piece.place] = self._as_it_ends(piece, joined)
            return values

        trace = simulator.trace(sample, self._study.source, {piece.joined: spoil})
        return {name: values for name, values in trace if name in self._outputs}

    def _as_it_ends(self, piece: Piece, joined: Array) -> Array:
        coarsest, values = self._coarsest[piece.joined], joined[piece.place]
        return values if coarsest == piece.joined else rounded(values, self._study.encodings[coarsest])

    def _lost_channels(
        self, name: str, axis: int, indices: Array, verdict: Verdict, exact: Sequence[Arrays]
    ) -> LostPart:
        def measure(runs: Sequence[Arrays]) -> float:
            pairs = zip(exact, runs, strict=True)
            moments = reduce(add, (Moments.of(one[name], other[name], axis) for one, other in pairs))
            return float(np.quantile(moments.kept_db[indices], 0.1))

        found = self._channel_slice(name, axis, indices, verdict)
        return LostPart(found, self._study.owners.get(name, name), measure)

    def _channel_slice(self, name: str, axis: int, indices: Array, verdict: Verdict) -> Slice:
        moments, rank = self._channels[name, axis], len(self._graph.shape(name))
        found = channel_slice(name, rank, axis, indices, moments, verdict)
        return {**found, "output": self._sources[name], "step": self._step(name)}

    def _piece_slice(self, piece: Piece, output: str, figure: float, verdict: Verdict) -> Slice:
        moments, coarsest = self._joined[piece], self._coarsest[piece.joined]
        return Slice(
            output=output,
            tensor=piece.name,
            index="",
            concat=self._graph.producers[coarsest].name,
            sqnr_db=round(figure, 2),
            span=[float(moments.lows[0, 0]), float(moments.highs[0, 0])],
            step=self._step(coarsest),
            verdict=verdict,
        )

    def _step(self, name: str) -> float | None:
        encoding = self._study.encodings.get(name)
        return float(encoding.scale.max()) if encoding and not encoding.is_float else None

    def _holds_probabilities(self, name: str) -> bool:
        node = self._graph.producers.get(self._study.owners.get(name, name))
        if node and op_of(node).tie is Tie.JOINS:
            return all(map(self._holds_probabilities, node.input))
        return bool(node and node.op_type in _PROBABILITIES)

    def _concats(self) -> list[Node]:
        """The Concat nodes that are quantized."""
        joins = (node for node in self._graph.nodes if op_of(node).tie is Tie.JOINS)
        return [node for node in joins if self._step(node.output[0])]

    def _pieces_of(self, node: Node) -> Iterator[Piece]:
        axis, start = attributes(node)["axis"] % len(self._graph.shape(node.output[0])), 0
        for name in node.input:
            stop = start + self._graph.shape(name)[axis]
            if name in self._graph.activations and 0 not in self._graph.shape(name):
                yield Piece(name, node.output[0], axis, start, stop)
            start = stop

    def _find_sources(self) -> dict[str, str]:
        """The output for each tensor that is one, or that is reshaped or joined into one."""
        sources = {name: name for name in self._outputs if self._graph.is_float(name)}
        for node in reversed(self._graph.nodes):
            if (output := sources.get(node.output[0])) and node.op_type in ("Concat", *_RESHAPES):
                inputs = node.input if node.op_type == "Concat" else node.input[:1]
                sources |= {
                    name: output for name in inputs if name in self._graph.producers and name not in sources
                }
        return sources

    def _find_coarsest(self) -> Mapping[str, str]:
        """For each tensor, the Concat output with the largest step that its values reach unchanged."""
        coarsest = {node.output[0]: node.output[0] for node in self._concats()}
        for node in reversed(self._graph.nodes):
            op = op_of(node)
            inputs = node.input if op.tie is Tie.JOINS else node.input[:1] if op.moves_data else ()
            for name in inputs:
                reached = [coarsest[each] for each in (name, *node.output) if each in coarsest]
                if reached:
                    coarsest[name] = max(reached, key=lambda each: self._step(each) or 0)
        return coarsest


def _masked(
    output: str, masks: Sequence[Array], exact: Sequence[Arrays], runs: Sequence[Arrays]
) -> list[Moments]:
    """The chosen values of an output, in each sample that has some."""
    samples = zip(masks, exact, runs, strict=True)
    return [Moments.of(one[output][mask], other[output][mask]) for mask, one, other in samples if mask.any()]


def _typical_db(moments: Callable[[Sequence[Arrays]], list[Moments]], runs: Sequence[Arrays]) -> float:
    """The median SQNR over the samples, since a fix must help more than the largest sample."""
    return float(np.median([each.kept_db[0] for each in moments(runs)]))
