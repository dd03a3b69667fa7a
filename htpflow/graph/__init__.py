"""ONNX alone: loading, static shapes, rewrites and splitting."""
