"""Content-addressed Actions, their store and their workers. Knows nothing of ONNX or HTP."""
