"""Chooses the `cpu.before` and `cpu.after` that take some nodes off HTP and leave the CPU the least work.

The spec's cuts are made before the import passes run, so this works on an outline of the graph at that time.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from htpflow.model.blockers import constant_values, is_dynamic
from htpflow.model.evidence import CONDITIONAL, Blocker, BlockerKind, Cut
from htpflow.model.graph import own_values, reads, static_shape, subgraphs
from htpflow.model.opset import QDQ_OPS, runnable
from htpflow.model.proto import pb
from htpflow.model.ranks import MAX_RANK
from htpflow.model.runtime import open_session

# Operators that HTP fuses into the layer before them.
_LAYER_ENDS = ("Add", "BatchNormalization", "Clip", "Relu", *QDQ_OPS)
_PRODUCTS = ("Attention", "Conv", "Einsum", "Gemm", "GRU", "LSTM", "MatMul", "RNN")
# A matrix product below both of these sizes counts as post-processing, as YOLO's box decoding does.
_TINY_WEIGHT, _TINY_SHARE = 64, 0.01
_MAX_TRIALS = 16


@dataclass
class _Step:
    """A node that computes from the model's inputs. `multiplications` is None where shapes are unknown."""

    name: str
    op: str
    reads: list[str]
    writes: list[str]
    elements: int
    weights: int
    multiplications: int | None
    selects: bool
    upsampling: int


