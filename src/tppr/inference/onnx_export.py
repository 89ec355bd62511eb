"""Write a model, backbone included, as one ONNX file."""

import json
import logging
import warnings
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import torch
from torch import Tensor, nn

from tppr.data.procedural import dead_leaves
from tppr.errors import TpprError
from tppr.inference.predictor import Predictor
from tppr.seeding import torch_stream
from tppr.storage.files import StrPath, write_atomically

_INPUT, _OUTPUT = "pixel_values", "probabilities"
_TOLERANCE = 5e-3


class _Whole(nn.Module):
    def __init__(self, predictor: Predictor) -> None:
        super().__init__()
        self.backbone = predictor.backbone
        self.predictor = predictor

    def forward(self, inputs: Tensor) -> Tensor:
        return self.predictor.probabilities(partial(self.backbone.encode, inputs))


def export(model: StrPath, onnx: StrPath, *, backbone: StrPath | None = None) -> None:
    """The file maps standardised images (batch, 3, size, size) to probabilities (batch, classes).

    Its metadata holds `class_names` and `preprocessing` as JSON. It is run and compared with the
    model before it is written.
    """
    if not all(map(find_spec, ("onnx", "onnxscript", "onnxruntime"))):
        raise TpprError("Export needs the onnx extra. In tppr's folder: pip install '.[onnx]'")
    import onnxruntime

    file = Path(onnx)
    if file.is_dir() or not file.parent.is_dir():
        raise TpprError(f"Cannot write '{file}': give a file name in a folder that exists.")
    if file.exists() and file.suffix.lower() != ".onnx":
        raise TpprError(f"'{file}' exists and is not an .onnx file, so it is not overwritten.")
    predictor = Predictor(model, backbone, "cpu")
    whole = _Whole(predictor).eval()
    probes = predictor.backbone.prepare(dead_leaves(5, torch_stream("export")))
    expected = whole(probes)  # before tracing, which cannot read the readout from its tensor
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):  # about the exporter's own internals
        program = torch.onnx.export(
            whole,
            (probes[:2],),
            input_names=[_INPUT],
            output_names=[_OUTPUT],
            dynamic_shapes=({0: "batch"},),
            verbose=False,
        )
    assert program is not None
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with this computer's paths
    program.model.metadata_props.update(
        class_names=json.dumps(predictor.card.class_names),
        preprocessing=predictor.card.preprocessing.model_dump_json(),
    )
    content = program.model_proto.SerializeToString()

    session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
    exported = torch.from_numpy(session.run(None, {_INPUT: probes.numpy()})[0])
    if not (gap := (exported - expected).abs().max()) < _TOLERANCE:
        raise TpprError(f"The exported model's scores are off by {gap:.3f}, so it was not written.")
    write_atomically(file, content)
