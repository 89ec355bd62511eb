"""The fast paths: several threads, bf16, and what a GPU needs that can be checked without one."""

import copy

import pytest
import torch
from helpers import Federation, stream
from test_vit import assert_equal_up_to_rounding, features_and_gradients

import tppr
from tppr.config.resolving import Setup, resolve
from tppr.federated.roles import Common
from tppr.federated.task import Shard
from tppr.methods import all_methods
from tppr.model.assembly import fitting_encoder
from tppr.nn.encoders import vit
from tppr.nn.encoders.vit import PromptedViT
from tppr.nn.encoders.vit_checkpoint import read_pretrained

ACCELERATOR = torch.accelerator.current_accelerator(check_available=True)
needs_accelerator = pytest.mark.skipif(ACCELERATOR is None, reason="needs a GPU")


@pytest.fixture
def inputs_and_prompts():
    return torch.randn(90, 3, 8, 8, generator=stream()), torch.randn(
        3, 3, 2, 32, generator=stream()
    )


def three_sites(backbone):
    return lambda inputs, prompts: backbone(inputs, prompts, [50, 1, 39])


@pytest.mark.parametrize("threads", [2, 3])
def test_parts_on_threads_equal_one_pass(backbone, inputs_and_prompts, threads, monkeypatch):
    expected = features_and_gradients(three_sites(backbone), *inputs_and_prompts)
    run_in_parts, parts_seen = vit.run_in_parts, []

    def watched(jobs, parts, shared):
        parts_seen.append(len(parts))
        return run_in_parts(jobs, parts, shared)

    monkeypatch.setattr(vit, "run_in_parts", watched)
    torch.set_num_threads(threads)
    try:
        found = features_and_gradients(three_sites(backbone), *inputs_and_prompts)
        without_gradients = three_sites(backbone)(*inputs_and_prompts)
        assert torch.get_num_threads() == threads
    finally:
        torch.set_num_threads(1)
    assert parts_seen == [threads] * 2
    assert_equal_up_to_rounding([*found, without_gradients], [*expected, expected[0]])


@pytest.mark.parametrize("device", ["cpu", pytest.param(ACCELERATOR, marks=needs_accelerator)])
def test_bf16_stays_close_and_hands_back_fp32(backbone, tiny_dinov2, inputs_and_prompts, device):
    halved = PromptedViT(read_pretrained(tiny_dinov2), 8, torch.bfloat16).to(device)
    found = features_and_gradients(three_sites(halved), *(t.to(device) for t in inputs_and_prompts))
    expected = features_and_gradients(three_sites(backbone), *inputs_and_prompts)
    assert {tensor.dtype for tensor in found} == {torch.float32}
    assert not torch.equal(found[0].cpu(), expected[0])
    assert_equal_up_to_rounding(found, expected, tolerance=0.05)


@pytest.mark.parametrize("device", ["cpu", pytest.param("auto", marks=needs_accelerator)])
def test_a_whole_run_learns_in_bf16(tiny_settings, tmp_path, device):
    settings = tiny_settings | {"precision": "bf16", "device": device}
    assert tppr.run(out=tmp_path, settings=settings).final_accuracy > 60


@pytest.mark.parametrize(
    ("method", "expected"), [("frozen", torch.float32), ("moments", torch.bfloat16)]
)
def test_a_gpu_chooses_bf16_only_for_training(tiny_dinov2, monkeypatch, method, expected):
    """Else a model that was taught in fp32 could not forget there."""
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **_: True)
    monkeypatch.setattr(PromptedViT, "to", lambda encoder, _: encoder)
    config = resolve(Setup, flags={"method": method, "backbone": tiny_dinov2, "image_size": 8})
    assert fitting_encoder(config, torch.device("cuda")).dtype == expected


@pytest.mark.parametrize("method", ["finetune", "lander", "tppr", "lwf", "target", "mfcl"])
def test_a_round_never_reads_a_value_back_from_the_device(backbone, tiny_settings, method):
    """Meta tensors have no values: reading one fails, as does mixing them with the CPU's."""
    meta = torch.device("meta")
    federation = Federation(backbone, tiny_settings, method=method, tasks=2)
    task, opened = federation.tasks[1], federation.learn()[1][0]
    common = Common(copy.deepcopy(backbone).to(meta), seed=0)
    site = all_methods()[method].site(
        federation.config.method, common, task, opened.briefing.to(meta)
    )
    shards = [Shard(shard.site, shard.data.to(meta)) for shard in federation.shards(task)]
    request = federation.server.request(opened.state, task, 0).to(meta)
    assert [reply.loss.device for reply in site.respond(0, request, shards)] == [meta] * 3
