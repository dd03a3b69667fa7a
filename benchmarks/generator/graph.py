"""A graph under construction. Each node runs as it is added, so the next can suit the values that it gets."""

import math
from dataclasses import dataclass

import numpy as np
import onnx
import onnxruntime as ort
from onnx import helper, numpy_helper

CALIBRATION_SAMPLES, UNSEEN_SAMPLES = 20, 6
SAMPLES = CALIBRATION_SAMPLES + UNSEEN_SAMPLES
OPSET = 21
MAX_ELEMENTS, MAX_MAGNITUDE = 160_000, 30_000
# Around the sizes of HTP's tiles and vectors, and a few primes.
ODD_SIZES = (1, 1, 2, 2, 3, 3, 4, 5, 7, 8, 9, 13, 16, 17, 31, 32, 33, 64, 65)
REALISTIC_SHAPES = {
    1: [(1000,), (4097,)],
    2: [(1, 1000), (1, 2048), (128, 384), (77, 512), (1, 32000), (300, 4)],
    3: [(1, 197, 192), (1, 128, 384), (1, 84, 400), (1, 80, 300), (12, 64, 64), (1, 1, 4096), (1, 1024, 64)],
    4: [(1, 3, 96, 128), (1, 64, 28, 28), (1, 256, 7, 7), (1, 32, 40, 40), (1, 12, 49, 49), (2, 96, 14, 14)],
    5: [(1, 8, 8, 16, 16), (1, 3, 20, 20, 21), (1, 2, 58, 14, 14)],
}


class Unfit(Exception):
    """The operator does not suit the tensor that it would read."""


def require(condition):
    if not condition:
        raise Unfit


@dataclass(frozen=True)
class Tensor:
    """`values` has the samples along a first axis. A constant has none, and its `role` says how it is kept:
    as a "weight", like an "activation", or "exact".
    """

    name: str
    values: np.ndarray
    role: str | None = None

    @property
    def shape(self):
        return self.values.shape if self.role else self.values.shape[1:]

    @property
    def rank(self):
        return len(self.shape)

    @property
    def kind(self):
        return self.values.dtype.kind

    def sample(self, number):
        return self.values if self.role else np.asarray(self.values[number])

    @property
    def info(self):
        code = helper.np_dtype_to_tensor_dtype(self.values.dtype)
        return helper.make_tensor_value_info(self.name, code, self.shape)


def session_of(model):
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return ort.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])


