"""The toolchain in the onnxruntime-qnn wheel."""
