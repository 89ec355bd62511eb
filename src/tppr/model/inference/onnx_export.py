"""Write a model for others: as one ONNX file, encoder included, or as a predict-only folder."""

import json
import logging
import warnings
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import torch
from onnx import ModelProto, compose, helper
from torch import Tensor, nn

from tppr.core.errors import TpprError
from tppr.core.onnx_runtime import onnxruntime
from tppr.core.records import Tensors
from tppr.core.seeding import torch_stream
from tppr.data.procedural import dead_leaves
from tppr.model.inference.assessing import answers_to, inspector_of, threshold_of
from tppr.model.inference.description import warn_of_what_is_missing
from tppr.model.inference.predict_only import predict_only, write_predict_only
from tppr.model.inference.predictor import Predictor
from tppr.nn.encoders.vit import PromptedViT
from tppr.nn.encoders.vit_int8 import FEATURES, INPUT, OPSET, VIEWS, int8_graph
from tppr.nn.heads.classifier import Classifier
from tppr.storage.files import StrPath, write_atomically
from tppr.storage.model_folder import read_card

_TOLERANCE = 5e-3


class _Outputs(nn.Module):
    """From an encoder's inputs, or else from its features. With tiles, either has a row of views
    for each picture."""

    def __init__(self, predictor: Predictor, heat_maps: bool, encodes: bool) -> None:
        super().__init__()
        self.predictor, self.encoder = predictor, predictor.encoder if encodes else None
        card, whole = predictor.card, predictor.inspector(heat_maps).classifier
        shipped = Classifier.from_tensors(predict_only(card, whole.to_tensors())[1])
        self.inspector = inspector_of(card, shipped, predictor.encoder, heat_maps)
        self.taps = self.inspector.sight.taps  # now, since tracing cannot read them from tensors

    def forward(self, inputs: Tensor) -> tuple[Tensor, ...]:
        return tuple(self.named(inputs).values())

    def named(self, inputs: Tensor) -> Tensors:
        card, is_tiled = self.predictor.card, bool(self.inspector.sight.tile_depth)
        flat = inputs.flatten(0, 1) if is_tiled else inputs
        encode = partial(self.encoder.encode, flat) if self.encoder else lambda *_, **__: flat
        views = {
            name: kept.unflatten(0, inputs.shape[:2]) if is_tiled else kept[:, None]
            for name, kept in self.inspector.of_views(encode).items()
        }
        answers = self.inspector.of_pictures(views)
        found = {"probabilities": answers.probabilities}
        if (familiarity := answers.familiarity) is not None:
            found |= {"known": familiarity >= self.predictor.threshold, "familiarity": familiarity}
        if (score := answers.defect_score) is not None:
            found |= {"defect_score": score, "reject": score >= threshold_of(card)}
        if answers.heat is not None:
            found["heat"] = answers.heat if is_tiled else answers.heat[:, 0]
        return found


def export(
    model: StrPath,
    onnx: StrPath | None = None,
    *,
    folder: StrPath | None = None,
    backbone: StrPath | None = None,
    int8: bool | None = None,
    threshold: float | None = None,
    heat_maps: bool = False,
) -> None:
    """Write the file `onnx`, or a predict-only model into `folder`, or both.

    The file maps standardised images (batch, 3, size, size) to probabilities (batch, classes).
    If the model has a familiarity, the outputs `known` and `familiarity` (batch) follow; with a
    good class, `defect_score` and `reject`; and with `heat_maps`, `heat`.
    Its products are in 8 bits if `int8` says so, or by default if the model was taught so.
    Its metadata holds `class_names` and `preprocessing` as JSON. It is run and compared with the
    model before it is written.
    """
    if onnx is None and folder is None:
        raise TpprError("Say what to write: --onnx FILE, --folder DIR, or both.")
    if onnx is None and (backbone, int8, threshold, heat_maps) != (None, None, None, False):
        raise TpprError(
            "--backbone, --int8, --fp32, --heat-maps and --threshold are for --onnx alone."
        )
    if onnx is not None:
        _check_onnx_target(Path(onnx))
    if folder is not None:
        write_predict_only(Path(model), Path(folder))
    if onnx is not None:
        predictor = Predictor(model, backbone, "cpu", int8, threshold)
        write_atomically(Path(onnx), _onnx_of(predictor, heat_maps))
    warn_of_what_is_missing(read_card(Path(model)))


def _check_onnx_target(file: Path) -> None:
    if not find_spec("onnxscript"):
        raise TpprError("Export needs the onnx extra. In tppr's folder: pip install '.[onnx]'")
    if file.is_dir() or not file.parent.is_dir():
        raise TpprError(f"Cannot write '{file}': give a file name in a folder that exists.")
    if file.exists() and file.suffix.lower() != ".onnx":
        raise TpprError(f"'{file}' exists and is not an .onnx file, so it is not overwritten.")


def _onnx_of(predictor: Predictor, heat_maps: bool) -> bytes:
    encoder, card = predictor.encoder, predictor.card
    outputs = _Outputs(predictor, heat_maps, encodes=not encoder.int8).eval()
    rows = (2, 3) if card.preprocessing.tiles else (6,)
    pictures = dead_leaves(6, torch_stream("export"))
    (expected,) = answers_to([predictor.inspector()], pictures, rows[0])
    probes = encoder.prepare(pictures).unflatten(0, rows)
    if encoder.int8:  # the graph that `predict` runs, and the head after it
        assert isinstance(encoder, PromptedViT)
        features = encoder(probes.flatten(0, -4), encoder.no_prompts, readout=outputs.taps)
        head = _traced(outputs, FEATURES, features.unflatten(0, rows))
        graph = int8_graph(encoder, outputs.taps, by_views=len(rows) > 1)
        head.ir_version = graph.ir_version
        graph = compose.merge_models(graph, head, [(FEATURES, FEATURES)])
    else:
        graph = _traced(outputs, INPUT, probes)
    facts = {"class_names": card.labels, "multi_label": card.multi_label, "good": card.good}
    metadata = {name: json.dumps(fact) for name, fact in facts.items() if fact}
    helper.set_model_props(
        graph, metadata | {"preprocessing": card.preprocessing.model_dump_json()}
    )
    content = graph.SerializeToString()

    session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]
    exported = dict(zip(names, session.run(None, {INPUT: probes.numpy()}), strict=True))
    for name in exported.keys() & {"probabilities", "defect_score"}:
        wanted = getattr(expected, name)
        gap = ((torch.from_numpy(exported[name]) - wanted).abs() / wanted.clamp(min=1)).max()
        if not gap < _TOLERANCE:
            raise TpprError(
                f"The exported model's scores are off by {gap:.3f}, so it was not written."
            )
    return content


def _traced(outputs: _Outputs, input_name: str, example: Tensor) -> ModelProto:
    for talkative in ("torch.onnx", "onnxscript"):
        logging.getLogger(talkative).setLevel(logging.ERROR)
    free = ["batch", VIEWS][: 1 + bool(outputs.inspector.sight.tile_depth)]
    with warnings.catch_warnings(action="ignore"):  # about the exporter's own internals
        program = torch.onnx.export(
            outputs,
            (example,),
            input_names=[input_name],
            output_names=list(outputs.named(example)),
            dynamic_shapes=(dict(enumerate(free)),),
            opset_version=OPSET,
            verbose=False,
        )
    assert program is not None
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with this computer's paths
    return program.model_proto
