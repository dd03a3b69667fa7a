"""Incremental, gated builds from ONNX to Qualcomm Hexagon NPU contexts."""

import os

# Read by these libraries when they are first imported, here and in every worker.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
