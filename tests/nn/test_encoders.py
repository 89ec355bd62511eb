"""Encoders that transformers runs, readouts, and which methods fit which encoder."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import onnxruntime
import pytest
import torch
import transformers
from conftest import SHAPE, save_randomised
from helpers import noisy, stream, write_classes
from test_flops import block_flops
from torch.testing import assert_close
from transformers.models.auto.image_processing_auto import AutoImageProcessor

import tppr
from tppr import TpprError
from tppr.core.flops import Tally, counting
from tppr.nn.encoders.loading import load_encoder
from tppr.nn.encoders.readout import Tap, parse_readout
from tppr.storage.model_folder import read_card, read_part

VIT = SHAPE | {"patch_size": 4, "image_size": 16, "intermediate_size": 48}
TEXT = SHAPE | {"intermediate_size": 8, "vocab_size": 8}
SQUARE = {"size": {"height": 16, "width": 16}}
CROPPED = {"size": {"shortest_edge": 18}, "crop_size": {"height": 16, "width": 16}}
FAMILIES = {
    "resnet": (
        lambda: transformers.ResNetForImageClassification(
            transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8, 24], depths=[1, 1])
        ),
        {"image_processor_type": "ConvNextImageProcessor", "size": {"shortest_edge": 16}},
    ),
    "registers": (
        lambda: transformers.Dinov2WithRegistersModel(
            transformers.Dinov2WithRegistersConfig(**SHAPE, patch_size=4, image_size=16)
        ),
        {"image_processor_type": "BitImageProcessor", **CROPPED},
    ),
    "siglip": (
        lambda: transformers.SiglipModel(
            transformers.SiglipConfig(text_config=TEXT, vision_config=VIT)
        ),
        {"image_processor_type": "SiglipImageProcessor", **SQUARE},
    ),
    "clip": (
        lambda: transformers.CLIPModel(
            transformers.CLIPConfig(text_config=TEXT, vision_config=VIT)
        ),
        {"image_processor_type": "CLIPImageProcessor", **CROPPED},
    ),
    # Its classifier's checkpoint has no pooler, which the bare model would draw at random.
    "deit": (
        lambda: transformers.DeiTForImageClassification(transformers.DeiTConfig(**VIT)),
        {"image_processor_type": "ViTImageProcessor", **SQUARE},
    ),
    # This processor swaps red and blue, and does not standardise.
    "bgr": (
        lambda: transformers.ConvNextModel(
            transformers.ConvNextConfig(num_stages=2, hidden_sizes=[8, 24], depths=[1, 1])
        ),
        {"image_processor_type": "MobileViTImageProcessor", **CROPPED},
    ),
}


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    folders = {}

    def folder_of(family):
        if family not in folders:
            make, processor = FAMILIES[family]
            folders[family] = save_randomised(make(), folder := tmp_path_factory.mktemp(family))
            (folder / "preprocessor_config.json").write_text(json.dumps(processor))
        return folders[family]

    return folder_of


def load(folder, size=16):
    return load_encoder(str(folder), size, torch.device("cpu"), "fp32")


@pytest.mark.parametrize("family", FAMILIES)
def test_features_are_the_model_s_own_under_its_own_processor(saved, family):
    picture = noisy((200, 90, 30), 0, side=1).resize((16, 16))  # plain, so a crop changes nothing
    model = transformers.AutoModel.from_pretrained(saved(family)).eval()
    inputs = AutoImageProcessor.from_pretrained(saved(family))(picture, return_tensors="pt")
    output = getattr(model, "vision_model", model)(
        inputs["pixel_values"], output_hidden_states=True
    )
    expected = output.pooler_output.flatten(1)
    if family == "deit":
        expected = torch.nn.functional.layer_norm(output.hidden_states[-1][:, 0], [32])
    encoder = load(saved(family))
    images = torch.tensor(picture.getpixel((0, 0)), dtype=torch.uint8).view(1, 3, 1, 1)
    found = encoder.features(images.expand(1, 3, 16, 16), encoder.no_prompts)
    assert_close(found, expected, atol=1e-3, rtol=1e-3)


def test_its_operations_are_counted_with_those_of_attention(saved):
    encoder, tally = load(saved("registers")), Tally()
    with counting(tally):
        encoder.features(torch.zeros(5, 3, 16, 16), encoder.no_prompts)
    assert tally.flops == 5 * (2 * 16 * 48 * 32 + 3 * block_flops(1 + 4 + 16, 32, 128))


def test_every_tap_of_the_fused_vit_is_transformers_own(tiny_dinov2):
    encoder, model = load(tiny_dinov2), transformers.AutoModel.from_pretrained(tiny_dinov2).eval()
    inputs, states, expected = torch.randn(3, 3, 16, 16, generator=stream()), [], {}
    for block in (part for part in model.modules() if type(part).__name__ == "Dinov2Layer"):
        block.register_forward_hook(lambda _, __, out: states.append(model.layernorm(out)))
    model(inputs)
    for depth, state in enumerate(states, 1):
        expected |= {Tap("class", depth): state[:, 0], Tap("mean", depth): state[:, 1:].mean(1)}
        expected[Tap("spread", depth)] = state[:, 1:].std(1, correction=0)
        expected[Tap("patches", depth)] = state[:, 1:].flatten(1)
    assert expected.keys() == encoder.taps.keys()
    for readout in [*((tap,) for tap in expected), tuple(expected)[::-1]]:
        found = encoder(inputs, encoder.no_prompts, readout=readout)
        assert_close(found, torch.cat([expected[tap] for tap in readout], 1), atol=1e-4, rtol=1e-4)


def test_a_mean_leaves_out_the_class_and_register_tokens(saved):
    encoder, inputs = load(saved("registers")), torch.randn(2, 3, 16, 16, generator=stream())
    patches = encoder.model(inputs, output_hidden_states=True).hidden_states[2][:, -16:]
    found = encoder(inputs, encoder.no_prompts, readout=(Tap("mean", 2),))
    assert_close(found, torch.nn.functional.layer_norm(patches, [32]).mean(1))


@pytest.mark.parametrize(
    ("family", "readout"), [("resnet", "mean 1, mean 2"), ("registers", ""), ("siglip", "")]
)
def test_frozen_learns_predicts_and_exports_at_the_encoder_s_own_size(
    saved, family, readout, tmp_path
):
    model, site = tmp_path / "model", write_classes(tmp_path / "site", {"red": 8, "blue": 8})
    settings = {"method": "frozen", "backbone": saved(family), "frozen.readout": readout}
    assert tppr.learn(model, site, settings=settings).image_size == 16
    tppr.learn(model, write_classes(tmp_path / "later", {"green": 8}))
    photos = write_classes(tmp_path / "photos", {"blue": 1, "green": 1, "red": 1}, first=50)
    assert [answer.label for answer in tppr.predict(model, photos)] == ["blue", "green", "red"]
    tppr.export(model, tmp_path / "model.onnx")  # compares the file with the model
    assert onnxruntime.InferenceSession(tmp_path / "model.onnx").get_outputs()[0].shape[1] == 3


def test_runs_with_other_readouts_do_not_share_cached_features(tiny_settings, tmp_path):
    def sums(name, readout, cache):
        changes = {"method": "frozen", "frozen.readout": readout, "cache": cache}
        tppr.run(out=tmp_path / name, settings=tiny_settings | changes)
        model = tmp_path / name / "model"
        return read_part(model, read_card(model), "state")["sums.class_sums"]

    usual = sums("usual", "", True)
    assert_close(cached := sums("cached", "mean 1", True), sums("fresh", "mean 1", False))
    assert not torch.allclose(cached, usual)


def test_a_readout_may_be_typed_loosely():
    assert parse_readout(" Class:12;mean 6, class 12,") == (Tap("class", 12), Tap("mean", 6))


@pytest.mark.parametrize(
    ("family", "settings", "message"),
    [
        ("resnet", {"frozen.readout": "class 1"}, "no 'class 1'.*Give mean.*from 1 to 2"),
        ("resnet", {"frozen.readout": "top"}, "such as 'class 12, mean 6'"),
        ("siglip", {"image_size": 10}, "multiple of 4.*own image_size is 16"),
    ],
)
def test_what_an_encoder_cannot_do_is_named(saved, family, settings, message, tmp_path):
    site = write_classes(tmp_path / "site", {"red": 2})
    settings = settings | {"method": "frozen", "backbone": saved(family)}
    with pytest.raises(TpprError, match=message):
        tppr.learn(tmp_path / "model", site, settings=settings)


@pytest.mark.parametrize("method", ["lander", "moments", "finetune"])
def test_an_unfit_pair_is_refused_before_weights_or_images_are_read(saved, method, tmp_path):
    (bare := tmp_path / "bare").mkdir()
    shutil.copy(Path(saved("resnet")) / "config.json", bare)
    settings = {"method": method, "backbone": str(bare)}
    message = f"'{method}' needs a pretrained ViT.*is a 'resnet' model. These .* fit it: frozen"
    with pytest.raises(TpprError, match=message):
        tppr.learn(tmp_path / "model", tmp_path / "absent", settings=settings)
    with pytest.raises(TpprError, match=message):
        tppr.run(out=tmp_path / "run", settings=settings | {"data": str(tmp_path / "absent")})


def test_a_text_model_is_no_image_encoder(tiny_text_encoder):
    with pytest.raises(TpprError, match="no image encoder"):
        load(tiny_text_encoder)


def test_the_head_can_be_swapped(tiny_settings, tmp_path):
    settings = tiny_settings | {"method": "lander", "model.head": "linear", "tasks": 1}
    assert tppr.run(out=tmp_path, settings=settings).final_accuracy > 50
    head = read_part(tmp_path / "model", read_card(tmp_path / "model"), "classifier")
    assert not head["unit"]
    assert head["bias"].all()


def test_a_lesson_on_the_fused_vit_never_imports_transformers(tiny_dinov2, tmp_path):
    script = (
        "import sys, tppr; model, site, backbone = sys.argv[1:]; "
        "tppr.learn(model, site, settings={'backbone': backbone, 'image_size': 8}); "
        "tppr.predict(model, site); sys.exit('transformers' in sys.modules)"
    )
    site = write_classes(tmp_path / "site", {"red": 2, "blue": 2})
    subprocess.run(
        [sys.executable, "-c", script, tmp_path / "model", site, tiny_dinov2], check=True
    )
