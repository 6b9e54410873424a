"""A whole model as one ONNX graph, for the pool's runtimes and for `export_onnx`."""
