"""X[M,K] @ W[N,K].T + B[N] as a 1x1 convolution, the form that HTP runs natively, with seeded data."""

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

M = K = N = 256
random = np.random.default_rng(0)

weight = random.uniform(-1, 1, (N, K, 1, 1)).astype(np.float32)
bias = random.uniform(-1, 1, N).astype(np.float32)
graph = helper.make_graph(
    [helper.make_node("Conv", ["A", "W", "B"], ["Y"], name="conv1x1")],
    "conv1x1",
    [helper.make_tensor_value_info("A", TensorProto.FLOAT, [1, K, 1, M])],
    [helper.make_tensor_value_info("Y", TensorProto.FLOAT, [1, N, 1, M])],
    [numpy_helper.from_array(weight, "W"), numpy_helper.from_array(bias, "B")],
)
onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10), "model.onnx")
np.savez("calibration.npz", A=random.uniform(-1, 1, (4, 1, K, 1, M)).astype(np.float32))
