"""How to add each operator of the op table to a graph, with random attributes."""

import math

import numpy as np
from onnx import TensorProto

from .graph import SAMPLES, require

_names = str.split

GENERATORS = {}
NO_GENERATOR = {
    **dict.fromkeys(
        ["DequantizeLinear", "QuantizeLinear"], "They state encodings. The test's sources are float models"
    ),
    **dict.fromkeys(
        ["Loop", "Scan", "SequenceMap"],
        "They are unrolled into the operators of their bodies, checked in float",
    ),
    **dict.fromkeys(
        _names("""ConcatFromSequence OptionalGetElement OptionalHasElement SequenceAt SequenceErase
            SequenceInsert SequenceLength SplitToSequence"""),
        "Sequences and optionals are resolved on import, and leave at most a Split or Concat",
    ),
    **dict.fromkeys(
        _names("ConvInteger MatMulInteger QLinearConv QLinearMatMul"),
        "They are imported as a Conv or MatMul with given encodings",
    ),
    "If": "It is imported as one of its branches, or as a Where",
    "NonMaxSuppression": "The size of its output depends on the data, and a generated graph has fixed shapes",
    "SimplifiedLayerNormalization": "It is no standard operator, and is imported as RMSNormalization",
}
# Most nodes of real models are these, and the compiler fuses them with their neighbours.
COMMON = _names("""Add Add Clip Concat Conv Conv Conv Gelu LayerNormalization MatMul MatMul MaxPool Mul Mul
    Pad ReduceMean Relu Relu Reshape Resize Sigmoid Slice Softmax Sub Transpose Transpose Where""")

IMAGES = (3, 4, 4, 4, 4, 4, 5)
DOMAINS = {
    **dict.fromkeys(["Acos", "Asin", "Atanh"], (-0.95, 0.95)),
    **dict.fromkeys(["Cosh", "Exp", "Sinh"], (-6, 4)),
    **dict.fromkeys(["Cos", "Sin"], (-20, 20)),
    "Acosh": (1.05, 20),
    "Log": (0.05, 300),
    "Reciprocal": (0.2, 10),
    "Sqrt": (0, 300),
    "Tan": (-1.3, 1.3),
}
FACTORS = {
    "Celu": {"alpha": (0.5, 2.0)},
    "Elu": {"alpha": (0.5, 2.0)},
    "Gelu": {"approximate": ("tanh",)},
    "HardSigmoid": {"alpha": (1 / 6, 0.5), "beta": (0.5, 0.3)},
    "LeakyRelu": {"alpha": (0.1, 0.2, 1.5, -0.3)},
    "Selu": {"alpha": (1.2,), "gamma": (2.0,)},
    "Shrink": {"bias": (0.5,), "lambd": (1.0,)},
    "Swish": {"alpha": (1.702,)},
    "ThresholdedRelu": {"alpha": (0.3, -0.5)},
}


def generates(names):
    def register(function):
        GENERATORS.update(dict.fromkeys(names.split(), function))
        return function

    return register


def _axes(g, x):
    chosen = g.random.permutation(x.rank)[: g.pick(1, 1, g.number(1, x.rank))]
    return [int(axis) - g.pick(0, x.rank) for axis in sorted(chosen)]


