"""Making a trained model cheap: shrink it, distil it with `fit`, prepare it for int8, and export it."""

from .exporting import export_onnx
from .qat import fake_quantize
from .shrinking import shrink

__all__ = ["export_onnx", "fake_quantize", "shrink"]
