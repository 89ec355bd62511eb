"""The fused ViT with 8-bit products, through ONNX Runtime. It takes no prompts and no gradients.

Its graph uses standard operators only. Tokens lie flat, as (images × tokens, width).
"""

import threading
from functools import cached_property
from itertools import count, islice
from typing import Any

import numpy as np
import torch
from onnx import ModelProto, TensorProto, helper, numpy_helper
from torch import Tensor

from tppr.core.onnx_runtime import onnxruntime
from tppr.nn.encoders.readout import PATCHES, Readout, Tap
from tppr.nn.encoders.vit import PromptedViT
from tppr.nn.encoders.vit_block import PromptedBlock
from tppr.nn.encoders.workers import on_single_threads

INPUT, FEATURES, VIEWS = "pixel_values", "features", "views"
OPSET = 20
_IR_VERSION = 10

# Without VNNI, an x86 processor adds pairs of products in 16 bits. Larger weights would overflow.
_LARGEST_WEIGHT = 63
_LARGEST_ACTIVATION = 127
_TINY = 1e-12
_BUILDING = threading.Lock()


class Int8ViT(PromptedViT):
    """On a GPU it is the plain ViT, as it is in `encode`."""

    int8 = True

    def _pass(self, inputs: Tensor, params: Tensor, readout: Readout, **given: Any) -> Tensor:
        if self.arithmetic != torch.int8:
            return super()._pass(inputs, params, readout, **given)
        session = self._session(readout)

        def encode(part: Tensor) -> Tensor:
            return torch.from_numpy(session.run(None, {INPUT: part.contiguous().numpy()})[0])

        return torch.cat(on_single_threads(self.device, encode, self._parts(inputs)))

    def _session(self, readout: Readout) -> onnxruntime.InferenceSession:
        with _BUILDING:
            if readout not in self._sessions:
                options = onnxruntime.SessionOptions()
                options.intra_op_num_threads = 1  # each of our threads takes whole images
                graph = int8_graph(self, readout).SerializeToString()
                providers = ["CPUExecutionProvider"]
                self._sessions[readout] = onnxruntime.InferenceSession(graph, options, providers)
            return self._sessions[readout]

    @cached_property
    def _sessions(self) -> dict[Readout, onnxruntime.InferenceSession]:
        return {}


def int8_graph(vit: PromptedViT, readout: Readout, by_views: bool = False) -> ModelProto:
    """From prepared images (batch, 3, size, size) to features (batch, width of the readout).

    `by_views` gives both a second dimension.
    """
    readout = readout or vit.usual_readout
    writer, read = _VitWriter(vit), dict[Tap, str]()
    image, width = [3, vit.image_size, vit.image_size], vit.width_of(readout)
    tokens = writer.embed(writer.op("Reshape", INPUT, [-1, *image]))
    for depth, block in enumerate(islice(vit.blocks, max(tap.depth for tap in readout)), 1):
        tokens = writer.block(tokens, block)
        read |= {tap: writer.pool(tokens, tap) for tap in readout if tap.depth == depth}
    flat, rows = (
        writer.op("Concat", *map(read.get, readout), axis=1),
        ["batch", VIEWS][: 1 + by_views],
    )
    shape = writer.op("Concat", writer.op("Shape", INPUT, end=len(rows)), [width], axis=0)
    writer.append("Reshape", [flat, shape], [FEATURES])
    graph, describe = writer.model.graph, helper.make_tensor_value_info
    graph.input.append(describe(INPUT, TensorProto.FLOAT, [*rows, *image]))
    graph.output.append(describe(FEATURES, TensorProto.FLOAT, [*rows, width]))
    return writer.model


