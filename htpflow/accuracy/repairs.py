"""Finds fixes for an output's collapsed parts: a step on the CPU, or 16 bits. Each is simulated first."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import TypeVar

from htpflow.accuracy.evidence import CpuRepair, Repairs, WideRepair
from htpflow.accuracy.mixed_precision import Remedies
from htpflow.accuracy.parts import LostPart
from htpflow.accuracy.sensitivity import Study
from htpflow.accuracy.simulator import Arrays, Encodings
from htpflow.quantization.graph import Node, QuantGraph, op_of

# A repair brings a part back if it gives it this much. One that gives half is better than none.
_RESTORED_DB = 20
# How many nodes before the blamed one a repair may reach.
_MOST_DEPTH = 6
_MOST_OVERRIDES = 16

R = TypeVar("R", CpuRepair, WideRepair)


def find_repairs(
    parts: Sequence[LostPart], remedies: Remedies, run: Callable[[Encodings], Sequence[Arrays]]
) -> Repairs:
    """The smallest repair of each kind that works."""
    study, graph = remedies.study, remedies.study.graph
    regions = list(_regions(graph, {part.blamed for part in parts}))
    near = {name for nodes in regions for node in nodes for name in (*node.input, *node.output)}

    def lowest(encodings: Encodings) -> float:
        runs = run(encodings)
        return round(min(part.measure(runs) for part in parts), 2)

    def smallest(candidates: Iterable[tuple[R, Encodings]]) -> R | None:
        """The smallest fix that works.

        Earlier layers stay in float, since no fix here removes their noise.
        """
        tried: list[tuple[float, R, Encodings]] = []
        for repair, encodings in candidates:
            local = {
                name: each for name, each in encodings.items() if name in near and name in graph.activations
            }
            tried.append((min(lowest({**study.source, **local}), _RESTORED_DB), repair, encodings))
            if tried[-1][0] == _RESTORED_DB:
                break
        figure, best, encodings = max(tried, key=lambda each: round(each[0] / 3), default=(0, None, {}))
        if best is None or figure < _RESTORED_DB / 2:
            return None
        best["sqnr_db"] = lowest(encodings)
        return best

    cpu, wide = smallest(_cuts(study, regions)), smallest(_widenings(remedies, regions))
    # 16 bits are worth trying only if they are enough by themselves.
    return Repairs(cpu=cpu, wide=wide if wide and wide["sqnr_db"] >= _RESTORED_DB / 2 else None)


def _cuts(study: Study, regions: Iterable[Sequence[Node]]) -> Iterator[tuple[CpuRepair, Encodings]]:
    graph = study.graph
    for nodes in regions:
        made = {name for node in nodes for name in node.output}
        read = dict.fromkeys(name for node in nodes for name in node.input if name in graph.activations)
        entering = [name for name in read if name not in made]
        if len(nodes) < len(graph.nodes) and (after := _cut_at(graph, nodes, entering)):
            only_joins = all(op_of(node).moves_data or node.op_type == "Concat" for node in nodes)
            outputs = dict.fromkeys((*entering, *(name for name in graph.outputs if name not in made)))
            are_computed = only_joins and outputs.keys() <= graph.producers.keys()
            repair = CpuRepair(
                after=after, nodes=len(nodes), outputs=[*outputs] if are_computed else None, sqnr_db=0
            )
            yield repair, {name: each for name, each in study.encodings.items() if name not in made}


def _cut_at(graph: QuantGraph, nodes: Sequence[Node], entering: Sequence[str]) -> list[str]:
    """The tensors for cpu.after that move just these nodes, if any do. All their readers go to the CPU."""
    inside = {node.name for node in nodes}
    after = [name for name in entering if all(use.node.name in inside for use in graph.uses[name])]
    reached = set(after)
    for node in nodes:
        if reached.isdisjoint(node.input):
            return []
        reached.update(node.output)
    return after


def _widenings(
    remedies: Remedies, regions: Iterable[Sequence[Node]]
) -> Iterator[tuple[WideRepair, Encodings]]:
    study = remedies.study
    for nodes in regions:
        owners = (name for node in nodes for name in node.output if name in study.groups)
        wider = {name: remedy for name in owners if (remedy := remedies.widened(name))}
        if 0 < len(wider) <= _MOST_OVERRIDES:
            changes = {name: new for each in wider.values() for name, new in each.encodings.items()}
            overrides = {name: each.override for name, each in wider.items()}
            yield WideRepair(overrides=overrides, sqnr_db=0), {**study.encodings, **changes}


def _regions(graph: QuantGraph, blamed: Collection[str]) -> Iterator[list[Node]]:
    """Growing sets of nodes to fix: these tensors' producers and all downstream, then one node earlier.

    None starts before a convolution or a matrix product.
    """
    starts = set(blamed) & graph.producers.keys()
    for _ in range(_MOST_DEPTH if starts else 0):
        reached, nodes = set(starts), []
        for node in graph.nodes:
            if not reached.isdisjoint((*node.input, *node.output)):
                reached.update(node.output)
                nodes.append(node)
        yield nodes
        movable = (graph.producers[name] for name in starts if not op_of(graph.producers[name]).is_linear)
        earlier = {name for node in movable for name in node.input if name in graph.producers}
        if earlier <= starts:
            return
        starts |= earlier
