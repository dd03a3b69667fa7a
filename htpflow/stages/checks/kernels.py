"""Checks on the kernels that the compiler chose.

They catch faults that cost speed or size but not accuracy.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from htpflow.checks import Check, failed, passed, skipped, warned
from htpflow.errors import did_you_mean
from htpflow.quantization.evidence import Converted
from htpflow.spec.pipeline import Gates
from htpflow.spec.target import Target
from htpflow.stages.checks.context import alike, by_cause, largest
from htpflow.text import byte_size, counted, listing
from htpflow.toolchains.evidence import Lowering

_FIRST_ARCH_THAT_PACKS = 73
_TOLD = 3
_INSERTED = "An inserted op"


class Lowered(NamedTuple):
    """One compiled graph, and what went into it."""

    lowering: Lowering
    source: Converted

    def unasked(self, by_node: Mapping[str, Mapping[str, int]], gates: Gates) -> dict[str, Mapping[str, int]]:
        """Without the nodes that may run in floating point."""
        if self.source["float_model"] or not by_node:
            return {}
        allowed = {*self.source["float_nodes"], *gates.allow_float}
        return {node: kernels for node, kernels in by_node.items() if node not in allowed}


def kernel_checks(graphs: Sequence[Lowered], target: Target, gates: Gates) -> Iterator[Check]:
    yield _expected_kernels(graphs, gates)
    yield _float_fallback(graphs, gates)
    yield _stray_conversions(graphs, gates)
    yield _int32_bias(graphs)
    if any(graph.source["four_bit"] for graph in graphs):
        yield _packed_w4(graphs, target)
    yield _spill(graphs, target, gates)


def known_nodes(unknown: Mapping[str, str] | None) -> Iterator[Check]:
    """Check that the nodes named under `gates` exist, since a misspelling would switch a check off."""
    if unknown:
        sentences = (
            f"The gates name {name!r}, which is not a node of the model.{hint}"
            for name, hint in unknown.items()
        )
        yield failed("known-nodes", " ".join(sentences), unknown)
    elif unknown is not None:
        yield passed("known-nodes", "Every node that the gates name is in the model.")


def _expected_kernels(graphs: Sequence[Lowered], gates: Gates) -> Check:
    """Check `gates.kernels`, in each graph and part that has the node."""
    judged, faults = set(), {}
    for graph in graphs:
        for node in gates.kernels.keys() & graph.source["nodes"].keys():
            judged.add(node)
            found = [*graph.lowering["before"].get(node, ()), *graph.lowering["kernels"].get(node, ())]
            if missing := [name for name in gates.kernels[node] if _bare(name) not in map(_bare, found)]:
                faults[node] = _missing_kernels(node, missing, found)
    if faults:
        faults = dict(sorted(faults.items()))
        return failed("expected-kernels", f"{_told(faults)} Check its encodings, or gates.kernels.", faults)
    if not judged:
        return skipped("expected-kernels", "gates.kernels names no node here.")
    return passed("expected-kernels", f"The expected kernels run {listing(sorted(judged))}.", sorted(judged))


def _missing_kernels(node: str, missing: Sequence[str], found: Sequence[str]) -> str:
    if not found:
        return f"{node} has no {listing(missing)}: it was folded into a neighbour, and has no kernel."
    return (
        f"{node} has no {listing(missing)}: it became {listing(found, 8)}.{did_you_mean(missing[0], found)}"
    )


def _bare(kernel: str) -> str:
    return kernel.removeprefix("q::").removeprefix("QNN_")


def _float_fallback(graphs: Sequence[Lowered], gates: Gates) -> Check:
    causes: dict[str, tuple[str, bool]] = {}
    unencoded: dict[str, list[str]] = {}
    kernels: dict[str, Mapping[str, int]] = {}
    for graph in graphs:
        kernels |= (found := graph.unasked(graph.lowering["float_kernels"], gates))
        for node in found:
            unencoded[node] = graph.source["unencoded"].get(node, [])
            causes[node] = graph.source["nodes"].get(node, ""), bool(unencoded[node])
    if causes:
        faults = {
            nodes[0] or _INSERTED: _fell_back(
                nodes, _total(map(kernels.__getitem__, nodes)), [name for n in nodes for name in unencoded[n]]
            )
            for nodes in alike(causes).values()
        }
        return failed("float-fallback", _told(faults), filter(None, causes), kernels=_total(kernels.values()))
    asked = sorted({node for graph in graphs for node in graph.lowering["float_kernels"]})
    if asked:
        return passed(
            "float-fallback", f"Floating point runs only where asked: {counted(len(asked), 'node')}."
        )
    return passed("float-fallback", "No kernel computes in floating point.")


def _fell_back(nodes: Sequence[str], kernels: Iterable[str], unencoded: Sequence[str]) -> str:
    names = listing((node or _INSERTED for node in nodes), _TOLD)
    verb, their, them = ("runs", "its", names) if len(nodes) == 1 else ("run", "their", "them")
    runs, allow = f"{names} {verb} as {listing(kernels, _TOLD)}", f"list {them} under gates.allow_float"
    if not unencoded:
        cause = f"HTP has no integer kernel for {their} encodings"
        return f"{runs} because {cause}. Try another precision, or {allow}."
    tensors = listing(dict.fromkeys(unencoded))
    lack = f"tensor {tensors} has" if len(set(unencoded)) == 1 else f"tensors {tensors} have"
    return f"{runs} because {lack} no encoding. Encode {tensors}, or {allow}."


def _stray_conversions(graphs: Sequence[Lowered], gates: Gates) -> Check:
    """Find Quantize and Dequantize kernels inside the graph.

    Those around a float node are left to float-fallback.
    """
    stray: dict[str, Mapping[str, int]] = {}
    fell_back = False
    for graph in graphs:
        found, in_float = graph.unasked(graph.lowering["conversions"], gates), graph.lowering["float_kernels"]
        stray |= {node: kernels for node, kernels in found.items() if node not in in_float}
        fell_back |= not found.keys().isdisjoint(in_float)
    if fell_back and not stray:
        return skipped("stray-conversions", "The only conversions serve the nodes under float-fallback.")
    if not stray:
        return passed("stray-conversions", "No stray Quantize or Dequantize is inside the graph.")
    places = by_cause({node or _INSERTED.lower(): ", ".join(kernels) for node, kernels in stray.items()})
    return failed(
        "stray-conversions",
        f"Activations pass through floating point at {places}. Encode every tensor of such a node, "
        "or list it under gates.allow_float.",
        filter(None, stray),
        kernels=_total(stray.values()),
    )


def _int32_bias(graphs: Sequence[Lowered]) -> Check:
    bad = {node: what for graph in graphs for node, what in graph.lowering["bad_biases"].items()}
    if not bad:
        return passed("int32-bias", "Every integer convolution loads its bias as an Int32 constant.")
    told = by_cause(bad)
    message = f"The bias is not an Int32 constant in {told}. Make it an initializer of the model."
    return failed("int32-bias", message, bad)


def _packed_w4(graphs: Sequence[Lowered], target: Target) -> Check:
    """Check that 4-bit weights are packed.

    They share a kernel and a type with 8-bit ones, so only size tells.
    """
    packed, loose, packable = set[str](), set[str](), set[str]()
    for graph in graphs:
        stored = graph.lowering["weight_bytes"]
        for node, elements in graph.source["four_bit"].items():
            (packed if 0 < stored.get(node, 0) < elements else loose).add(node)
        packable.update(graph.lowering["packable"])
    soc, names = target.soc, sorted(loose)
    if not loose:
        return passed(
            "packed-w4", f"The 4-bit weights of {counted(len(packed), 'node')} are stored two to a byte."
        )
    message = f"The 4-bit weights of {listing(names)} take a byte each"
    if soc.arch < _FIRST_ARCH_THAT_PACKS:
        return warned(
            "packed-w4", f"{message}: {soc.name} is v{soc.arch}, and packing needs v73. Use 8 bits.", names
        )
    if packed or not loose & packable:
        cause = "HTP does not pack every layer, such as depthwise, dilated or narrow ones"
        return warned(
            "packed-w4", f"{message}: {cause}. 8 bits would take no more.", names, packed=len(packed)
        )
    return failed("packed-w4", f"{message}, as 8-bit ones would. Give them symmetric 4-bit encodings.", names)


def _spill(graphs: Sequence[Lowered], target: Target, gates: Gates) -> Check:
    """Check the spill from VTCM to DRAM. Graphs run one at a time, so the worst is judged."""
    worst = max((Counter(graph.lowering["spill_bytes"]) for graph in graphs), key=Counter.total)
    total, limit, nodes = worst.total(), gates.max_spill_bytes, largest(worst)
    if not total:
        return passed("spill", f"Nothing spills from {target.vtcm_mb} MB of VTCM.", bytes=0)
    spills = f"{byte_size(total)} spills from {target.vtcm_mb} MB of VTCM to DRAM"
    spills += f", most from {', '.join(nodes.values())}" if nodes else ""
    can_grow = target.vtcm_mb < target.soc.vtcm_mb
    remedy = f"Raise vtcm_mb (up to {target.soc.vtcm_mb})" if can_grow else "Use smaller or 8-bit activations"
    if limit is None:
        return warned(
            "spill", f"{spills}. {remedy}, or accept it with gates.max_spill_bytes.", nodes, bytes=total
        )
    if total > limit:
        return failed("spill", f"{spills}; gates.max_spill_bytes is {limit:,}. {remedy}.", nodes, bytes=total)
    return passed("spill", f"{spills}, within gates.max_spill_bytes.", bytes=total)


def _total(counts: Iterable[Mapping[str, int]]) -> dict[str, int]:
    return dict(sum(map(Counter, counts), Counter[str]()))


def _told(sentences: Mapping[str, str]) -> str:
    shown, rest = list(sentences.values())[:_TOLD], list(sentences)[_TOLD:]
    return " ".join([*shown, f"Likewise {listing(rest)}."] if rest else shown)