class Dataflow:
    """A model's nodes and their costs, as they are now. Steps are numbered in graph order."""

    def __init__(self, graph: ir.Graph) -> None:
        constants = constant_values(graph)
        self._steps = [_step(node, constants) for node in graph if not constants.issuperset(node.outputs)]
        self._numbers = {step.name: number for number, step in enumerate(self._steps)}
        self._writer = {name: number for number, step in enumerate(self._steps) for name in step.writes}
        self._readers: dict[str, list[int]] = defaultdict(list)
        for number, step in enumerate(self._steps):
            for name in step.reads:
                self._readers[name].append(number)
        self._unfit = {str(value.name) for value in own_values(graph) if not _can_cross(value)}
        self._multiplications = self._estimated_multiplications()
        self._layers = self._find_layers()

    def cheapest_cut(self, blocked: Iterable[ir.Node], watched: Iterable[ir.Node] = ()) -> Cut | None:
        """The cheapest cut that moves these nodes to the CPU, or None if it would leave HTP nothing.

        The nodes are named as they are after the passes. The result says which of `watched` it moves too.
        """
        origins = set(map(self._origin, blocked))
        if not origins or None in origins:
            return None
        steps = _closure((number for number in origins if number is not None), self._bound_to)
        plans = (self._plan(early, late) for early, late in self._divisions(steps))
        best = min(filter(None, plans), key=lambda plan: self._cost(plan[0] | plan[1]), default=None)
        if best is None:
            return None
        first, last, after = best
        if any(self._steps[number].selects for number in last):
            last, after = self._with_post_processing(first, last, after)
        ends = (number for number in sorted(first) if first.isdisjoint(self._successors(number)))
        moved = first | last
        return Cut(
            before=[self._steps[number].writes[0] for number in ends],
            after=after,
            nodes=len(moved),
            share=self._cost(moved)[0] / (sum(self._multiplications) or 1),
            moves=[str(node.name) for node in watched if self._origin(node) in moved],
        )

    def joins(self) -> list[dict[str, str]]:
        """For each Concat past the last layers, its computed inputs, each with the tensor to cut it at.

        That is the input itself, or its logits: HTP's Sigmoid rounds the scores of rare classes to 0.
        """
        tail = self._tail(set())

        def is_free(name: str) -> bool:
            return name in self._writer and tail.issuperset(self._readers[name])

        def place(name: str) -> str:
            maker = self._steps[self._writer[name]]
            return maker.reads[0] if maker.op == "Sigmoid" and is_free(maker.reads[0]) else name

        concats = (step for step in self._steps if step.op == "Concat")
        joins = ({name: place(name) for name in step.reads if is_free(name)} for step in concats)
        return [pieces for pieces in joins if len(pieces) > 1]

    def _origin(self, node: ir.Node) -> int | None:
        """The step that a node came from.

        A pass names each new node "<the node it replaces>/<label>", or else keeps the output's name.
        """
        name = str(node.name)
        while name and name not in self._numbers:
            name = name.rpartition("/")[0]
        written = (self._writer[value.name] for value in node.outputs if value.name in self._writer)
        return self._numbers[name] if name else next(written, None)

    def _divisions(self, blocked: set[int]) -> list[tuple[list[int], list[int]]]:
        """Ways to divide the blocked steps between the CPU step before HTP and the one after it.

        The steps are ordered from the inputs to the outputs, and divided at the gaps that hold the most work.
        """
        numbers = range(len(self._steps))
        above, below = self._depths(numbers, self._feeders), self._depths(numbers[::-1], self._successors)
        place = {number: above[number] - below[number] for number in blocked}
        order = sorted(blocked, key=lambda number: (place[number], number))
        gaps = sorted(range(1, len(order)), key=lambda at: place[order[at - 1]] - place[order[at]])
        return [(order[:at], order[at:]) for at in (0, len(order), *gaps[:_MAX_TRIALS])]

    def _depths(self, order: Iterable[int], earlier: Callable[[int], list[int]]) -> dict[int, float]:
        """For each step, the work on the costliest path that ends with it."""
        depths: dict[int, float] = {}
        for number in order:
            own = self._multiplications[number] + self._steps[number].elements
            depths[number] = own + max((depths[each] for each in earlier(number)), default=0)
        return depths

    def _plan(self, early: list[int], late: list[int]) -> tuple[set[int], set[int], list[str]] | None:
        """The steps before HTP, those after it, and the tensors for `cpu.after`."""
        first, last, after = _closure(early, self._feeders), set[int](), []
        for number in sorted(late):
            if number in last or number in first:
                continue
            # Every reader of a tensor under cpu.after goes to the CPU, not only the blocked one.
            options = {name: self._past(name, last) for name in self._steps[number].reads}
            if not options:
                first.add(number)
                continue
            after.append(min(options, key=lambda name: self._cost(options[name])))
            last |= options[after[-1]]
        return None if first & last or len(first | last) == len(self._steps) else (first, last, after)

    def _with_post_processing(
        self, first: set[int], last: set[int], after: list[str]
    ) -> tuple[set[int], list[str]]:
        """Move the cut back to the last layers, so that a detector's boxes are decoded in float."""
        tail = self._tail(last) - first
        wanted = _closure(last, lambda number: [each for each in self._feeders(number) if each in tail])
        moved, tensors = set[int](), []
        for number in sorted(wanted):
            free = (name for name in self._steps[number].reads if tail.issuperset(self._readers[name]))
            if number not in moved and (name := next(free, None)):
                tensors.append(name)
                moved |= self._past(name, moved)
        is_whole = moved >= last and len(first | moved) < len(self._steps)
        return (moved, tensors) if is_whole else (last, after)

    def _tail(self, on_cpu: Collection[int]) -> set[int]:
        """`on_cpu`, and the steps from which no other layer can be reached."""
        tail = set(on_cpu)
        for number in reversed(range(len(self._steps))):
            if number not in self._layers and tail.issuperset(self._successors(number)):
                tail.add(number)
        return tail

    def _find_layers(self) -> set[int]:
        layers, least = set(), _TINY_SHARE * sum(self._multiplications)
        for number, step in enumerate(self._steps):
            is_layer = step.weights > _TINY_WEIGHT or self._multiplications[number] > least
            if step.op in _LAYER_ENDS and len(step.reads) == 1 and len(self._readers[step.reads[0]]) == 1:
                is_layer = self._writer.get(step.reads[0]) in layers
            if is_layer:
                layers.add(number)
        return layers

    def _estimated_multiplications(self) -> list[float]:
        """Estimate the cost of a layer of unknown size.

        It is assumed to use each weight as often as the other layers do on average. Each ConvTranspose of
        unknown size before it multiplies that.
        """
        known = [step for step in self._steps if step.multiplications and step.weights]
        uses = sum(step.multiplications or 0 for step in known) / (sum(step.weights for step in known) or 1)
        growth: list[int] = []
        for number, step in enumerate(self._steps):
            earlier = max((growth[each] for each in self._feeders(number)), default=1)
            growth.append(earlier * step.upsampling if step.multiplications is None else 1)
        return [
            step.weights * (uses or 1) * factor if step.multiplications is None else step.multiplications
            for step, factor in zip(self._steps, growth, strict=True)
        ]

    def _cost(self, numbers: Collection[int]) -> tuple[float, int]:
        """The cost of running steps on the CPU: their multiplications, then the elements that they write."""
        elements = sum(self._steps[number].elements for number in numbers)
        return sum(self._multiplications[number] for number in numbers), elements

    def _past(self, tensor: str, known: Collection[int]) -> set[int]:
        """The steps downstream of a tensor.

        The search skips the `known` ones, whose successors are all known too.
        """

        def new(numbers: list[int]) -> list[int]:
            return [number for number in numbers if number not in known]

        return _closure(new(self._readers[tensor]), lambda number: new(self._successors(number)))

    def _bound_to(self, number: int) -> list[int]:
        """The steps that share with this one a tensor at which no cut can be."""
        step = self._steps[number]
        tensors = self._unfit.intersection((*step.reads, *step.writes))
        writers = [self._writer[name] for name in tensors if name in self._writer]
        return writers + [reader for name in tensors for reader in self._readers[name]]

    def _feeders(self, number: int) -> list[int]:
        return [self._writer[name] for name in self._steps[number].reads if name in self._writer]

    def _successors(self, number: int) -> list[int]:
        return [reader for name in self._steps[number].writes for reader in self._readers[name]]


