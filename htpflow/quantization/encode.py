"""The encodings stage's Action: one set of encodings for all graphs, and the facts that its gate judges."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from htpflow.errors import SpecError
from htpflow.quantization.assignment import Policy, assign
from htpflow.quantization.binding import fitted
from htpflow.quantization.calibration.ranges import Range, read_ranges, union
from htpflow.quantization.encoding import Encoding
from htpflow.quantization.findings import (
    coverage,
    demands,
    names_in_file,
    pinned_fit,
    stretched,
    weight_bytes,
)
from htpflow.quantization.formats.aimet import EncodingsFile, read_encodings
from htpflow.quantization.formats.overrides_file import write_overrides
from htpflow.quantization.formats.qdq_import import load
from htpflow.quantization.graph import Network
from htpflow.quantization.overrides import Rule, RuleError, match_rules

_WIDTHS = {"w8a8": (8, 8), "w8a16": (8, 16), "w4a8": (4, 8), "w4a16": (4, 16), "fp16": (8, None)}


def encode(
    models: Sequence[str],
    ranges: Sequence[str],
    file: str | None,
    pinned: bool,
    precision: str | None,
    granularity: str,
    block_size: int | None,
    overrides: Mapping[str, Rule],
    kv: Mapping[str, str],
    folded: Sequence[str],
    changed_weights: Sequence[str],
    labels: Mapping[str, str],
    places: Mapping[str, str],
) -> dict[str, Any]:
    """Write quantization_overrides.json. `labels` are users' names of files, `places` those of overrides."""
    loaded = [load(Path(model)) for model in models]
    networks = [network for network, _ in loaded]
    listed = read_encodings(Path(file), labels[file]) if file else EncodingsFile()
    measured = [read_ranges(Path(name), labels.get(name, name)) for name in ranges]
    given = [
        fitted(network, own, "the model") | fitted(network, listed.encodings, labels.get(file or "", ""))
        for network, own in loaded
    ]
    if precision == "fp16":
        given = [{} for _ in networks]
    weight_bits, activation_bits = _WIDTHS[precision] if precision else _usual_widths(networks[0], given[0])
    is_qdq = any(own for _, own in loaded)
    policy = Policy(
        weight_bits,
        activation_bits,
        granularity,
        block_size if granularity in ("per_block", "lpbq") else None,
        derives_weights=bool(ranges) or not (file or is_qdq),
        left_float=frozenset() if ranges or file else _left_float(loaded),
        stale=frozenset(changed_weights) & listed.encodings.keys(),
        ranges=_merged([*(found.tensors for found in measured), *_constant_ranges(networks)]),
        kv=kv,
    )
    names = {name: None for network in networks for name in (*network.activations, *network.parameters)}
    encodings: dict[str, Encoding] = {}
    try:
        rules = match_rules(overrides, names, _unencodable(networks, folded))
        for network, known in zip(networks, given, strict=True):
            encodings = assign(network, known, rules, policy) | encodings
    except RuleError as error:
        raise SpecError.at(places[error.key], str(error)) from None

    constants = {name for network in networks for name in network.constants}
    ordered = {name: encodings[name] for name in names if name in encodings}
    write_overrides(Path("quantization_overrides.json"), ordered, constants)
    return {
        **coverage(networks, encodings, {name for known in given for name in known}, kv),
        "stretched": stretched(given[0].keys() & networks[0].activations.keys(), encodings),
        **demands(networks, encodings),
        "weight_bytes": weight_bytes(networks, encodings),
        "file": names_in_file(networks, listed, folded, policy.stale) if file else None,
        "pinned": pinned_fit(networks, measured[0]) if pinned else None,
    }


def _usual_widths(network: Network, given: Mapping[str, Encoding]) -> tuple[int, int]:
    """Without a precision in the spec, gaps are filled like most of the file."""

    def usual(names: Iterable[str]) -> int:
        widths = Counter(given[name].bits for name in names if name in given and not given[name].is_float)
        return widths.most_common(1)[0][0] if widths else 8

    return usual(filter(network.is_weight, network.parameters)), usual(network.activations)


def _left_float(loaded: Sequence[tuple[Network, Mapping[str, Encoding]]]) -> frozenset[str]:
    """Float constants of a node that reads dequantized tensors. A bias fused to its MatMul is not one."""
    return frozenset(
        name
        for network, own in loaded
        for name, use in network.parameters.items()
        if name not in own and any(other in own for other in use.node.input)
    )


def _constant_ranges(networks: Sequence[Network]) -> list[dict[str, Range]]:
    """A constant that was folded from shapes has one name but other values in each graph."""
    if len(networks) == 1:
        return []
    return [
        {name: Range(network.value_span(name)) for name in network.parameters if not network.is_weight(name)}
        for network in networks
    ]


def _merged(tables: Iterable[Mapping[str, Range]]) -> dict[str, Range]:
    merged: dict[str, Range] = {}
    for table in tables:
        for name, found in table.items():
            merged[name] = union(merged[name], found) if name in merged else found
    return merged


def _unencodable(networks: Sequence[Network], folded: Sequence[str]) -> dict[str, str]:
    reasons = dict.fromkeys(folded, "The model stage folded that tensor away. Name the one that follows it.")
    for network in networks:
        reasons |= {node.name: f"That is a node. Its output is {node.output[0]!r}." for node in network.nodes}
        for name in (*network.uses, *network.outputs):
            reasons[name] = (
                "A bias is always int32, and an op's settings are never quantized."
                if network.is_float(name)
                else "That tensor holds no floats."
            )
    return reasons
