"""Reads a package's graphs as a decoder, and refuses those that ONNX Runtime GenAI could not drive."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import takewhile

from htpflow.engine.action import Json
from htpflow.errors import InputError, did_you_mean
from htpflow.package.graphs import ShippedGraph
from htpflow.text import listing
from htpflow.toolchains.evidence import Tensor
from htpflow.toolchains.names import qnn_name

KINDS = ("key", "value")
# GenAI's roles, with the tensor names that it expects unless a config gives others.
_USUAL_NAMES = {
    "input_ids": "input_ids",
    "attention_mask": "attention_mask",
    "position_ids": "position_ids",
    "past_key_names": "past_key_values.%d.key",
    "past_value_names": "past_key_values.%d.value",
    "logits": "logits",
    "present_key_names": "present.%d.key",
    "present_value_names": "present.%d.value",
}
_SEE = "docs/packaging.md describes the graphs that GenAI needs."


@dataclass(frozen=True)
class Decoder:
    """A package's graphs, in the roles that GenAI gives them.

    Attributes:
        prefill: The name of the graph that takes the prompt. `decode` takes one token.
        names: The compiled name of the tensor in each of GenAI's roles. "%d" stands for the layer.
        tensors: The inputs and outputs of all the prefill graph's parts.
    """

    prefill: str
    decode: str
    names: Mapping[str, str]
    tensors: Mapping[str, Tensor]

    def tensor(self, role: str, layer: int = 0) -> Tensor:
        name = self.names[role].replace("%d", str(layer))
        if name not in self.tensors:
            advice = did_you_mean(name, self.tensors)
            raise InputError(f"the graph {self.prefill} has no tensor {name!r} for {role}.{advice} {_SEE}")
        return self.tensors[name]

    @property
    def window(self) -> int:
        """How many tokens one prefill takes."""
        return self.tensor("input_ids")["shape"][-1]

    @property
    def slots(self) -> int:
        return self.tensor("attention_mask")["shape"][-1]

    @property
    def layers(self) -> range:
        names = (self.names["past_key_names"].replace("%d", str(layer)) for layer in range(len(self.tensors)))
        return range(len(set(takewhile(self.tensors.__contains__, names))))

    def caches(self, tense: str) -> list[Tensor]:
        """Every layer's "past" inputs, or its "present" outputs."""
        return [self.tensor(f"{tense}_{kind}_names", layer) for layer in self.layers for kind in KINDS]


def find_decoder(graphs: Sequence[ShippedGraph], section: Mapping[str, Json], own: Json) -> Decoder:
    """Find the prefill and decode graphs. `section` is the spec's, and `own` the model's own config."""
    tensors: dict[str, dict[str, Tensor]] = {}
    for graph in graphs:
        io = (*graph.io["inputs"], *graph.io["outputs"])
        tensors.setdefault(graph.name, {}).update({tensor["name"]: tensor for tensor in io})
    names = _names(own, tensors[graphs[0].name])
    views = {name: Decoder(name, name, names, io) for name, io in tensors.items()}
    prefill = _pick("prefill", section, {name: v.window for name, v in views.items() if v.window > 1})
    decode = _pick("decode", section, {name: v.window for name, v in views.items() if v.window == 1})
    for name in (prefill, decode):
        _require_protocol(views[name], views[prefill].slots)
        _require_known_inputs(views[name], [graph for graph in graphs if graph.name == name])
    return Decoder(prefill, decode, names, tensors[prefill])


def _names(own: Json, tensors: Mapping[str, Tensor]) -> dict[str, str]:
    decoder = own["model"]["decoder"] if own else {}
    given = _USUAL_NAMES | decoder.get("inputs", {}) | decoder.get("outputs", {})
    names = {}
    for role in _USUAL_NAMES:
        name = str(given[role])
        respelt = qnn_name(name.replace("%d", "LAYER")).replace("LAYER", "%d")
        names[role] = respelt if respelt.replace("%d", "0") in tensors else name
    return names


def _pick(key: str, section: Mapping[str, Json], windows: Mapping[str, int]) -> str:
    """Choose the graph for a role.

    `windows` holds the candidates, with the number of tokens that each takes.
    """
    takes = "several tokens" if key == "prefill" else "one token"
    if not windows:
        raise InputError(f"GenAI needs a {key} graph that takes {takes}. Add one under graphs.")
    if key not in section:
        return max(windows, key=windows.__getitem__)
    if qnn_name(section[key]) not in windows:
        raise InputError(
            f"{key} is {section[key]!r}, but the graphs that take {takes} are {listing(windows)}."
        )
    return qnn_name(section[key])


def _require_protocol(graph: Decoder, slots: int) -> None:
    """Raise unless GenAI can drive the graphs.

    It gives both one mask, and one type and shape for all caches.
    """
    first = graph.tensor("past_key_names")
    heads, size = first["shape"][1:2], first["shape"][3:]
    wanted = [
        (graph.tensor("input_ids"), [1, graph.window]),
        (graph.tensor("attention_mask"), [1, slots]),
        (graph.tensor("logits"), [1, graph.window, graph.tensor("logits")["shape"][-1]]),
        *((past, [1, *heads, slots - graph.window, *size]) for past in graph.caches("past")),
        *((present, [1, *heads, slots, *size]) for present in graph.caches("present")),
    ]
    for tensor, shape in wanted:
        if tensor["shape"] != shape:
            raise InputError(
                f"{tensor['name']} is {tensor['shape']} in the graph {graph.prefill}, where GenAI would give "
                f"{shape}. {_SEE}"
            )
    caches = (*graph.caches("past"), *graph.caches("present"))
    if odd := [tensor["name"] for tensor in caches if tensor["dtype"] != first["dtype"]]:
        raise InputError(
            f"GenAI keeps every cache in one type, but {first['name']} is {first['dtype']}, unlike "
            f"{listing(odd)}. Give them equal bits under encodings.overrides."
        )


def _require_known_inputs(graph: Decoder, parts: Sequence[ShippedGraph]) -> None:
    known = {graph.names[role] for role in ("input_ids", "attention_mask", "position_ids")}
    known |= {past["name"] for past in graph.caches("past")}
    known |= {tensor["name"] for part in parts for tensor in part.io["outputs"]}
    if unknown := [each["name"] for part in parts for each in part.io["inputs"] if each["name"] not in known]:
        raise InputError(f"GenAI cannot supply {listing(unknown)} in the graph {graph.prefill}. {_SEE}")