def advise_cuts(
    dataflow: Dataflow, graph: ir.Graph, blockers: Sequence[Blocker], source: pb.ModelProto
) -> tuple[Cut | None, Cut | None]:
    """The cut for a target that has fp16, and the cut for one that lacks it.

    The passes have run on `graph`.
    """

    def nodes(is_wanted: Callable[[BlockerKind], bool]) -> list[ir.Node]:
        names = {each["node"] for each in blockers if is_wanted(each["kind"])}
        return [node for node in graph if node.name in names]

    always, fp16 = nodes(lambda kind: kind not in CONDITIONAL), nodes(lambda kind: kind == "fp16-only")
    if always and not _loads_on_cpu(source):
        return None, None
    always += filter(is_dynamic, graph)
    conditional = nodes(lambda kind: kind in CONDITIONAL)
    cut = dataflow.cheapest_cut(always, conditional)
    return cut, dataflow.cheapest_cut(always + fp16, conditional) if fp16 else cut


def _loads_on_cpu(model: pb.ModelProto) -> bool:
    """Whether ONNX Runtime can load the model. A cut is no help with an operator that it lacks too."""
    try:
        open_session(runnable(model))
    except Exception:  # ONNX Runtime's errors share no base class.
        return False
    return True


def _closure(start: Iterable[int], neighbours: Callable[[int], list[int]]) -> set[int]:
    found, pending = set(), list(start)
    while pending:
        if (number := pending.pop()) not in found:
            found.add(number)
            pending += neighbours(number)
    return found


def _step(node: ir.Node, constants: Collection[ir.Value]) -> _Step:
    outputs = [value for value in node.outputs if value.name]
    inner = [each for graph in subgraphs(node) for each in graph.all_nodes()]
    weights = sum(_weight_size(each, constants) for each in (node, *inner))
    return _Step(
        name=str(node.name),
        op=node.op_type,
        reads=[str(value.name) for value in reads(node) if value not in constants],
        writes=[str(value.name) for value in outputs],
        elements=sum(map(_size, outputs)),
        weights=weights,
        multiplications=None if inner or is_dynamic(node) else _multiplications(node, weights),
        selects=is_dynamic(node) or node.op_type == "TopK",
        upsampling=math.prod(node.attributes.get_ints("strides", ()))
        if node.op_type == "ConvTranspose"
        else 1,
    )


def _can_cross(value: ir.Value) -> bool:
    """Whether it can be an input or output of HTP's part."""
    shape = static_shape(value)
    return shape is not None and len(shape) <= MAX_RANK


def _is_product(node: ir.Node) -> bool:
    """Whether it is a convolution or a matrix product, including variants such as MatMulNBits."""
    return any(word in node.op_type for word in _PRODUCTS)


def _weight_size(node: ir.Node, constants: Collection[ir.Value]) -> int:
    weights = (value for value in node.inputs if value and (value in constants or value.is_initializer()))
    return max(map(_size, weights), default=0) if _is_product(node) else 0


def _multiplications(node: ir.Node, weights: int) -> int:
    if not _is_product(node):
        return 0
    x, y = static_shape(node.inputs[0]) or (1,), static_shape(node.outputs[0]) or (1,)
    if "Conv" in node.op_type:
        batch, _, *space = x if node.op_type == "ConvTranspose" else y
        kernel = weights or max(map(_size, node.inputs[1:]), default=0)
        return batch * math.prod(space) * kernel
    if "MatMul" in node.op_type or not weights:
        return math.prod(y) * x[-1]
    return math.prod(x[:-1]) * weights


def _size(value: ir.Value | None) -> int:
    return math.prod(static_shape(value) or ())
