"""Making a trained model cheap: prune it, distil it with `fit`, train it for int8 (QAT), and export it to ONNX."""

from .exporting import export_onnx
from .qat import fake_quantize
from .shrinking import shrink

__all__ = ["export_onnx", "fake_quantize", "shrink"]
