"""The op table: all that htpflow knows of how HTP runs each ONNX operator. It imports no numpy or ONNX."""