def _window(g, x, dilations=True):
    """The attributes that convolutions and pools share."""
    rank = x.rank - 2
    square = g.chance(0.6)

    def each(*choices):
        return [g.pick(*choices)] * rank if square else [g.pick(*choices) for _ in range(rank)]

    kernel = each(1, 2, 3, 3, 3, 4, 5, 7) if rank < 3 else each(1, 2, 3)
    window = {"kernel_shape": kernel, "strides": each(1, 1, 2, 2, 3, 4)}
    if g.chance(0.15):
        window["auto_pad"] = g.pick("SAME_UPPER", "SAME_LOWER", "VALID")
    else:
        pads = [size // 2 for size in kernel] * 2, [g.number(0, size - 1) for size in kernel * 2]
        window["pads"] = g.pick(*pads, None)
        window["dilations"] = each(1, 2, 3) if dilations and g.chance(0.2) else None
    return window


# Functions of one element


@generates("""Abs Acos Acosh Asin Asinh Atan Atanh Ceil Celu Cos Cosh Dropout Elu Erf Exp Floor Gelu
    HardSigmoid HardSwish Identity LeakyRelu Log Mish Neg Reciprocal Relu Round Selu Shrink Sigmoid Sign Sin
    Sinh Softplus Softsign Sqrt Swish Tan Tanh ThresholdedRelu""")
def unary(g, op):
    x = g.operand(kinds="fffi" if op in ("Abs", "Neg", "Sign") else "f", within=DOMAINS.get(op))
    attributes = {name: g.pick(None, *values) for name, values in FACTORS.get(op, {}).items()}
    g.add(op, x, opset=24 if op == "Swish" else 21, **attributes)


@generates("IsInf IsNaN")
def guard(g, op):
    """The flags are all false, so they choose between tensors that vary."""
    x = g.operand()
    g.add("Where", g.add(op, x, varies=False), g.constant(0.0), x)


@generates("Clip")
def clip(g, op):
    x = g.operand()
    low, high = g.pick((0.0, 6.0), (-1.0, 1.0), sorted(map(float, g.random.choice(x.values.ravel(), 2))))
    g.add(
        op,
        x,
        *g.pick(*[[g.constant(low), g.constant(high)]] * 2, [g.constant(low)], [None, g.constant(high)]),
    )


@generates("Cast CastLike")
def cast(g, op):
    x = g.operand(kinds="fib")
    others = {"f": ("int32", "int64", "bool"), "i": ("float32", "bool"), "b": ("float32", "int32")}
    dtype = g.pick(*others[x.kind])
    if op == "CastLike":
        g.add(op, x, g.setting(0, dtype))
    else:
        g.add(op, x, to=getattr(TensorProto, dtype.upper().replace("FLOAT32", "FLOAT")))


@generates("PRelu")
def prelu(g, op):
    x = g.operand()
    axis = g.pick(min(1, x.rank - 1), x.rank - 1)
    g.add(op, x, g.vector(*g.pick((1,), *[(x.shape[axis], *[1] * (x.rank - 1 - axis))] * 3), mean=0.2))


@generates("Softmax LogSoftmax Hardmax")
def softmax(g, op):
    x = g.operand()
    g.add(op, x, axis=g.pick(-1, g.axis(x)))


# Arithmetic and logic


@generates("Add Sub Mul Max Min Equal Greater GreaterOrEqual Less LessOrEqual")
def binary(g, op):
    x = g.operand(kinds="iif" if op == "Equal" else "fffffi")
    operands = [x, x if op == "Mul" and g.chance(0.15) else g.other(x)]
    g.add(op, *operands[:: g.pick(1, 1, -1)])


@generates("Div Mod")
def divide(g, op):
    x = g.operand(kinds="fffi" if op == "Div" else "fii")
    divisor = g.other(x, within=g.pick((1, 4), (2, 80), (-7, -2)))
    g.add(op, x, divisor, fmod=int(x.kind == "f") if op == "Mod" else None)


@generates("Pow")
def power(g, op):
    exponent = g.pick(2.0, 2.0, 3.0, 4.0, 1.0, 0.5, -0.5, -1.0, 1.7, "base")
    x = g.operand(within=(-4, 4) if exponent == "base" else None if exponent in (1, 2, 3, 4) else (0.2, 20))
    g.add(op, *([g.constant(2.0), x] if exponent == "base" else [x, g.constant(exponent)]))


@generates("Mean Sum")
def variadic(g, op):
    x = g.operand()
    g.add(op, x, *(g.other(x) for _ in range(g.number(1, 3))))


@generates("And Or Xor Not")
def logic(g, op):
    x = g.operand(kinds="b")
    g.add(op, x, None if op == "Not" else g.other(x))


@generates("Where")
def where(g, op):
    x = g.operand(kinds="fffb")
    flags, x = (
        (x, g.input(x.shape)) if x.kind == "b" else (g.input(x.shape[g.number(0, x.rank - 1) :], "b"), x)
    )
    other = g.pick(g.other(x), g.constant(g.pick(0.0, -20.0, 1.0)))
    g.add(op, flags, *[x, other][:: g.pick(1, -1)])


# Products with a weight


@generates("Conv ConvTranspose")
def convolution(g, op):
    x = g.operand(IMAGES)
    channels, window = x.shape[1], _window(g, x)
    group = g.pick(1, 1, 1, channels, math.gcd(channels, 4))
    each = g.pick(1, 1, 2) if group == channels > 1 else g.pick(1, 3, 8, 16, 33, 64)
    kernel, fan_in = window["kernel_shape"], channels // group * math.prod(window["kernel_shape"])
    require(x.values[0].size * each * math.prod(kernel) < 3e7)
    if op == "Conv":
        weight = g.weight(each * group, channels // group, *kernel, fan_in=fan_in)
    else:
        weight = g.weight(channels, each, *kernel, fan_in=fan_in)
        window["output_padding"] = g.pick(None, [g.number(0, stride - 1) for stride in window["strides"]])
    g.add(op, x, weight, g.pick(None, g.vector(each * group)), group=group, **window)


@generates("MatMul")
def matmul(g, op):
    x = g.operand((1, 2, 2, 3, 3, 3, 4, 4, 5))
    inner, columns = x.shape[-1], g.pick(1, 3, 10, 32, 33, 64, 128)
    require(inner * columns < 3e5)
    form = g.pick("weight", "weight", "weight", "computed", "computed", "left", "batched")
    if form == "computed":
        g.add(op, x, g.input((*g.pick(x.shape[:-2], ()), inner, columns)))
    elif form == "left":
        require(x.rank > 1)
        g.add(op, g.weight(columns, x.shape[-2], fan_in=x.shape[-2]), x)
    else:
        g.add(op, x, g.weight(*(x.shape[:-2] if form == "batched" else ()), inner, columns, fan_in=inner))


@generates("Gemm")
def gemm(g, op):
    x, flips = g.operand((2,)), {"transA": int(g.chance(0.2)), "transB": g.pick(0, 1)}
    rows, inner = x.shape[:: -1 if flips["transA"] else 1]
    columns = g.pick(1, 10, 32, 65)
    require(inner * columns < 3e5)
    shape = (columns, inner) if flips["transB"] else (inner, columns)
    weight = g.input(shape) if g.chance(0.15) else g.weight(*shape, fan_in=inner)
    bias = g.pick(None, g.vector(*g.pick((columns,), (columns,), (1, columns), (rows, columns), (1,))))
    g.add(op, x, weight, bias, alpha=g.pick(None, None, 0.5), beta=g.pick(None, None, 2.0), **flips)


@generates("Einsum")
def einsum(g, op):
    x = g.operand((2, 3, 4))
    equation = g.pick(
        *{
            2: ("ij,jk->ik", "ij,kj->ik", "ij->j", "ij,ij->i"),
            3: ("bij,bkj->bik", "bij,jk->bik", "bij->bji", "bij,bik->bjk"),
            4: ("bhid,bhjd->bhij", "bchw,bkc->bkhw", "bihd,bjhd->bhij"),
        }[x.rank]
    )
    first, *second = equation.split("->")[0].split(",")
    sizes = dict(zip(first, x.shape, strict=True))
    others = (g.input([sizes.get(label) or g.pick(3, 8, 17) for label in term]) for term in second)
    g.add(op, x, *others, equation=equation)


@generates("Attention")
def attention(g, op):
    x = g.operand((4,), shape=(1, g.pick(1, 2, 4), g.pick(1, 7, 16), g.pick(8, 32)), within=(-4, 4))
    causal = g.pick(0, 1)
    shape = (x.shape[0], g.pick(1, x.shape[1]), x.shape[2] if causal else g.pick(5, 33), x.shape[3])
    g.add(op, x, g.input(shape, within=(-2, 2)), g.input(shape), is_causal=causal, opset=23)


@generates("RotaryEmbedding")
def rotary(g, op):
    x = g.operand((4,), shape=(1, g.pick(1, 3), g.pick(1, 9), g.pick(8, 64)))
    angles = g.random.uniform(0, 6.3, (50, x.shape[3] // 2)).astype(np.float32)
    positions = g.fed(g.random.integers(0, 50, (SAMPLES, x.shape[0], x.shape[2])))
    tables = g.constant(np.cos(angles)), g.constant(np.sin(angles))
    g.add(op, x, *tables, positions, interleaved=g.pick(0, 1), opset=23)


@generates("GRU LSTM RNN")
def recurrent(g, op):
    x = g.operand((3,), shape=(g.number(1, 4), g.pick(1, 2), g.pick(3, 8)), within=(-3, 3))
    require(x.shape[0] <= 4)
    hidden, direction = g.pick(4, 16), g.pick("forward", "forward", "reverse", "bidirectional")
    rows = (1 + (direction == "bidirectional"), hidden * {"RNN": 1, "GRU": 3, "LSTM": 4}[op])
    weights = g.weight(*rows, x.shape[2], fan_in=x.shape[2]), g.weight(*rows, hidden, fan_in=hidden)
    reset = {"linear_before_reset": g.pick(0, 1)} if op == "GRU" else {}
    bias = g.pick(None, g.vector(rows[0], 2 * rows[1]))
    g.add(op, x, *weights, bias, outputs=g.pick(1, 2), hidden_size=hidden, direction=direction, **reset)


@generates("DFT STFT")
def fourier(g, op):
    x = g.operand((3,), shape=(1, g.pick(16, 50, 128), 1))
    require(x.shape[2] == 1 and 16 <= x.shape[1] <= 256)
    if op == "DFT":
        g.add(op, x, onesided=g.pick(0, 1))
    else:
        window = g.setting(np.hanning(g.pick(8, 16)), np.float32)
        g.add(op, x, g.setting(g.pick(2, 5)), window, onesided=g.pick(0, 1))


@generates("DeformConv")
def deform(g, op):
    x = g.operand((4,), shape=(1, g.pick(2, 5), g.pick(5, 8), g.pick(5, 9)))
    require(x.values[0].size < 1000 and min(x.shape[2:]) > 1)
    offsets = g.input((x.shape[0], 8, x.shape[2] - 1, x.shape[3] - 1), within=(-1.5, 1.5))
    g.add(op, x, g.weight(4, x.shape[1], 2, 2, fan_in=4 * x.shape[1]), offsets, opset=22)


# Normalizations


@generates("BatchNormalization GroupNormalization InstanceNormalization")
def channel_norm(g, op):
    x = g.operand((2, *IMAGES) if op == "BatchNormalization" else IMAGES)
    channels = x.shape[1]
    operands = [g.vector(channels, mean=1), g.vector(channels)]
    if op == "BatchNormalization":
        operands += [g.vector(channels), g.setting(g.random.uniform(0.2, 3, channels), np.float32)]
    groups = math.gcd(channels, g.pick(1, 2, 8, 32)) if op == "GroupNormalization" else None
    g.add(op, x, *operands, epsilon=g.pick(None, 1e-3), num_groups=groups)


@generates("LayerNormalization RMSNormalization")
def layer_norm(g, op):
    x = g.operand()
    axis = g.pick(-1, -1, -1, g.axis(x))
    shape, is_rms = x.shape[axis:], op == "RMSNormalization"
    bias = None if is_rms or g.chance(0.2) else g.vector(*shape)
    attributes = {"axis": axis, "epsilon": g.pick(None, 1e-12, 1e-2), "opset": 23 if is_rms else 21}
    g.add(op, x, g.vector(*shape, mean=1), bias, **attributes)


@generates("LpNormalization")
def lp_norm(g, op):
    x = g.operand()
    g.add(op, x, axis=g.axis(x), p=g.pick(1, 2, 2))


@generates("LRN")
def response_norm(g, op):
    g.add(op, g.operand((4,)), size=g.pick(3, 5), alpha=g.pick(1e-4, 0.5), bias=g.pick(1.0, 2.0))


@generates("MeanVarianceNormalization")
def mean_variance(g, op):
    g.add(op, g.operand((4,)), axes=g.pick(None, [2, 3], [1, 2, 3]))


# Reductions


@generates("""ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd
    ReduceSum ReduceSumSquare""")
def reduction(g, op):
    within = {"ReduceLogSum": (0.1, 30), "ReduceProd": (0.6, 1.4)}.get(op)
    x = g.operand(kinds="fffffi" if op in ("ReduceMax", "ReduceSum") else "f", within=within)
    g.add(op, x, None if g.chance(0.1) else g.setting(_axes(g, x)), keepdims=g.pick(0, 1))


@generates("ArgMax ArgMin")
def arg_best(g, op):
    x = g.operand()
    g.add(op, x, axis=g.axis(x), keepdims=g.pick(0, 1), select_last_index=int(g.chance(0.15)))


@generates("TopK")
def top_k(g, op):
    x = g.operand((1, 2, 3, 4))
    axis = g.pick(-1, -1, g.axis(x))
    count = g.setting([g.number(1, min(x.shape[axis], g.pick(5, 100)))])
    g.add(op, x, count, outputs=2, axis=axis, largest=g.pick(1, 1, 0))


@generates("CumSum CumProd")
def cumulative(g, op):
    is_sum = op == "CumSum"
    x = g.operand(kinds="fffi" if is_sum else "f", within=None if is_sum else (0.7, 1.3))
    flags = {name: int(g.chance(0.25)) for name in ("exclusive", "reverse")}
    g.add(op, x, g.setting(g.axis(x)), opset=21 if is_sum else 26, **flags)


@generates("Det")
def determinant(g, op):
    size = g.number(2, 4)
    x = g.operand((3,), shape=(g.pick(3, 16), size, size))
    require(x.shape[1] == x.shape[2] <= 5)
    g.add(op, x)


@generates("NegativeLogLikelihoodLoss SoftmaxCrossEntropyLoss")
def loss(g, op):
    x = g.operand((2, 3))
    labels = g.fed(g.random.integers(0, x.shape[1], (SAMPLES, x.shape[0], *x.shape[2:])))
    g.add(op, x, labels, reduction=g.pick("none", "mean", "sum"))


# Pooling and resampling


@generates("AveragePool LpPool MaxPool")
def pool(g, op):
    x = g.operand(IMAGES)
    own = {"AveragePool": {"count_include_pad": g.pick(0, 1)}, "LpPool": {"p": g.pick(1, 2)}}.get(op, {})
    window = _window(g, x)
    g.add(op, x, ceil_mode=int("auto_pad" not in window and g.chance(0.3)), **window, **own)


@generates("GlobalAveragePool GlobalLpPool GlobalMaxPool")
def global_pool(g, op):
    g.add(op, g.operand(IMAGES))


@generates("MaxUnpool")
def unpool(g, op):
    x, window = g.operand((4,)), {"kernel_shape": [2, 2], "strides": [2, 2]}
    require(x.values[0].size < 3000)
    pooled = g.add("MaxPool", x, outputs=2, **window)
    g.add(op, pooled, g.tensors[f"{pooled.name}_1"], **window)


@generates("Resize")
def resize(g, op):
    x = g.operand(IMAGES)
    mode = g.pick("nearest", "nearest", "linear", "linear", "linear", "cubic")
    factors = g.pick([2] * 3, [g.pick(0.5, 1.5, 3, 4)] * 3, g.random.uniform(0.4, 2.5, 3))[: x.rank - 2]
    sizes = [*x.shape[:2], *(max(1, int(a * b)) for a, b in zip(x.shape[2:], factors, strict=True))]
    operands = g.pick([g.setting([1, 1, *factors], np.float32)], [None, g.setting(sizes)])
    attributes = {
        "coordinate_transformation_mode": g.pick(
            "half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric"
        ),
        "nearest_mode": g.pick("floor", "floor", None, "round_prefer_ceil", "ceil")
        if mode == "nearest"
        else None,
        "antialias": int(mode != "nearest" and g.chance(0.1)),
        "cubic_coeff_a": g.pick(None, -0.5) if mode == "cubic" else None,
    }
    g.add(op, x, None, *operands, mode=mode, **attributes)


@generates("GridSample")
def grid_sample(g, op):
    x = g.operand((4,))
    grid = g.input((x.shape[0], g.pick(1, 5, 16), g.pick(4, 9), 2), within=(-1.2, 1.2))
    modes = {
        "mode": g.pick("linear", "linear", "nearest"),
        "padding_mode": g.pick("zeros", "border", "reflection"),
    }
    g.add(op, x, grid, align_corners=g.pick(0, 1), **modes)


@generates("AffineGrid")
def affine_grid(g, op):
    x = g.operand((3,), shape=(g.pick(1, 2), 2, 3))
    g.add(op, x, g.setting([x.shape[0], 1, *g.numbers(2, 12, 2)]), align_corners=g.pick(0, 1))


@generates("RoiAlign")
def roi_align(g, op):
    x, count = g.operand((4,)), g.pick(1, 4)
    corners = np.sort(g.random.uniform(0, 1, (SAMPLES, count, 2, 2)), 2) * x.shape[:1:-1]
    boxes = g.fed(corners.reshape(SAMPLES, count, 4).astype(np.float32))
    sizes = {"output_height": g.pick(2, 7), "output_width": g.pick(3, 7), "sampling_ratio": g.pick(0, 2)}
    mode = g.pick("half_pixel", "output_half_pixel")
    g.add(op, x, boxes, g.setting([0] * count), coordinate_transformation_mode=mode, **sizes)


# Data movement

ANY = "ffffffffib"


@generates("Reshape")
def reshape(g, op):
    x = g.operand(kinds=ANY)
    left, shape = math.prod(x.shape), []
    for _ in range(g.number(0, 4)):
        shape.append(g.pick(*(size for size in range(1, 66) if left % size == 0)))
        left //= shape[-1]
    g.add(op, x, g.setting([*shape, -1]))


@generates("Flatten")
def flatten(g, op):
    x = g.operand()
    g.add(op, x, axis=g.axis(x))


@generates("Squeeze Unsqueeze")
def squeeze(g, op):
    x = g.operand(kinds=ANY)
    require(op == "Unsqueeze" or 1 in x.shape)
    g.add(op, x, g.setting([x.shape.index(1) if op == "Squeeze" else g.axis(x)]))


@generates("Transpose")
def transpose(g, op):
    x = g.operand((2, 3, 3, 4, 4, 4, 5), ANY)
    g.add(op, x, perm=g.random.permutation(x.rank).tolist())


@generates("Expand Tile")
def repeat(g, op):
    x = g.operand(kinds=ANY)
    sizes = [g.pick(1, 1, 2, 3) if op == "Tile" else g.pick(2, 5) if size == 1 else 1 for size in x.shape]
    g.add(op, x, g.setting([2, *sizes] if op == "Expand" and g.chance(0.2) else sizes))


@generates("Slice")
def slice_(g, op):
    x = g.operand(kinds=ANY)
    axes, rows = _axes(g, x), []
    for axis in axes:
        size, step = x.shape[axis], g.pick(1, 1, 1, 2, 3, -1, -2)
        first, last = sorted(g.numbers(0, size - 1, 2))
        ends = (
            (first, g.pick(last + 1, 2**63 - 1)) if step > 0 else (last, g.pick(first - 1 - size, -(2**63)))
        )
        rows.append((ends[0] - g.pick(0, size), ends[1], axis, step))
    g.add(op, x, *map(g.setting, zip(*rows, strict=True)))


@generates("Split")
def split(g, op):
    x = g.operand()
    axis = g.axis(x)
    if g.chance(0.5):
        first = g.number(1, x.shape[axis] - 1)
        g.add(op, x, g.setting([first, x.shape[axis] - first]), outputs=2, axis=axis)
    else:
        count = g.number(2, min(3, x.shape[axis]))
        g.add(op, x, outputs=count, num_outputs=count, axis=axis)


@generates("Concat")
def concat(g, op):
    x = g.operand(kinds=ANY)
    operands = [x, *(g.other(x, broadcast=False) for _ in range(g.pick(1, 1, 2)))]
    g.add(op, *operands[:: g.pick(1, -1)], axis=g.axis(x))


@generates("Pad")
def pad(g, op):
    x, mode = g.operand(), g.pick("constant", "constant", "constant", "reflect", "edge", "wrap")
    padded = range(2, x.rank) if x.rank > 2 and g.chance(0.7) else [axis % x.rank for axis in _axes(g, x)]
    least = -1 if mode == "constant" and g.chance(0.1) else 0
    most = [3 if mode in ("constant", "edge") else min(3, size - 1) for size in x.shape]
    pads = [g.number(least, most[axis]) if axis in padded else 0 for axis in [*range(x.rank)] * 2]
    value = g.pick(None, g.constant(g.pick(-0.5, 1.0, 114.0))) if mode == "constant" else None
    g.add(op, x, g.setting(pads), value, mode=mode)


@generates("CenterCropPad")
def center_crop(g, op):
    x = g.operand()
    g.add(op, x, g.setting([max(1, size + g.number(-3, 3)) for size in x.shape]))


@generates("DepthToSpace SpaceToDepth")
def shuffle(g, op):
    block, sizes = g.pick(2, 2, 3, 4), g.numbers(1, 9, 3)
    factors = (block**2, 1, 1) if op == "DepthToSpace" else (1, block, block)
    x = g.operand((4,), shape=(g.pick(1, 1, 2), *np.multiply(sizes, factors).tolist()))
    g.add(op, x, blocksize=block, mode=g.pick("DCR", "CRD") if op == "DepthToSpace" else None)


@generates("Col2Im")
def col_to_image(g, op):
    require(g.last is None)
    image, stride = g.numbers(3, 8, 2), g.pick(1, 2)
    blocks = math.prod((size - 2) // stride + 1 for size in image)
    g.add(
        op, g.input((1, 4 * g.pick(1, 3), blocks)), g.setting(image), g.setting([2, 2]), strides=[stride] * 2
    )


@generates("Gather")
def gather(g, op):
    if g.last is None and g.chance(0.4):
        table = g.vector(*g.pick((50, 33), (3000, 16), (70_000, 2)))
        g.add(op, table, g.indices((1, g.pick(1, 7, 64)), table.shape[0]))
    else:
        x = g.operand(kinds=ANY)
        axis = g.axis(x)
        g.add(op, x, g.indices(g.pick((), (1,), (5,), (2, 3)), x.shape[axis]), axis=axis)


@generates("GatherElements")
def gather_elements(g, op):
    x = g.operand()
    axis, shape = g.axis(x), list(x.shape)
    shape[axis] = g.pick(1, 3, shape[axis])
    g.add(op, x, g.indices(shape, x.shape[axis]), axis=axis)


@generates("GatherND")
def gather_nd(g, op):
    x = g.operand((2, 3, 4))
    depth = g.number(1, 2)
    g.add(op, x, g.indices((g.pick(1, 6), depth), min(x.shape[:depth])))


def _updates(g, x, shape):
    """Often with another range than the data's, as a new row of a cache has."""
    size = float(np.abs(x.values).max()) * g.pick(0.2, 1, 4)
    return g.input(shape, within=(-size, size))


def _fed_or_constant(g, values):
    return g.fed(values) if g.chance(0.5) else g.setting(values[0])


@generates("ScatterElements ScatterND")
def scatter(g, op):
    x = g.operand((1, 2, 3, 3, 4))
    axis = g.axis(x) % x.rank if op == "ScatterElements" else 0
    count = g.number(1, min(3, x.shape[axis]))
    places = np.array([g.random.permutation(x.shape[axis])[:count] for _ in range(SAMPLES)])
    shape = (*x.shape[:axis], count, *x.shape[axis + 1 :])
    if op == "ScatterND":
        places, axis = places[..., None], None
    else:
        places = places.reshape(SAMPLES, *(count if each == axis else 1 for each in range(x.rank)))
        places = np.broadcast_to(places, (SAMPLES, *shape)).copy()
    reduction = g.pick(None, None, None, "add", "mul", "max")
    g.add(op, x, _fed_or_constant(g, places), _updates(g, x, shape), axis=axis, reduction=reduction)


@generates("TensorScatter")
def cache_write(g, op):
    x = g.operand((3, 4))
    starts = _fed_or_constant(g, g.random.integers(0, x.shape[-2], (SAMPLES, x.shape[0])))
    g.add(op, x, _updates(g, x, (*x.shape[:-2], 1, x.shape[-1])), starts, opset=24)


@generates("OneHot")
def one_hot(g, op):
    depth = g.pick(3, 10, 80)
    x = g.operand((1, 2, 3), "i", within=(0, depth - 1))
    g.add(op, x, g.setting(depth), g.setting(g.pick([0, 1], [-2, 5]), np.float32), axis=g.pick(-1, 1))


@generates("ReverseSequence")
def reverse_sequence(g, op):
    x = g.operand((2, 3))
    lengths = g.random.integers(1, x.shape[1], (SAMPLES, x.shape[0]), endpoint=True)
    g.add(op, x, _fed_or_constant(g, lengths), batch_axis=0, time_axis=1)


@generates("Trilu")
def triangle(g, op):
    g.add(op, g.operand((2, 3, 4)), g.setting(g.number(-2, 2)), upper=g.pick(0, 1))
