"""An exported ONNX file as its holder can use it: with its head and its features laid open."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path

import onnx
import torch
from onnx import numpy_helper
from torch import Tensor

from tppr.core.errors import TpprError, first_line
from tppr.core.onnx_runtime import onnxruntime
from tppr.core.records import Tensors
from tppr.data.decoding import Picture
from tppr.data.preparing import prepare
from tppr.model.inference.assessing import Assessment
from tppr.model.inference.predictor import Key, Predictor
from tppr.nn.encoders.vit_int8 import INPUT
from tppr.nn.heads.classifier import Classifier
from tppr.storage.model_folder import ModelCard, Preprocessing, TaskCard

_NOTHING = torch.zeros(0)


class OnnxPredictor(Predictor):
    """For `audit`. Its card holds only the preprocessing, and its classifier is not for running."""

    def __init__(self, file: Path) -> None:
        try:
            model = onnx.load_model_from_string(file.read_bytes())
            metadata = {entry.key: entry.value for entry in model.metadata_props}
            self.class_names = json.loads(metadata["class_names"])
            self._steps = metadata["preprocessing"]
            steps = Preprocessing.model_validate_json(self._steps)
            self._check_is_plain(steps, metadata)
            self.classifier, self._names = _Graph(model.graph).opened()
            outputs = {output.name for output in model.graph.output}
            more = set(self._names.values()) - outputs
            model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in more)
            content, providers = model.SerializeToString(), ["CPUExecutionProvider"]
            self._session = onnxruntime.InferenceSession(content, providers=providers)
        except TpprError:
            raise
        except Exception as error:  # protobuf and ONNX Runtime each have their own
            raise TpprError(
                f"'{file}' is neither a model folder nor an ONNX file as tppr exports it "
                f"({first_line(error)})."
            ) from error
        tasks = [TaskCard(classes=self.class_names, images={})]
        self.card = ModelCard.model_construct(preprocessing=steps, tasks=tasks)

    @staticmethod
    def _check_is_plain(steps: Preprocessing, metadata: dict[str, str]) -> None:
        if steps.tiles or metadata.keys() & {"good", "multi_label"}:
            raise TpprError(
                "The audit cannot open the file of a model with --multi-label, --good or --tiles. "
                "Give its predict-only folder, which holds the same."
            )

    def assess_pictures(
        self, pictures: Iterable[tuple[Key, Picture]], heat_maps: bool = False
    ) -> Iterator[tuple[Key, Picture, Assessment]]:
        for key, picture in pictures:
            inputs = {INPUT: prepare(picture.pixels, self._steps)}
            rows = self._session.run([*self._names.values()], inputs)
            found = {
                name: torch.tensor(row[0]) for name, row in zip(self._names, rows, strict=True)
            }
            familiarity = float(found["familiarity"]) if "familiarity" in found else None
            logits, features = found["logits"], found.get("features")
            yield key, picture, Assessment(logits, logits.softmax(0), familiarity, features)


class _Graph:
    """The exporter names tensors as it likes, so they are found by the operations around them."""

    def __init__(self, graph: onnx.GraphProto) -> None:
        self._makers = {name: node for node in graph.node for name in node.output}
        self._constants = {tensor.name: tensor for tensor in graph.initializer}

    def opened(self) -> tuple[Classifier, dict[str, str]]:
        """Walks `Classifier.logits` backwards. Also gives the names of an `Assessment`'s fields."""
        names = {"logits": self._makers["probabilities"].input[0]}
        head = self._before(names["logits"], "Div")
        if self._makers[head].op_type != "Gemm":  # each class has its own adapter
            return Classifier(_NOTHING, _NOTHING, _NOTHING, _NOTHING, _NOTHING), names
        read, weight = self._product(head, "Gemm")
        embedded, projection = self._product(self._before(read, "Relu"), "MatMul")
        unit = self._before(embedded, "Where", 1)
        names["features"], whitening = self._before(unit, "Div"), _NOTHING
        if names["features"] != unit:
            names["features"], whitening = self._product(names["features"], "MatMul")
        familiarity = Tensors()
        if "familiarity" in self._makers:
            names["familiarity"], familiarity = "familiarity", self._familiarity(unit)
        parts = _NOTHING, whitening, projection, weight, _NOTHING
        return Classifier(*parts, familiarity=familiarity), names

    def _familiarity(self, unit: str) -> Tensors:
        centred, centre = self._after(unit, "Sub")
        scaled, scale = self._after(centred, "Mul")
        if not (centre.numel() and scale.numel()):
            raise ValueError("its familiarity is of another kind")
        # Earlier releases multiplied by the transposed axes, and then by the axes.
        products = (node for node in self._makers.values() if node.op_type == "MatMul")
        along = next((node.output[0] for node in products if node.input[0] == scaled), scaled)
        return {"centre": centre, "scale": scale, "axes": self._after(along, "MatMul")[1]}

    def _before(self, name: str, operation: str, place: int = 0) -> str:
        node = self._makers[name]
        return node.input[place] if node.op_type == operation else name

    def _product(self, name: str, operation: str) -> tuple[str, Tensor]:
        """The two inputs, if that operation made this of a value and a constant."""
        node = self._makers[name]
        if node.op_type != operation or node.input[1] not in self._constants:
            return name, _NOTHING
        return node.input[0], torch.tensor(numpy_helper.to_array(self._constants[node.input[1]]))

    def _after(self, name: str, operation: str) -> tuple[str, Tensor]:
        """What that operation makes of this value and a constant, and the constant."""
        for made, node in self._makers.items():
            if name in node.input[:1] and (constant := self._product(made, operation)[1]).numel():
                return made, constant
        return name, _NOTHING
