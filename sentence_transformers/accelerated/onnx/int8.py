"""Quantizing an ONNX graph's linear layers and word embeddings to int8, by the scheme of `modeling.fake_quant`."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import onnx
import torch
from numpy.typing import ArrayLike
from onnx import NodeProto, TensorProto, helper, numpy_helper
from sentence_transformers import SentenceTransformer
from torch import Tensor, nn
from transformers import PreTrainedModel

from ..digests import digest_tensors
from ..modeling.fake_quant import INPUT_STEPS, TINY, WEIGHT_STEPS, quantize_to_steps, row_scales, scales_of


@torch.no_grad()
def quantize_graph(data: bytes, model: SentenceTransformer) -> bytes:
    """Return the model's fp32 graph with int8 nodes in place of its linear layers and its word lookup."""
    proto = onnx.load_from_string(data)
    graph = proto.graph
    weights = _WeightFinder(graph, model.transformers_model)
    writer = _GraphWriter()
    has_linear_layers = False
    for node in graph.node:
        layer = weights.find_linear_layer(node)
        if layer is not None:
            writer.add_linear(node.input[0], layer, node.output[0])
            has_linear_layers = True
        elif weights.is_word_lookup(node):
            writer.add_lookup(node.input[1], weights.word_table, node.output[0])
        else:
            writer.nodes.append(node)
    if not has_linear_layers:
        raise ValueError("it has no torch.nn.Linear layers to put in int8")
    used = {name for node in writer.nodes for name in _list_inputs(node)}
    kept = [initializer for initializer in graph.initializer if initializer.name in used]
    graph.CopyFrom(helper.make_graph(writer.nodes, graph.name, graph.input, graph.output, kept + writer.constants))
    proto.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    return proto.SerializeToString()


def _list_inputs(node: NodeProto) -> list[str]:
    """List the names that a node reads, also within the branches of an If."""
    names = list(node.input)
    for attribute in node.attribute:
        for inner_node in attribute.g.node:
            names += _list_inputs(inner_node)
    return names


class _WeightFinder:
    """Finds the network's weights in its graph by their values, since the exporter renames them."""

    def __init__(self, graph: onnx.GraphProto, network: PreTrainedModel) -> None:
        self.word_table: Tensor = network.get_input_embeddings().weight
        self._word_table_digest = digest_tensors([self.word_table])
        self._initializers = {initializer.name: initializer for initializer in graph.initializer}
        linear_layers = [module for module in network.modules() if isinstance(module, nn.Linear)]
        self._layers_by_digest = {digest_tensors([layer.weight.T]): layer for layer in linear_layers}

    def find_linear_layer(self, node: NodeProto) -> nn.Linear | None:
        if node.op_type != "MatMul" or node.input[1] not in self._initializers:
            return None
        return self._layers_by_digest.get(self._digest(node.input[1]))

    def is_word_lookup(self, node: NodeProto) -> bool:
        if node.op_type != "Gather" or node.input[0] not in self._initializers:
            return False
        return self._digest(node.input[0]) == self._word_table_digest

    def _digest(self, name: str) -> str:
        values = numpy_helper.to_array(self._initializers[name])
        return digest_tensors([torch.tensor(values)])


class _QuantizedInput(NamedTuple):
    """The names of a layer's input as integers, and of each row's step between them."""

    integers: str
    step: str


class _GraphWriter:
    """Collects the nodes and constants of the new graph. Values are referred to by their names in the graph."""

    def __init__(self) -> None:
        self.nodes: list[NodeProto] = []
        self.constants: list[TensorProto] = []
        self._quantized_inputs: dict[tuple[str, float], _QuantizedInput] = {}  # queries, keys and values share one

    def add_linear(self, input: str, layer: nn.Linear, output: str) -> None:
        weight_scales, factor = scales_of(layer)
        one = self._add_constant(np.float32(1))
        zero_point = self._add_constant(np.uint8(128))
        key = (input, float(factor))
        if key not in self._quantized_inputs:
            self._quantized_inputs[key] = self._quantize_input(input, float(factor), one, zero_point)
        integers, step = self._quantized_inputs[key]
        weights = self._add_constant(
            quantize_to_steps(layer.weight, weight_scales, WEIGHT_STEPS).T.to(torch.int8).numpy()
        )
        scales = self._add_constant(weight_scales[:, 0].numpy())
        operands = (integers, weights, one, scales, zero_point)
        product = self._add_node("MatMulIntegerToFloat", *operands, domain="com.microsoft")
        self._add_node("Mul", product, step, output=output)

    def _quantize_input(self, input: str, factor: float, one: str, zero_point: str) -> _QuantizedInput:
        magnitudes = self._add_node("Abs", input)
        largest = self._add_node("ReduceMax", magnitudes, axes=[-1])
        step = self._add_node("Mul", largest, self._add_constant(np.float32(factor / INPUT_STEPS)))
        step = self._add_node("Max", step, self._add_constant(np.float32(TINY)))
        scaled = self._add_node("Mul", input, self._add_node("Reciprocal", step))
        return _QuantizedInput(self._add_node("QuantizeLinear", scaled, one, zero_point), step)

    def add_lookup(self, ids: str, table: Tensor, output: str) -> None:
        scales = row_scales(table, INPUT_STEPS)
        integers = self._add_constant(quantize_to_steps(table, scales, INPUT_STEPS).to(torch.int8).numpy())
        integer_rows = self._add_node("Gather", integers, ids)
        rows = self._add_node("Cast", integer_rows, to=TensorProto.FLOAT)
        scales_of_rows = self._add_node("Gather", self._add_constant(scales.numpy()), ids)
        self._add_node("Mul", rows, scales_of_rows, output=output)

    def _add_constant(self, value: ArrayLike) -> str:
        name = f"int8/constant{len(self.constants)}"
        self.constants.append(numpy_helper.from_array(np.asarray(value), name))
        return name

    def _add_node(self, kind: str, *inputs: str, output: str | None = None, **attributes: Any) -> str:
        name = f"int8/{kind}{len(self.nodes)}"
        output = output or name
        self.nodes.append(helper.make_node(kind, inputs, [output], name, **attributes))
        return output