class _VitWriter:
    """Each method appends nodes, and returns the name of their result."""

    def __init__(self, vit: PromptedViT) -> None:
        self._vit = vit
        self._names = (f"encoder_{number}" for number in count())
        self.model = helper.make_model(
            helper.make_graph([], "encoder", [], []),
            opset_imports=[helper.make_opsetid("", OPSET)],
            ir_version=_IR_VERSION,
        )

    def embed(self, images: str) -> str:
        vit, op = self._vit, self.op
        images = self._on_levels(images)
        cut = op("Reshape", images, [0, 3, vit.grid, vit.patch_size, vit.grid, vit.patch_size])
        patches = op("Reshape", op("Transpose", cut, perm=[0, 2, 4, 1, 3, 5]), [0, vit.grid**2, -1])
        tokens = op("Pad", op("MatMul", patches, vit.patch_weight), [0, 1, 0, 0, 0, 0])
        offsets = torch.cat([vit.class_token[None], vit.patch_offsets])
        return op("Reshape", op("Add", tokens, offsets), [-1, vit.width])

    def block(self, tokens: str, block: PromptedBlock) -> str:
        vit, op = self._vit, self.op
        head_width = block.width // block.heads
        scale = torch.ones(3 * block.width)
        scale[: block.width] = head_width**-0.5
        qkv = self._product(*self._normed(tokens, block.qkv_weight * scale))
        by_head = op("Reshape", qkv, [-1, vit.tokens, 3 * block.heads, head_width])
        query, key, value = islice(self._names, 3)
        self.append("Split", [by_head], [query, key, value], axis=2, num_outputs=3)
        query = op("Add", query, (block.query_bias * head_width**-0.5).view(block.heads, -1))
        query, value = (op("Transpose", rows, perm=[0, 2, 1, 3]) for rows in (query, value))
        scores = op("MatMul", query, op("Transpose", key, perm=[0, 2, 3, 1]))
        mixed = op("Transpose", op("MatMul", op("Softmax", scores), value), perm=[0, 2, 1, 3])
        attended = self._product(op("Reshape", mixed, [-1, block.width]), block.output_weight)
        tokens = op("Add", tokens, op("Add", attended, block.output_bias))

        expanded = self._product(*self._normed(tokens, block.expand_weight))
        hidden = op("Gelu", op("Add", expanded, block.expand_bias))
        contracted = self._product(hidden, block.contract_weight)
        return op("Add", tokens, op("Add", contracted, block.contract_bias))

    def pool(self, tokens: str, tap: Tap) -> str:
        vit, op = self._vit, self.op
        by_image = op("Reshape", tokens, [-1, vit.tokens, vit.width])
        start, end = (0, 1) if tap.pooling == "class" else (1, vit.tokens)
        chosen = op("Slice", by_image, [start], [end], [1])
        normed = op(
            "LayerNormalization", chosen, vit.final_gain, vit.final_bias, epsilon=vit.norm_eps
        )
        if tap.pooling == PATCHES:
            return op("Flatten", normed)
        if tap.pooling != "spread":
            return op("ReduceMean", normed, [1], keepdims=0)
        centred = op("Sub", normed, op("ReduceMean", normed, [1]))
        return op("Sqrt", op("ReduceMean", op("Mul", centred, centred), [1], keepdims=0))

    def _on_levels(self, images: str) -> str:
        """Rounding magnifies the last bit, in which two ways to standardise a picture differ."""
        op, scale, shift = self.op, 255 * self._vit.pixel_std, 255 * self._vit.pixel_mean
        levels = op("Round", op("Add", op("Mul", images, scale), shift))
        return op("Div", op("Sub", levels, shift), scale)

    def _normed(self, tokens: str, weight: Tensor) -> tuple[str, Tensor]:
        """The norm's gain takes over the sizes of the weight's rows, so that all round alike."""
        sizes = weight.square().mean(1).sqrt().clamp(min=_TINY)
        normed = self.op("LayerNormalization", tokens, sizes, epsilon=self._vit.norm_eps)
        return normed, weight / sizes[:, None]

    def _product(self, tokens: str, weight: Tensor) -> str:
        """Each token has its own scale, so no image's result depends on its batch."""
        op = self.op
        steps = weight.abs().amax(0).clamp(min=_TINY) / _LARGEST_WEIGHT
        largest = op("Max", op("ReduceMax", op("Abs", tokens), [1]), np.float32(_TINY))
        step, zero = np.float32(1 / _LARGEST_ACTIVATION), np.uint8(128)
        rounded = op("QuantizeLinear", op("Div", tokens, largest), step, zero)
        integers = (weight / steps).round_().to(torch.int8)
        # ONNX Runtime turns the next three operators into one product of integers.
        left = op("DequantizeLinear", rounded, step, zero)
        right = op("DequantizeLinear", integers, steps, np.zeros(len(steps), np.int8), axis=1)
        return op("Mul", op("MatMul", left, right), largest)

    def append(self, kind: str, inputs: list[str], outputs: list[str], **attributes: Any) -> None:
        self.model.graph.node.append(helper.make_node(kind, inputs, outputs, **attributes))

    def op(self, kind: str, *inputs: Any, **attributes: Any) -> str:
        """An input that is not a name becomes a constant."""
        names = [given if isinstance(given, str) else self._constant(given) for given in inputs]
        self.append(kind, names, [result := next(self._names)], **attributes)
        return result

    def _constant(self, value: Any) -> str:
        name = next(self._names)
        array = value.numpy() if isinstance(value, Tensor) else np.asarray(value)
        self.model.graph.initializer.append(numpy_helper.from_array(array, name))
        return name
