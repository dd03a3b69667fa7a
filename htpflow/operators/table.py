"""The rows of the op table. An operator without a row has only operands, and is left to the compiler."""

from dataclasses import replace

from htpflow.operators.limits import FAILING_LOG_STEP, FINE_LOGARITHM, FP16, WEIGHT_SCALES, WIDE_WEIGHT
from htpflow.operators.op import Limit, Op, Role, Tie

# These hold for every operator.
COMMON_LIMITS: tuple[Limit, ...] = (FP16,)
PLAIN = Op()

_ONE_OPERAND = (Role.OPERAND, Role.SETTING)
_LINEAR = Op((Role.OPERAND, Role.WEIGHT, Role.BIAS), limits=(WIDE_WEIGHT, *WEIGHT_SCALES), layout="onnx")
_CONV = replace(_LINEAR, bias_needs_channels=True, layout="nhwc")
_NORM = Op((Role.OPERAND, Role.GAIN, Role.BIAS, Role.SETTING), limits=(WIDE_WEIGHT,))
_RMS_NORM = Op(_NORM.roles, wide_gain=True)
_MOVE = Op(_ONE_OPERAND, tie=Tie.MOVES, layout="onnx")
_CLAMP = Op(_ONE_OPERAND, tie=Tie.CLAMPS)

OPS: dict[str, Op] = {
    # Products with a weight
    "Conv": replace(
        _CONV,
        channel_axis=0,
        takes_blocks=True,
        variant=lambda a: replace(_CONV, channel_axis=0) if a.get("group", 1) != 1 else None,
    ),
    "ConvTranspose": replace(
        _CONV, channel_axis=1, variant=lambda a: _CONV if a.get("group", 1) != 1 else None
    ),
    "Gemm": replace(
        _LINEAR,
        channel_axis=1,
        takes_blocks=True,
        variant=lambda a: replace(_LINEAR, channel_axis=0, takes_blocks=True) if a.get("transB") else None,
    ),
    "MatMul": replace(_LINEAR, channel_axis=1, matrix_weight=True, takes_blocks=True, max_rank=4),
    # Normalisations
    "BatchNormalization": _NORM,
    "GroupNormalization": _NORM,
    "InstanceNormalization": replace(_NORM, layout="nhwc"),
    "LayerNormalization": replace(_NORM, max_rank=4),
    "RMSNormalization": _RMS_NORM,
    "SimplifiedLayerNormalization": _RMS_NORM,
    # Activations
    "Clip": _CLAMP,
    "Gelu": Op(max_rank=4),
    "HardSigmoid": Op(fixed_output=(2.0**-16, 0)),
    "Log": Op(failing_step=FAILING_LOG_STEP, limits=(FINE_LOGARITHM,)),
    "Relu": _CLAMP,
    "Sigmoid": Op(fixed_output=(2.0**-16, 0)),
    "Tanh": Op(fixed_output=(2.0**-15, -32768)),
    # Pooling and resampling
    "AveragePool": Op(layout="nhwc"),
    "GlobalAveragePool": Op(layout="nhwc"),
    "GlobalMaxPool": replace(_MOVE, layout="nhwc"),
    "MaxPool": replace(_MOVE, layout="nhwc"),
    # Cubic interpolation overshoots its input's range.
    "Resize": Op(
        _ONE_OPERAND,
        tie=Tie.INTERPOLATES,
        variant=lambda a: Op(_ONE_OPERAND) if a.get("mode") == "cubic" else None,
    ),
    # Data movement
    "Concat": Op(tie=Tie.JOINS),
    "DepthToSpace": replace(_MOVE, layout="nhwc"),
    "Expand": _MOVE,
    "Flatten": _MOVE,
    "Gather": _MOVE,
    "GatherElements": _MOVE,
    "GatherND": _MOVE,
    "Identity": replace(_MOVE, layout="any"),
    "Pad": Op(_ONE_OPERAND),
    "Reshape": _MOVE,
    "Slice": replace(_MOVE, layout="any"),
    "SpaceToDepth": replace(_MOVE, layout="nhwc"),
    "Split": replace(_MOVE, layout="any"),
    "Squeeze": _MOVE,
    "Tile": _MOVE,
    "TopK": _MOVE,
    "Transpose": _MOVE,
    "Unsqueeze": _MOVE,
}
