"""Tiny real models and image sets, made on the spot so that the tests need no download."""

import os
import string
import sys
from pathlib import Path
from typing import NamedTuple

import diffusers
import pytest
import torch
import transformers
from diffusers.pipelines.latent_diffusion import pipeline_latent_diffusion as ldm
from helpers import COLOURS, write_classes
from hypothesis import settings

import tppr
from tppr.cli import main
from tppr.config import lessons
from tppr.experiments import comparing, running
from tppr.experiments.reports import writing
from tppr.nn.encoders import kinds
from tppr.nn.encoders.vit import PromptedViT
from tppr.nn.encoders.vit_checkpoint import read_pretrained

os.environ["HF_HUB_DISABLE_TELEMETRY"] = os.environ["ORT_DISABLE_TELEMETRY"] = "1"
torch.set_num_threads(1)
settings.register_profile("quick", max_examples=25, derandomize=True, deadline=None, database=None)
settings.load_profile("quick")

SHAPE = {"hidden_size": 32, "num_hidden_layers": 3, "num_attention_heads": 4}


def pytest_addoption(parser):
    parser.addoption("--device", default="cpu", help="where whole runs and lessons train")


def save_randomised(model, folder):
    """Fresh models have zero biases and unit gains, which would hide a wrong folding of them."""
    stream = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            noise = torch.randn(parameter.shape, generator=stream)
            is_gain = "lambda" in name or ("norm" in name.lower() and name.endswith("weight"))
            parameter.copy_(0.15 * noise + is_gain)
    model.save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TPPR_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session", autouse=True)
