"""Makes every float a float32. The precision on HTP comes from the encodings, not from the source."""

import numpy as np

from htpflow.model.external_data import Spill
from htpflow.model.proto import all_tensors, pb
from htpflow.model.tensors import from_array, to_array
from htpflow.model.topology import all_graphs

_T = pb.TensorProto
_OTHER_FLOATS = {_T.FLOAT16: "float16", _T.BFLOAT16: "bfloat16", _T.DOUBLE: "float64"}
_TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype", "stash_type", "precision", "softmax_precision")


def make_float32(graph: pb.GraphProto, spill: Spill) -> list[str]:
    """Returns the names of the types that it replaced."""
    found = set()
    limit = np.finfo(np.float32).max
    for tensor in all_tensors(graph):
        if tensor.data_type in _OTHER_FLOATS:
            found.add(tensor.data_type)
            array = to_array(tensor)
            if array.dtype == np.float64:
                array = np.where(np.isfinite(array), array.clip(-limit, limit), array)
            tensor.CopyFrom(spill.place(from_array(tensor.name, array.astype(np.float32))))
    for each in all_graphs(graph):
        for value in (*each.input, *each.value_info, *each.output):
            if value.type.tensor_type.elem_type in _OTHER_FLOATS:
                found.add(value.type.tensor_type.elem_type)
                value.type.tensor_type.elem_type = _T.FLOAT
        for attribute in (attribute for node in each.node for attribute in node.attribute):
            if attribute.name in _TYPE_ATTRIBUTES and attribute.i in _OTHER_FLOATS:
                found.add(attribute.i)
                attribute.i = _T.FLOAT
    return [name for code, name in _OTHER_FLOATS.items() if code in found]
