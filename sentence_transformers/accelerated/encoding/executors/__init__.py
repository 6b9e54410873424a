"""How the chunk encoder runs a model: on the CPU, on a GPU, or on ONNX Runtime."""
