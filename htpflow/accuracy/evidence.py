"""What the Actions of this package report. Every run imports this module, so it is light."""

from typing import Any, Literal, NotRequired, TypedDict

Fault = Literal["clipping", "wide range", "rounding"]
# An entry of `encodings.overrides`, as in a spec.
Override = dict[str, Any]


class Samples(TypedDict):
    """`quantized_io` has the scale and zero point of a QDQ model's integer inputs and outputs."""

    count: int
    labels: list[int | None]
    quantized_io: dict[str, list[float]]
    # The stage adds these, from the DataSet.
    unread: NotRequired[list[str]]
    class_count: NotRequired[int | None]


class CpuRun(TypedDict):
    """The scale of each float output that is a dequantized tensor: the size of its LSB."""

    scales: dict[str, float]


class OutputFigures(TypedDict):
    """One compiled output against the float model. `max_lsb` alone is against the oracle.

    Attributes:
        unequal: For integers, how many differ, and how many there are.
        agreement: For indices, the share that equals the "float" model's and the "oracle"'s.
        unchosen: The share of indices that the float model chose at no rank.
        collapsed: Every element has one value, unlike in the float model.
        not_finite: The runs, "float" or "compiled", in which NaN or infinity first appears.
        suspect: The first sample in which it is further from the oracle than the oracle's noise explains.
        transposed: The order of axes in which the values would be right.
    """

    sqnr_db: float
    oracle_sqnr_db: float
    max_lsb: int | None
    unequal: list[int] | None
    agreement: dict[str, float] | None
    unchosen: float
    collapsed: bool
    not_finite: list[str]
    suspect: int | None
    transposed: list[int] | None


class Deviation(TypedDict):
    """The values of one output that are further from the oracle's than rounding explains.

    Attributes:
        region: For each axis, the start and stop of the slice that holds all `count` of them.
        expected: The oracle's value where `found`, the compiled one, is furthest out.
        lsb: The distance between those two, if the output is quantized.
        share: That distance, as a share of the output's range.
        overflows: The output is a float, and too large for fp16.
    """

    output: str
    count: int
    shape: list[int]
    region: list[list[int]]
    expected: str
    found: str
    lsb: int | None
    share: float
    overflows: bool


class Deviations(TypedDict):
    deviation: Deviation | None


class WrongNodes(TypedDict):
    """The shortest run of nodes that is wrong on the oracle's own inputs.

    Attributes:
        nodes: The operator of each.
        inputs: The type and shape of each tensor that enters them. `reads` has the user's names for those.
        overrides: With these the nodes came out right, if any did.
    """

    nodes: dict[str, str]
    inputs: list[str]
    outputs: list[str]
    reads: list[str]
    deviation: Deviation
    overrides: dict[str, Override] | None


class Miscompiled(TypedDict):
    """A difference that the emulator `reproduced` has no `fault` if it takes many nodes to show.

    `jumps` are those of the many whose result jumps at a near tie, such as a TopK.
    """

    reproduced: bool
    jumps: list[str]
    fault: WrongNodes | None


class TopK(TypedDict):
    top1: float
    top5: float


class Accuracy(TypedDict, total=False):
    """With no `output` that holds one score for each class, there is only `samples` besides."""

    samples: int
    output: str | None
    classes: int
    float: TopK
    emulator: TopK


class Compared(TypedDict):
    outputs: dict[str, OutputFigures]
    accuracy: Accuracy | None


class TensorSqnr(TypedDict):
    name: str
    sqnr_db: float


class TensorError(TensorSqnr):
    """No `bits` means fp16."""

    kind: Literal["weight", "activation"]
    bits: int | None


class LocalErrors(TypedDict):
    """Of `count` encodings, those that distort their own tensor most."""

    count: int
    tensors: list[TensorError]


class RankedTensor(TensorError):
    """`sqnr_db` is the output's, with this tensor alone quantized."""

    own_sqnr_db: float
    fault: Fault
    override: Override | None


class Trial(TypedDict):
    """The output's SQNR with the overrides of these tensors."""

    tensors: list[str]
    sqnr_db: float


class Overall(TypedDict):
    sqnr_db: float


class Ranking(TypedDict):
    """Of `count` encodings, the worst, on the numbered `samples`. `lows` is from `local_error.new_lows`."""

    count: int
    samples: list[int]
    sqnr_db: float
    tensors: list[RankedTensor]
    lows: list[TensorSqnr]
    trials: list[Trial]


class Search(TypedDict):
    overrides: dict[str, Override]
    sqnr_db: float


class WholeOutput(TypedDict):
    """An output of the model with its CPU steps. `shapes` has each sample's, in float and as compiled.

    There is no `sqnr_db` where those differ.
    """

    sqnr_db: float | None
    shapes: list[list[list[int]]]
