"""The limits that an operator's encodings can hit. Each row of the op table lists those that apply to it."""

from collections.abc import Callable

from htpflow.operators.op import Form, Limit, Operand, Quantizer

FAILING_LOG_STEP = 2.0**-14


def _weight(test: Callable[[Quantizer, Form], object]) -> Callable[[Form], Operand | None]:
    """Tests the encoding of the second input of a node that runs in integers."""

    def at_fault(form: Form) -> Operand | None:
        weight = form.inputs[1] if form.bits and len(form.inputs) > 1 else None
        return weight if weight and weight.encoding and test(weight.encoding, form) else None

    return at_fault


def _float_tensor(form: Form) -> Operand | None:
    tensors = filter(None, (*form.outputs, *form.inputs))
    return next((each for each in tensors if each.encoding and each.encoding.is_float), None)


def _runs_blocks(weight: Quantizer, form: Form) -> bool:
    return (weight.bits, form.bits) == (4, 16) and weight.centred


def is_safe_block_size(size: int) -> bool:
    return size == 16 or not size % 32


def _fine_logarithm(form: Form) -> Operand | None:
    """Finds a Log whose output scale is too fine.

    The compiler gives it a following Concat's encoding, if any.
    """
    for result in filter(None, (form.outputs[0], form.joined) if form.bits else ()):
        encoding = result.encoding
        if encoding and not encoding.is_float and encoding.bits == 16 and encoding.scale <= FAILING_LOG_STEP:
            return result
    return None


def _computed_setting(form: Form) -> Operand | None:
    """Finds a setting that is computed at run time. A Pad's value and an operator's data are not settings."""
    settings = form.inputs[1:] if form.op == "Slice" else form.inputs[1:2]
    return next((each for each in settings if each and not each.constant), None)


COMPUTED_SETTING = Limit(
    "computed setting",
    _computed_setting,
    "its bounds, sizes or axes are computed, and HTP needs them as constants",
    "Export them as constants, or run the node on the CPU.",
)
FP16 = Limit(
    "fp16",
    _float_tensor,
    "it has no fp16",
    "Quantize those tensors, to 16 bits if need be, or drop the target.",
    needs="fp16",
)
WIDE_WEIGHT = Limit(
    "16-bit weights",
    _weight(lambda weight, _: weight.bits == 16),
    "a 16-bit weight or second operand needs arch v73 or later",
    "Give those tensors bits: 8 under encodings.overrides, or drop the target.",
    needs="wide_weights",
)
WEIGHT_SCALES = (
    Limit(
        "other blocks",
        _weight(lambda weight, form: weight.block_size and not _runs_blocks(weight, form)),
        "block scales run only with symmetric 4-bit weights and 16-bit activations",
        "Use w4a16, or encode those weights per channel.",
    ),
    Limit(
        "odd block size",
        _weight(
            lambda weight, form: (
                (size := weight.block_size) and _runs_blocks(weight, form) and not is_safe_block_size(size)
            )
        ),
        "blocks compute correctly only with 16 input channels, or a multiple of 32",
        "Use a block size such as 32.",
    ),
)
NO_16_BIT_KERNEL = Limit(
    "no 16-bit kernel",
    lambda form: form.outputs[0] if form.bits == 16 else None,
    "that operator has no 16-bit kernel",
    "Give the node's input and output bits: 8 under encodings.overrides.",
)
NO_FLOAT_VOLUMES = Limit(
    "float volumes",
    lambda form: x if not form.bits and (x := form.inputs[0]) and len(x.shape) == 5 else None,
    "that operator takes three spatial axes only in integers",
    "Quantize the model, and leave the node's tensors out of any float override.",
)
FINE_LOGARITHM = Limit(
    "fine logarithm",
    _fine_logarithm,
    "a 16-bit Log gives a constant output if its output's range, or its Concat's, spans 4 or less",
    "Give those tensors a range that spans 4.1 or more under encodings.overrides, or float: true.",
)
