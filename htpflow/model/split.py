"""Slices a prepared model into parts that run in turn.

A plan is a list of parts, each a list of node indices. A node that computes from weights alone, such as a
weight's DequantizeLinear, is in no part's list: every part that needs it gets a copy.
"""

import math
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise
from pathlib import Path

from htpflow.errors import InputError, did_you_mean
from htpflow.model.proto import pb
from htpflow.model.tensors import write_model
from htpflow.model.topology import reads, shapes, tensor_names
from htpflow.text import counted, listing

Plan = list[list[int]]

# How far a cut may move from its ideal place, as a share of one part, so that fewer values cross it.
_SLACK = 0.25
_FLOAT_BYTES = 4


class Splitter:
    def __init__(self, model: pb.ModelProto) -> None:
        self._model, graph = model, model.graph
        self._nodes = list(graph.node)
        self._reads = [reads(node) for node in self._nodes]
        self._writer = {name: index for index, node in enumerate(self._nodes) for name in node.output if name}
        self._weights = {tensor.name: tensor for tensor in graph.initializer}
        self._values = {value.name: value for value in (*graph.input, *graph.value_info, *graph.output)}
        self._outputs = {value.name for value in graph.output}
        self._constant = set(self._weights)
        self._steps: list[int] = []
        for index, node in enumerate(self._nodes):
            is_fixed = self._constant.issuperset(self._reads[index]) and not node.op_type.startswith("Random")
            if is_fixed and self._outputs.isdisjoint(node.output):
                self._constant.update(node.output)
            else:
                self._steps.append(index)

    def at_tensors(self, cuts: Sequence[Sequence[str]]) -> Plan:
        """Each part computes its group of tensors, and the last part the rest.

        A node that only finishes an output, such as a layer's present key, stays with the part that feeds it.
        """
        part_of: dict[int, int] = {}
        for part, group in enumerate(cuts):
            pending = [self._step_of(name, "split.at") for name in group]
            if all(index in part_of for index in pending):
                raise InputError(
                    f"split.at: an earlier part already computes {listing(group)}. List the cuts in order."
                )
            while pending:
                if (index := pending.pop()) not in part_of:
                    part_of[index] = part
                    pending += self._feeders(index)
        self._keep_side_outputs(part_of, {name for group in cuts for name in group})
        plan: Plan = [[] for _ in range(len(cuts) + 1)]
        for index in self._steps:
            plan[part_of.get(index, len(cuts))].append(index)
        if not plan[-1]:
            raise InputError(f"split.at: nothing is left to compute after {listing(cuts[-1])}. Cut earlier.")
        return plan

    def into_parts(self, count: int) -> Plan:
        """Plan parts of about equal float weight.

        Each cut moves to a nearby place that the fewest values cross.
        """
        loads = list(accumulate(self._loads(), initial=0))
        widths = self._widths()
        # Each part gets weights of its own, and a QuantizeLinear stays with the node whose output it reads.
        places = [
            place
            for place in range(1, len(self._steps))
            if 0 < loads[place] < loads[-1] and self._nodes[self._steps[place]].op_type != "QuantizeLinear"
        ]
        by_load: dict[int, list[int]] = {}
        for place in places:
            by_load.setdefault(loads[place], []).append(place)
        levels = list(by_load)
        if count > len(levels) + 1:
            raise InputError(
                f"split.parts is {count}, but the weights allow {counted(len(levels) + 1, 'part')}."
            )
        edges, first = [0], 0
        for left in range(count, 1, -1):
            share = (loads[-1] - loads[edges[-1]]) / left
            ideal = loads[edges[-1]] + share
            allowed = levels[first : len(levels) - (left - 2)]
            reach = max(share * _SLACK, min(abs(level - ideal) for level in allowed))
            near = [place for level in allowed if abs(level - ideal) <= reach for place in by_load[level]]
            edges.append(min(near, key=lambda place: (widths[place], abs(loads[place] - ideal), -place)))
            first = bisect_left(levels, loads[edges[-1]]) + 1
        return [self._steps[start:end] for start, end in pairwise([*edges, len(self._steps)])]

    def around_cpu(self, before: Sequence[str], after: Sequence[str]) -> Plan:
        """Plan three parts: the nodes that compute `before`, the middle, and the nodes downstream of `after`.

        A QDQ model's Q and DQ nodes at a cut stay in the middle, so that it keeps their encoding.
        """
        first: set[int] = set()
        pending = [self._step_of(name, "cpu.before") for name in before]
        cut = set(pending)
        while pending:
            if (index := pending.pop()) not in first:
                first.add(index)
                pending += self._feeders(index)
        for index in reversed(self._steps):
            if index in cut and self._is_qdq(index):
                first.discard(index)
                cut.update(self._feeders(index))

        inputs = {value.name for value in self._model.graph.input}
        for name in set(after) - inputs:
            self._step_of(name, "cpu.after")
        if unread := [name for name in after if not any(name in names for names in self._reads)]:
            raise InputError(f"cpu.after: no node reads {listing(unread)}. Name an earlier tensor.")
        last, edge, beyond = [], set(after), set[str]()
        for index in self._steps:
            if self._is_qdq(index) and self._reads[index][0] in edge and self._reads[index][0] not in beyond:
                edge.update(self._nodes[index].output)
            elif not (edge.isdisjoint(self._reads[index]) and beyond.isdisjoint(self._reads[index])):
                last.append(index)
                beyond.update(self._nodes[index].output)
        if both := [self._nodes[index].name for index in last if index in first]:
            raise InputError(f"{listing(both, 3)} would run both before and after HTP. Move cpu.after later.")
        on_cpu = first.union(last)
        if not (rest := [index for index in self._steps if index not in on_cpu]):
            raise InputError("cpu.before and cpu.after leave nothing for HTP. Name tensors further apart.")
        # Where the first step and HTP both read a dequantized tensor, each dequantizes it.
        read, leaving = ({name for index in part for name in self._reads[index]} for part in (rest, last))
        shared = read - leaving - self._outputs
        copies = (index for index in first if self._nodes[index].op_type == "DequantizeLinear")
        rest += (index for index in copies if self._nodes[index].output[0] in shared)
        return [sorted(first), sorted(rest), last]

    def like(self, places: Mapping[str, int], count: int) -> Plan:
        """Plan the same cuts as another graph of the model.

        `places` gives the part of each of that graph's nodes.

        A node that only this graph has goes in the earliest part that has its inputs.
        """
        plan: Plan = [[] for _ in range(count)]
        part_of: dict[int, int] = {}
        for index in self._steps:
            earliest = max((part_of[each] for each in self._feeders(index)), default=0)
            part_of[index] = max(earliest, places.get(self._nodes[index].name, 0))
            plan[part_of[index]].append(index)
        if [] in plan:
            raise InputError(f"one graph has nothing to compute in part {plan.index([]) + 1}. Cut elsewhere.")
        return plan

    def parts(self, plan: Plan) -> list[pb.ModelProto]:
        """Build the parts of a plan.

        A tensor is an output of the part that makes it, and an input of each later part that reads it.
        """
        made = [[name for index in part for name in self._nodes[index].output if name] for part in plan]
        taken = []
        for part, own in zip(plan, map(set, made), strict=True):
            names = dict.fromkeys(name for index in part for name in self._reads[index])
            taken.append([name for name in names if name not in own and name not in self._constant])
        wanted = self._outputs.union(*taken)
        return [
            self._model_of(part, inputs, [name for name in own if name in wanted])
            for part, inputs, own in zip(plan, taken, made, strict=True)
        ]

    def _model_of(self, part: list[int], inputs: list[str], outputs: list[str]) -> pb.ModelProto:
        """One part as a model.

        Everything is in order of first use, and nothing else of the whole model is copied.
        """
        nodes = [self._nodes[index] for index in self._with_constants(part)]
        used = dict.fromkeys(name for node in nodes for name in reads(node))
        exposed = set(outputs)
        graph = pb.GraphProto(
            name="part",
            node=nodes,
            input=[self._value(name) for name in inputs],
            output=[self._value(name) for name in outputs],
            initializer=[self._weights[name] for name in used if name in self._weights],
            value_info=[
                self._values[n]
                for node in nodes
                for n in node.output
                if n in self._values and n not in exposed
            ],
        )
        return pb.ModelProto(
            ir_version=self._model.ir_version, opset_import=self._model.opset_import, graph=graph
        )

    def _value(self, name: str) -> pb.ValueInfoProto:
        if name not in self._values:
            raise InputError(f"the type of {name} is unknown, so it cannot pass a cut. Cut elsewhere.")
        return self._values[name]

    def _with_constants(self, steps: Sequence[int]) -> list[int]:
        """Each step, after the constant nodes that it needs."""
        order: dict[int, None] = {}

        def visit(index: int) -> None:
            for name in self._reads[index]:
                if name in self._constant and name in self._writer and self._writer[name] not in order:
                    visit(self._writer[name])
            order[index] = None

        for index in steps:
            visit(index)
        return list(order)

    def _step_of(self, name: str, key: str) -> int:
        if name in self._writer and name not in self._constant:
            return self._writer[name]
        if name in tensor_names(self._model.graph):
            raise InputError(f"{key}: {name} is an input or a weight. Name a tensor that a node computes.")
        raise InputError(f"{key}: no tensor is named {name!r}.{did_you_mean(name, self._writer)}")

    def _feeders(self, index: int) -> list[int]:
        return [self._writer[n] for n in self._reads[index] if n in self._writer and n not in self._constant]

    def _keep_side_outputs(self, part_of: dict[int, int], cut: set[str]) -> None:
        read = {name for names in self._reads for name in names}
        for index in self._steps:
            feeders = self._feeders(index)
            is_leaf = read.isdisjoint(self._nodes[index].output) and cut.isdisjoint(self._reads[index])
            if is_leaf and feeders and all(each in part_of for each in feeders):
                part_of.setdefault(index, max(part_of[each] for each in feeders))

    def _loads(self) -> list[int]:
        """The bytes, as floats, of the weights that each step is the first to read. Scales are left out."""
        seen: set[str] = set()
        loads = []
        for step in self._steps:
            names = {name for index in self._with_constants([step]) for name in self._data_inputs(index)}
            weights = [self._weights[name] for name in names - seen if name in self._weights]
            seen |= names
            sizes = (math.prod(each.dims) for each in weights if each.data_type != pb.TensorProto.INT64)
            loads.append(_FLOAT_BYTES * sum(size for size in sizes if size > 1))
        return loads

    def _data_inputs(self, index: int) -> list[str]:
        return self._reads[index][: 1 if self._is_qdq(index) else None]

    def _is_qdq(self, index: int) -> bool:
        return self._nodes[index].op_type in ("QuantizeLinear", "DequantizeLinear")

    def _widths(self) -> list[int]:
        """For the place before each step, how many computed values would cross a cut there."""
        known = shapes(self._model.graph)
        last_read = {name: place for place, index in enumerate(self._steps) for name in self._reads[index]}
        changes = [0] * (len(self._steps) + 1)
        for place, index in enumerate(self._steps):
            for name in self._nodes[index].output:
                if name in last_read:
                    changes[place + 1] += math.prod(known[name])
                    changes[last_read[name] + 1] -= math.prod(known[name])
        return list(accumulate(changes))


def write_parts(parts: Sequence[pb.ModelProto], paths: Sequence[Path], folder: Path = Path()) -> None:
    """Write each part with its own weights alone. `folder` holds the whole model's."""
    for part, path in zip(parts, paths, strict=True):
        path.parent.mkdir(parents=True, exist_ok=True)
        copy = pb.ModelProto()  # Writing may pull weights in, and only one part's should be in memory.
        copy.CopyFrom(part)
        write_model(copy, path, folder)