def _no_pages():
    """A page takes longer than a tiny run, so only tests that ask for `with_pages` draw one."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(running, "add_page", lambda _: None)
        patch.setattr(comparing, "add_page", lambda _: None)
        patch.setattr(comparing, "add_comparison_page", lambda *_: None)
        yield


@pytest.fixture
def with_pages(monkeypatch):
    monkeypatch.setattr(running, "add_page", writing.add_page)
    monkeypatch.setattr(comparing, "add_page", writing.add_page)
    monkeypatch.setattr(comparing, "add_comparison_page", writing.add_comparison_page)


@pytest.fixture(scope="session")
def tiny_dinov2(tmp_path_factory):
    config = transformers.Dinov2Config(**SHAPE, patch_size=4, image_size=16)
    return save_randomised(transformers.Dinov2Model(config), tmp_path_factory.mktemp("dinov2"))


@pytest.fixture
def hub_is_tiny(monkeypatch, tiny_dinov2):
    """Any name with an owner counts as a ViT, so that settings resolve without a download."""
    for module, name in (kinds, "kind_of"), (lessons, "has_int8"), (lessons, "own_image_size"):
        real = getattr(module, name)
        monkeypatch.setattr(
            module, name, lambda asked, real=real: real(tiny_dinov2 if "/" in asked else asked)
        )


@pytest.fixture(scope="session")
def tiny_vit(tmp_path_factory):
    config = transformers.ViTConfig(**SHAPE, intermediate_size=48, patch_size=4, image_size=16)
    model = transformers.ViTForImageClassification(config)
    return save_randomised(model, tmp_path_factory.mktemp("vit"))


@pytest.fixture(scope="session")
def letter_tokenizer():
    letters = string.ascii_lowercase + string.digits
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *letters, *(f"##{c}" for c in letters)]
    words.append("*")
    return transformers.BertTokenizer(vocab={word: index for index, word in enumerate(words)})


@pytest.fixture(scope="session")
def tiny_text_encoder(tmp_path_factory, letter_tokenizer):
    folder = tmp_path_factory.mktemp("text")
    letter_tokenizer.save_pretrained(folder)
    config = transformers.BertConfig(**SHAPE, intermediate_size=16, vocab_size=80)
    return save_randomised(transformers.BertModel(config), folder)


@pytest.fixture(scope="session")
def tiny_diffusion(tmp_path_factory, letter_tokenizer):
    """Random, so its images mean nothing."""
    folder = tmp_path_factory.mktemp("diffusion")
    narrow = {"norm_num_groups": 2, "layers_per_block": 1}
    text = {"encoder_layers": 1, "encoder_ffn_dim": 8, "encoder_attention_heads": 2, "head_dim": 4}
    parts = {
        "bert": ldm.LDMBertModel(ldm.LDMBertConfig(80, 24, **text, d_model=8)),
        "unet": diffusers.UNet2DConditionModel(
            sample_size=4,
            down_block_types=["DownBlock2D"],
            up_block_types=["UpBlock2D"],
            block_out_channels=[8],
            cross_attention_dim=8,
            attention_head_dim=2,
            **narrow,
        ),
        "vqvae": diffusers.AutoencoderKL(
            down_block_types=["DownEncoderBlock2D"] * 2,
            up_block_types=["UpDecoderBlock2D"] * 2,
            block_out_channels=[4, 4],
            **narrow,
        ),
    }
    pipeline = diffusers.LDMTextToImagePipeline(
        **parts, tokenizer=letter_tokenizer, scheduler=diffusers.DDIMScheduler()
    )
    pipeline.save_pretrained(folder)
    for name, part in parts.items():
        save_randomised(part, folder / name)
    return str(folder)


@pytest.fixture(scope="session")
def backbone(tiny_dinov2):
    return PromptedViT(read_pretrained(tiny_dinov2), 8)


@pytest.fixture(scope="session")
def colour_folder(tmp_path_factory):
    return write_classes(tmp_path_factory.mktemp("colours"), dict.fromkeys(COLOURS, 15))


@pytest.fixture(scope="session")
def tiny_settings(pytestconfig, tiny_dinov2, tiny_text_encoder, tiny_diffusion, colour_folder):
    """A whole run in about a second."""
    return {
        "data": str(colour_folder),
        "backbone": tiny_dinov2,
        "image_size": 8,
        "device": pytestconfig.getoption("device"),
        "tasks": 3,
        "clients": 3,
        "rounds": 3,
        "model.prompts": 2,
        "model.probe_images": 64,
        "train.batch": 4,
        "train.augment.crop_padding": 1,
        "text.encoder": tiny_text_encoder,
        "lander.replay_batch": 4,
        "synthesis.side": 8,
        "synthesis.channels": 4,
        "synthesis.batch": 8,
        "synthesis.rounds": 2,
        "synthesis.steps": 3,
        "synthesis.adversarial_after": 1,
        "synthesis.student_steps": 2,
        "synthesis.augment.crop_padding": 1,
        "tppr.first_block": 1,
        "mfcl.generator_steps": 3,
        "hgp.epochs": 1,
        "hgp.samples": 32,
        "stsa.random_features": 48,
        "stsa.ridge": 100,
        "dddr.model": tiny_diffusion,
        "dddr.inversion_rounds": 1,
        "dddr.inversion_steps": 1,
        "dddr.images_per_class": 3,
        "dddr.current_per_class": 1,
        "dddr.sampling_steps": 2,
        "dddr.contrast_width": 8,
    }


@pytest.fixture(scope="session")
def learn_settings(tiny_settings):
    of_runs = "data", "tasks", "clients"
    return {"method": "moments"} | {k: v for k, v in tiny_settings.items() if k not in of_runs}


@pytest.fixture(scope="session")
def tiny(pytestconfig, tiny_dinov2):
    """The default method on a tiny encoder."""
    return {"backbone": tiny_dinov2, "image_size": 8, "device": pytestconfig.getoption("device")}


@pytest.fixture(scope="session")
def fine(tiny):
    """With 8 × 8 patches, to see the marks of `parts`."""
    return tiny | {"image_size": 32}


@pytest.fixture(scope="session")
def default_model(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("default")
    site = write_classes(folder / "site", {"red": 12, "green": 12, "blue": 12})
    tppr.learn(folder / "model", site, settings=tiny)
    return folder / "model"


@pytest.fixture(scope="session")
def taught_model(learn_settings, tmp_path_factory):
    folder = tmp_path_factory.mktemp("taught")
    site = write_classes(folder / "site", {"red": 10, "green": 10, "blue": 10})
    tppr.learn(folder / "model", site, settings=learn_settings)
    return folder / "model"


@pytest.fixture(scope="session")
def shared_data():
    folder = Path(__file__).parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("the real image sets are not beside this checkout, in ../shared/data")
    return folder


class Outcome(NamedTuple):
    code: int
    out: str
    err: str


@pytest.fixture
def tppr_command(capsys, monkeypatch):
    """Run the command line in this process."""

    def call(*arguments):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["tppr", *map(str, arguments)])
        with pytest.raises(SystemExit) as ending:
            main()
        return Outcome(ending.value.code, *capsys.readouterr())

    return call
