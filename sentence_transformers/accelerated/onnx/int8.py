"""Quantizing an ONNX graph's linear layers and word embeddings to int8, by the scheme of `modeling.fake_quant`."""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx
import torch
from onnx import helper, numpy_helper
from sentence_transformers import SentenceTransformer
from torch import Tensor, nn

from ..digests import digest_tensors
from ..modeling.fake_quant import INPUT_STEPS, TINY, WEIGHT_STEPS, quantized, row_scales, scales_of


@torch.no_grad()
def in_int8(data: bytes, model: SentenceTransformer) -> bytes:
    proto = onnx.load_from_string(data)
    graph, transformer = proto.graph, model.transformers_model
    # The exporter renames weights, so they are found by their values.
    layers = {digest_tensors([m.weight.T]): m for m in transformer.modules() if isinstance(m, nn.Linear)}
    table = transformer.get_input_embeddings().weight
    stored, writer, count = {each.name: each for each in graph.initializer}, _GraphWriter(), 0

    def digest(name: str) -> str | None:
        return digest_tensors([torch.tensor(numpy_helper.to_array(stored[name]))]) if name in stored else None

    for node in graph.node:
        if node.op_type == "MatMul" and (layer := layers.get(digest(node.input[1]) or "")):
            writer.linear(node.input[0], layer, node.output[0])
            count += 1
        elif node.op_type == "Gather" and (found := digest(node.input[0])) and found == digest_tensors([table]):
            writer.lookup(node.input[1], table, node.output[0])
        else:
            writer.nodes.append(node)
    if not count:
        raise ValueError("it has no torch.nn.Linear layers to put in int8")
    used = {name for node in writer.nodes for name in _inputs(node)}
    constants = [*(each for each in graph.initializer if each.name in used), *writer.constants]
    graph.CopyFrom(helper.make_graph(writer.nodes, graph.name, graph.input, graph.output, constants))
    proto.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    return proto.SerializeToString()


def _inputs(node: Any) -> list[str]:
    inner = (each for attribute in node.attribute for each in attribute.g.node)  # the branches of an If
    return [*node.input, *(name for each in inner for name in _inputs(each))]


class _GraphWriter:
    def __init__(self) -> None:
        self.nodes: list[Any] = []
        self.constants: list[Any] = []
        self._quantized: dict[tuple[str, float], tuple[str, str]] = {}  # queries, keys and values share an input

    def constant(self, value: Any) -> str:
        self.constants.append(numpy_helper.from_array(np.asarray(value), f"int8/constant{len(self.constants)}"))
        return self.constants[-1].name

    def node(self, kind: str, *inputs: str, output: str | None = None, **attributes: Any) -> str:
        name = f"int8/{kind}{len(self.nodes)}"
        self.nodes.append(helper.make_node(kind, inputs, [output or name], name, **attributes))
        return output or name

    def linear(self, input: str, layer: nn.Linear, output: str) -> None:
        node, constant = self.node, self.constant
        weight_scales, factor = scales_of(layer)
        one, zero_point = constant(np.float32(1)), constant(np.uint8(128))
        if (key := (input, float(factor))) not in self._quantized:
            largest = node("ReduceMax", node("Abs", input), axes=[-1])
            step = node("Mul", largest, constant(np.float32(float(factor) / INPUT_STEPS)))
            step = node("Max", step, constant(np.float32(TINY)))
            scaled = node("Mul", input, node("Reciprocal", step))
            self._quantized[key] = node("QuantizeLinear", scaled, one, zero_point), step
        integers, step = self._quantized[key]
        weights = constant(quantized(layer.weight, weight_scales, WEIGHT_STEPS).T.to(torch.int8).numpy())
        operands = (integers, weights, one, constant(weight_scales[:, 0].numpy()), zero_point)
        node("Mul", node("MatMulIntegerToFloat", *operands, domain="com.microsoft"), step, output=output)

    def lookup(self, ids: str, table: Tensor, output: str) -> None:
        scales = row_scales(table, INPUT_STEPS)
        integers = self.constant(quantized(table, scales, INPUT_STEPS).to(torch.int8).numpy())
        rows = self.node("Cast", self.node("Gather", integers, ids), to=onnx.TensorProto.FLOAT)
        self.node("Mul", rows, self.node("Gather", self.constant(scales.numpy()), ids), output=output)
