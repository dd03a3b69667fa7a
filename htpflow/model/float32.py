"""Makes every float a float32. The precision on HTP comes from the encodings, not from the source."""

import numpy as np
import onnx_ir as ir

from htpflow.model.external_data import Spill, array_of
from htpflow.model.graph import map_tensors, own_values

_T = ir.DataType
_OTHER_FLOATS = {_T.FLOAT16: "float16", _T.BFLOAT16: "bfloat16", _T.DOUBLE: "float64"}
_TYPE_ATTRIBUTES = {"to", "dtype", "output_dtype", "stash_type", "precision", "softmax_precision"}
_LIMIT = np.finfo(np.float32).max


def make_float32(model: ir.Model, spill: Spill) -> list[str]:
    """Convert weights, types and type attributes. Returns the names of the types that it replaced."""
    found = set()

    def convert(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        if tensor.dtype not in _OTHER_FLOATS:
            return tensor
        found.add(tensor.dtype)
        array = array_of(tensor)
        if array.dtype == np.float64:
            array = np.where(np.isfinite(array), array.clip(-_LIMIT, _LIMIT), array)
        return spill.place(ir.Tensor(array.astype(np.float32), name=tensor.name))

    map_tensors(model, convert)
    for value in (value for graph in model.graphs() for value in own_values(graph)):
        if value.dtype in _OTHER_FLOATS:
            found.add(value.dtype)
            value.dtype = _T.FLOAT
    for node in model.graph.all_nodes():
        for name in _TYPE_ATTRIBUTES.intersection(node.attributes):
            if node.attributes[name].value in list(_OTHER_FLOATS):
                found.add(node.attributes[name].value)
                node.attributes.add(ir.AttrInt64(name, _T.FLOAT))
    return [name for dtype, name in _OTHER_FLOATS.items() if dtype in found]
