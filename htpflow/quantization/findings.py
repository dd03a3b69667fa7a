"""Facts about a set of encodings, for the gate to judge. None depends on a target."""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from htpflow.errors import nearest
from htpflow.model.masks import is_masked
from htpflow.quantization.calibration.ranges import Ranges, drift, sketch_weights
from htpflow.quantization.encoding import Encoding
from htpflow.quantization.formats.aimet import ACTIVATIONS, PARAMETERS, EncodingsFile
from htpflow.quantization.graph import Network
from htpflow.quantization.lpbq import channel_scale
from htpflow.quantization.op_rules import FAILING_LOG_STEP, Step, bias_steps, plan_step
from htpflow.quantization.ops import LINEAR, NORMS, RMS_NORMS, Role

_INT32_MAX = 2**31 - 1
# Finding the nearest name takes time in proportion to the model, so only the first few get one.
_MAX_SUGGESTIONS = 5

Encodings = Mapping[str, Encoding]


def coverage(
    networks: Sequence[Network], encodings: Encodings, given: Collection[str], kv: Mapping[str, str]
) -> dict[str, Any]:
    kinds: dict[str, str] = {}
    for network in networks:
        kinds |= dict.fromkeys(network.activations, "activation")
        for name, use in network.parameters.items():
            kinds[name] = "constant" if use.role is Role.OPERAND else "weight"
    gaps = {name: kind for name, kind in kinds.items() if name not in encodings}
    widths = Counter(
        f"{'a' if kinds[name] == 'activation' else 'w'}{'float' if encoding.is_float else encoding.bits}"
        for name, encoding in encodings.items()
        if kinds[name] == "activation" or any(network.is_weight(name) for network in networks)
    )
    return {
        "expected": len(kinds),
        "given": len(given),
        "missing": [name for name, kind in gaps.items() if kind != "constant"],
        "float_constants": [name for name, kind in gaps.items() if kind == "constant"],
        "widths": dict(sorted(widths.items())),
        "kv_pairs": len(kv),
        "kv_unequal": [past for past, present in kv.items() if encodings.get(past) != encodings.get(present)],
    }


def stretched(names: Collection[str], encodings: Encodings) -> list[str]:
    """Those of `names` whose encoding was made for a mask's minus infinity."""
    return sorted(name for name in names if not encodings[name].is_float and is_masked(*encodings[name].span))


def names_in_file(
    networks: Sequence[Network], listed: EncodingsFile, folded: Collection[str], stale: Collection[str]
) -> dict[str, Any]:
    """Names that the model stage folded away are no fault of the file."""
    names = {name for network in networks for name in network.types}
    unknown = sorted(listed.encodings.keys() - names - set(folded))
    weights = {name for network in networks for name in network.parameters if network.is_weight(name)}
    activations = {name for network in networks for name in network.activations}
    wrong = {ACTIVATIONS: weights, PARAMETERS: activations}
    unlisted = sorted(names - listed.encodings.keys())
    return {
        "entries": len(listed.encodings),
        "unknown": unknown,
        "nearest": {
            name: _nearest(name, unlisted) or _nearest(name, sorted(names))
            for name in unknown[:_MAX_SUGGESTIONS]
        },
        "misfiled": {name: section for name, section in listed.sections.items() if name in wrong[section]},
        "stale": sorted(stale),
    }


def _nearest(name: str, known: Sequence[str]) -> str | None:
    """Exporters add suffixes, which can outweigh a short name."""
    return nearest(name, known) or max(filter(name.startswith, known), key=len, default=None)


def pinned_fit(networks: Sequence[Network], pinned: Ranges) -> dict[str, Any]:
    activations = {name: None for network in networks for name in network.activations}
    moved = {
        name: round(drift(pinned.weights[name], sketch), 3)
        for name, sketch in sketch_weights(networks[0]).items()
        if name in pinned.weights
    }
    return {
        "unknown": [name for name in pinned.tensors if name not in activations],
        "missing": [name for name in activations if name not in pinned.tensors],
        "drift": {name: share for name, share in moved.items() if share},
    }


def weight_bytes(networks: Sequence[Network], encodings: Encodings) -> int:
    """The size of the constants as encoded. Those that several graphs have count once."""
    shapes = {name: network.types[name].shape for network in networks for name in network.parameters}
    return sum(math.prod(shapes[name]) * encodings[name].bits for name in shapes if name in encodings) // 8


def demands(networks: Sequence[Network], encodings: Encodings) -> dict[str, Any]:
    """What the nodes ask of the hardware, as {feature: {node: tensor}}, and the biases that do not fit."""
    features: dict[str, dict[str, str]] = defaultdict(dict)
    overflows, biases = {}, set()
    for network in networks:
        for node in network.nodes:
            step = plan_step(network, encodings, node)
            for feature, tensor in _features(network, encodings, step):
                features[feature][node.name] = tensor
            if step.bias_scale is not None:
                biases.add(node.name)
                if overflow := _overflow(network, step):
                    overflows[node.name] = overflow
    return {"features": dict(features), "biases": len(biases), "overflows": overflows}


def _features(network: Network, encodings: Encodings, step: Step) -> Iterator[tuple[str, str]]:
    node = step.node
    if step.bits is None:
        yield (
            "fp16",
            next(
                name for name in (*node.output, *node.input) if name in encodings and encodings[name].is_float
            ),
        )
    elif node.op_type == "Log" and (result := encodings.get(node.output[0])):
        # The step could write coarser and convert, but the two 16-bit encodings would be folded into one.
        reader = network.only_reader(name := node.output[0])
        if reader and reader.op_type == "Concat" and result.scale > FAILING_LOG_STEP:
            result = encodings.get(name := reader.output[0], result)
        if result.bits == 16 and not result.is_float and result.scale <= FAILING_LOG_STEP:
            yield "fine logarithm", name
    elif node.op_type in LINEAR | NORMS and len(step.inputs) > 1 and (weight := step.inputs[1]):
        name = node.input[1]
        if weight.bits == 16 and node.op_type not in RMS_NORMS:
            yield "16-bit weights", name
        if weight.block_size:
            runnable = (weight.bits, step.bits) == (4, 16) and weight.centred
            if not runnable:
                yield "other blocks", name
            elif weight.block_size != 16 and weight.block_size % 32:
                yield "odd block size", name
        elif not weight.per_tensor and not weight.centred:
            yield "asymmetric channels", name


def _overflow(network: Network, step: Step) -> dict[str, Any] | None:
    steps = np.abs(bias_steps(network, step))
    if steps.max(initial=0) <= _INT32_MAX:
        return None
    assert step.inputs[1]
    # A hundredth more, so that the figure is still safe as a message rounds it.
    safe = (steps / _INT32_MAX * channel_scale(step.inputs[1]) * 1.01).reshape(-1)
    channels = np.flatnonzero(steps > _INT32_MAX)
    return {
        "weight": step.node.input[1],
        "bias": step.node.input[2],
        "channels": channels.tolist(),
        "largest": float(steps.max()),
        "safe_scales": [float(f"{scale:.3g}") for scale in safe[channels]],
    }
