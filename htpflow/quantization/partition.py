"""The split stage's Actions. Model and encodings are sliced apart, so an override copies no weight."""

import json
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from htpflow.errors import InputError, SpecError
from htpflow.model.proto import pb, read_model
from htpflow.model.split import Plan, Splitter, write_parts
from htpflow.model.tensors import DTYPES
from htpflow.quantization.formats.aimet import ACTIVATIONS, PARAMETERS
from htpflow.quantization.formats.qdq_import import lifted_names, load
from htpflow.quantization.graph import Network
from htpflow.text import listing, write_json

_MODEL = Path("model.onnx")
_OVERRIDES = "quantization_overrides.json"
# The part of each node, by its name. The first graph's is given to the others.
_PLACES, _GIVEN_PLACES = Path("places.json"), Path("given_places.json")
# What `slice_encodings` must know of each part.
_CONTENTS = Path("contents.json")

Json = Mapping[str, Any]


def slice_model(parts: Sequence[str], at: Sequence[Sequence[str]], where: str) -> dict[str, Any]:
    """Writes <part>/model.onnx for each part. `where` is the spec's line, for errors."""
    model = read_model(_MODEL)
    given = json.loads(_GIVEN_PLACES.read_bytes()) if _GIVEN_PLACES.exists() else {}
    splitter = Splitter(model)
    try:
        if given:
            plan = splitter.like(given, len(parts))
        else:
            plan = splitter.at_tensors(at) if at else splitter.into_parts(len(parts))
        models = splitter.parts(plan)
        _require_outputs(model, models)
    except InputError as error:
        raise SpecError.at(where, str(error)) from None

    paths = [part / _MODEL for part in map(Path, parts)]
    write_parts(models, paths)
    names = lifted_names(_MODEL)
    _CONTENTS.write_text(json.dumps({path.parent.name: _contents(path, names) for path in paths}))
    places = _places(model, plan)
    _PLACES.write_text(json.dumps(places))
    return {"moved": [node for node, part in places.items() if given.get(node, part) != part]}


def slice_encodings() -> dict[str, Any]:
    """Writes <part>/quantization_overrides.json, in the part's own order and with nothing of other parts."""
    whole = json.loads(Path(_OVERRIDES).read_bytes())
    entries = {entry["name"]: entry for section in (ACTIVATIONS, PARAMETERS) for entry in whole[section]}
    parts = {}
    for part, contents in json.loads(_CONTENTS.read_bytes()).items():
        own = {
            name: entries[source] | {"name": name}
            for name, source in contents["names"].items()
            if source in entries
        }
        sizes = contents["elements"]
        sections = {
            ACTIVATIONS: [entry for name, entry in own.items() if name not in sizes],
            PARAMETERS: [entry for name, entry in own.items() if name in sizes],
        }
        Path(part).mkdir()
        write_json(Path(part, _OVERRIDES), {"version": whole["version"], **sections})
        parts[part] = {
            "io": {end: [_encoded(port, own) for port in ports] for end, ports in contents["io"].items()},
            "weight_bytes": sum(_bits(own[name]) * sizes[name] for name in sizes if name in own) // 8,
        }
    return {"parts": parts}


def _require_outputs(model: pb.ModelProto, parts: Sequence[pb.ModelProto]) -> None:
    made = {value.name for part in parts for value in part.graph.output}
    if lost := [value.name for value in model.graph.output if value.name not in made]:
        raise InputError(f"no node computes {listing(lost)}, so no part can give it. Remove that output.")


def _places(model: pb.ModelProto, plan: Plan) -> dict[str, int]:
    return {model.graph.node[index].name: part for part, nodes in enumerate(plan) for index in nodes}


def _contents(path: Path, whole_names: Mapping[str, str]) -> dict[str, Any]:
    """A cut through a QDQ model exposes a Q or DQ node's tensor, which the whole knows by another name."""
    network, _ = load(path)
    renames = {own: whole_names.get(name, name) for name, own in lifted_names(path).items()}
    return {
        "names": {
            name: renames.get(name) or whole_names.get(name, name)
            for name in (*network.activations, *network.parameters)
        },
        "elements": {name: math.prod(network.types[name].shape) for name in network.parameters},
        "io": {
            "inputs": [_port(network, name) for name in network.inputs],
            "outputs": [_port(network, name) for name in network.outputs],
        },
    }


def _port(network: Network, name: str) -> dict[str, Any]:
    code, shape = network.types[name]
    return {"name": name, "dtype": DTYPES[code].name, "shape": list(shape), "scale": None, "offset": None}


def _encoded(port: Json, entries: Mapping[str, Json]) -> Json:
    entry = entries.get(port["name"])
    if not entry or entry["dtype"] == "FLOAT":
        return port
    return {**port, "dtype": f"uint{entry['bw']}", "scale": entry["scale"][0], "offset": entry["offset"][0]}


def _bits(entry: Json) -> int:
    return int(entry.get("compressed_bw", entry["bw"]))