class Graph:
    def __init__(self, random):
        self.random, self.opset = random, OPSET
        self.tensors, self.inputs, self.steps, self.last = {}, [], [], None

    def pick(self, *choices):
        return choices[self.random.integers(len(choices))]

    def chance(self, share):
        return bool(self.random.random() < share)

    def number(self, low, high):
        """From `low` to `high`, both included."""
        require(low <= high)
        return int(self.random.integers(low, high + 1))

    def numbers(self, low, high, count):
        return [self.number(low, high) for _ in range(count)]

    def axis(self, x):
        return self.number(-x.rank, x.rank - 1)

    def shape(self, rank):
        if self.chance(0.12):
            return self.pick(*REALISTIC_SHAPES[rank])
        while True:
            shape = [self.pick(*ODD_SIZES) for _ in range(rank)]
            if rank > 2 and self.chance(0.7):
                shape[0] = 1
            if 1 < math.prod(shape) <= 6000:
                return tuple(shape)

    def operand(self, ranks=(1, 2, 2, 3, 3, 3, 4, 4, 4, 4, 5), kinds="f", within=None, shape=None):
        """What the last node wrote, or for the first node a new input. `within` bounds its values."""
        if self.last is None:
            return self.input(shape or self.shape(self.pick(*ranks)), self.pick(*kinds), within)
        x = self.last
        require(x.rank in ranks and x.kind in kinds)
        require(not within or (within[0] <= x.values.min() and x.values.max() <= within[1]))
        return x

    def other(self, x, within=None, broadcast=True):
        """A second operand for `x`: an earlier tensor, an input or a constant."""
        alike = [
            each
            for each in self.tensors.values()
            if not each.role
            and (each.shape, each.values.dtype) == (x.shape, x.values.dtype)
            and each is not x
        ]
        if alike and not within and self.chance(0.5):
            return self.pick(*alike)
        shape = x.shape
        if broadcast and self.chance(0.6):
            shape = tuple(self.pick(size, 1) for size in shape)[self.number(0, x.rank) :]
        values = self._values(shape, x.values.dtype, within, like=x)
        if shape and self.chance(0.5):
            return self.fed(values)
        return self.constant(values[0])

    def input(self, shape, kind="f", within=None):
        dtype = {"f": np.float32, "b": bool, "i": self.pick(np.int32, np.int64)}[kind]
        return self.fed(self._values(shape, np.dtype(dtype), within))

    def fed(self, values):
        self.inputs.append(self._keep("x", values))
        return self.inputs[-1]

    def indices(self, shape, size):
        """Into an axis of `size`, fed or constant. Some count from the end."""
        values = self.random.integers(-size if self.chance(0.2) else 0, size, (SAMPLES, *shape))
        if shape and self.chance(0.5):
            values[0] %= min(size, 100)  # The first sample need not show what the others do.
            return self.fed(values)
        return self.setting(values[0])

    def weight(self, *shape, fan_in=1):
        values = self.random.normal(0, fan_in**-0.5, shape)
        if len(shape) > 1 and self.chance(0.15):
            values[self.number(0, shape[0] - 1)] *= self.pick(0, 1e-6, 8)
        return self._keep("w", values.astype(np.float32), "weight")

    def vector(self, *shape, mean=0.0):
        return self.constant(self.random.normal(mean, 0.5, shape).astype(np.float32))

    def constant(self, values):
        values = np.asarray(values, np.float32 if isinstance(values, float) else None)
        return self._keep("c", values, "activation" if values.dtype.kind == "f" else "exact")

    def setting(self, values, dtype=np.int64):
        return self._keep("s", np.asarray(values, dtype), "exact")

    def add(self, op, *inputs, outputs=1, opset=OPSET, varies=True, **attributes):
        """An input or attribute of None is left out. Returns the first output."""
        number = len(self.steps)
        names = [f"t{number}" + (f"_{index}" if index else "") for index in range(outputs)]
        reads = [each.name if each else "" for each in inputs]
        while not reads[-1]:
            reads.pop()
        node = helper.make_node(op, reads, names, f"{op}{number}", **attributes)
        operands = {each.name: each for each in inputs if each}
        infos = [each.info for each in operands.values()], [onnx.ValueInfoProto(name=name) for name in names]
        try:
            session = session_of(self._model([node], *infos, (), max(opset, self.opset)))
            feeds = ({name: each.sample(n) for name, each in operands.items()} for n in range(SAMPLES))
            results = [np.stack(each) for each in zip(*(session.run(None, f) for f in feeds), strict=True)]
        except Exception as error:  # ONNX Runtime's errors share no base class.
            raise Unfit from error
        require(all(0 < each[0].size <= MAX_ELEMENTS and each.ndim <= 6 for each in results))
        require(all(each.dtype.kind != "f" or np.abs(each).max() <= MAX_MAGNITUDE for each in results))
        require(not varies or (results[0] != results[0][0]).any())
        self.tensors |= {name: Tensor(name, each) for name, each in zip(names, results, strict=True)}
        self.steps.append((node, session))
        self.opset, self.last = max(opset, self.opset), self.tensors[names[0]]
        return self.last

    def finish(self):
        """The model. Its outputs are all that no node reads, and now and then a tensor that one does."""
        nodes = [node for node, _ in self.steps]
        read = {name for node in nodes for name in node.input}
        made = [self.tensors[name] for node in nodes for name in node.output]
        self.inputs = [each for each in self.inputs if each.name in read]
        outputs = [each.info for each in made if each.name not in read or self.chance(0.1)]
        constants = [each for each in self.tensors.values() if each.role and each.name in read]
        model = self._model(nodes, [each.info for each in self.inputs], outputs, constants, self.opset)
        try:
            model.graph.value_info.extend(each.info for each in made)
            onnx.checker.check_model(model, full_check=True)
            model.graph.ClearField("value_info")
            session_of(model)
        except Exception as error:
            raise Unfit from error
        return model

    def _model(self, nodes, inputs, outputs, constants, opset):
        weights = [numpy_helper.from_array(each.values, each.name) for each in constants]
        graph = helper.make_graph(nodes, "generated", inputs, outputs, weights)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=10)

    def _keep(self, stem, values, role=None):
        tensor = Tensor(f"{stem}{len(self.tensors)}", np.asarray(values), role)
        self.tensors[tensor.name] = tensor
        return tensor

    def _values(self, shape, dtype, within, like=None):
        random, shape = self.random, (SAMPLES, *shape)
        if dtype.kind == "b":
            return random.random(shape) < self.pick(0.2, 0.5, 0.8)
        if dtype.kind != "f":
            low, high = within or self.pick((0, 4), (-9, 9), (0, 3000), (-40_000, 40_000))
            return random.integers(math.ceil(low), high, shape, endpoint=True).astype(dtype)
        if within:
            values = random.uniform(*within, shape)
        elif like is not None and self.chance(0.7):
            values = random.normal(like.values.mean(), like.values.std(), shape)
        else:
            normal = random.standard_normal(shape)
            values = self.pick(
                *[lambda: normal] * 4,
                lambda: normal * self.pick(0.01, 5, 100),
                lambda: normal + self.pick(-5, 5),
                lambda: np.maximum(normal, 0),
                lambda: np.rint(normal * 3),
                lambda: random.uniform(0, self.pick(1, 255), shape),
            )()
        # The unseen samples draw in a little, so that most stay inside the calibrated ranges.
        middle = np.median(values[0])
        values[CALIBRATION_SAMPLES:] = middle + 0.875 * (values[CALIBRATION_SAMPLES:] - middle)
        return values.astype(dtype)
