"""Runs the prepared model beside its source on the CPU."""

from htpflow.model.evidence import Comparison
from htpflow.model.proto import pb
from htpflow.model.runtime import open_session, seeded_inputs
from htpflow.model.sqnr import agreement_db
from htpflow.model.tensors import DTYPES
from htpflow.model.topology import replace_all


def compare(source: pb.ModelProto, prepared: pb.ModelProto, *, padded: bool) -> Comparison:
    """Run both on one seeded input. One model is in memory at a time."""
    if odd := [value.name for value in source.graph.input if value.type.tensor_type.elem_type not in DTYPES]:
        return {"source_error": f"numpy has no type for input {odd[0]}"}
    try:
        sample = seeded_inputs(prepared, padded=padded)
        types = {value.name: DTYPES[value.type.tensor_type.elem_type] for value in source.graph.input}
        feeds = {name: array.astype(types[name]) for name, array in sample.items()}
        expected = open_session(_exact(source)).run(None, feeds)
    except Exception as error:  # ONNX Runtime's errors share no base class.
        return {"source_error": _reason(error)}
    try:
        # What the source saw, after any rounding to its own types.
        same = {name: feeds[name].astype(array.dtype) for name, array in sample.items()}
        actual = open_session(prepared).run(None, same)
    except Exception as error:
        return {"error": _reason(error)}
    outputs = zip(prepared.graph.output, expected, actual, strict=True)
    return {"sqnr_db": {value.name: agreement_db(want, got) for value, want, got in outputs}}


def _exact(source: pb.ModelProto) -> pb.ModelProto:
    """Without the hint that lets the CPU round MatMulNBits' input to 8 bits, or shapes that may be stale."""
    model = pb.ModelProto()
    model.CopyFrom(source)
    del model.graph.value_info[:]
    for node in model.graph.node:
        if node.op_type == "MatMulNBits":
            replace_all(node.attribute, (each for each in node.attribute if each.name != "accuracy_level"))
    return model


def _reason(error: Exception) -> str:
    return str(error).rpartition(" : ")[2].strip().partition("\n")[0].rstrip(".")[:300]
