"""A whole model as one ONNX graph. The pool's runtimes and `export_onnx` share this code."""
