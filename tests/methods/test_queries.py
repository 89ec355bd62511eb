"""The mathematics of `tppr`'s recipe `queries`."""

from dataclasses import replace

import pytest
import torch
from helpers import Federation, same_tensors, stream
from hypothesis import given
from hypothesis import strategies as st

import tppr
from tppr.methods.ingredients.summing import COUNT
from tppr.methods.queries.records import CountQueried
from tppr.methods.queries.server import damping
from tppr.methods.queries.site import evenly_by_class
from tppr.nn.encoders.queries import Patches, new_queries
from tppr.statistics.sums import unpack

QUERIES = {"method": "tppr", "recipe": "queries", "image_size": 8}


@pytest.fixture
def federation(backbone, tiny_settings):
    return lambda **changes: Federation(backbone, tiny_settings | QUERIES, **changes)


@given(st.integers(0, 99), st.sampled_from([6, 32, 192]))
def test_each_prompt_gathers_its_channels_by_its_own_attention(seed, channels):
    tokens = torch.randn(2, 5, channels, generator=stream(seed)).double() * 3 + 1
    queries = torch.randn(new_queries(channels).shape, generator=stream(seed)).double() / 4
    standard = (tokens - tokens.mean(1, keepdim=True)) / tokens.std(1, correction=0, keepdim=True)
    lengths = standard.norm(dim=2)
    oddness = (lengths - lengths.mean(1, keepdim=True)) / lengths.std(1, correction=0, keepdim=True)
    expected = [
        ((standard @ query + oddness).softmax(1)[..., None] * own).sum(1)
        for query, own in zip(queries.T, tokens.chunk(len(queries.T), dim=2), strict=True)
    ]
    gathered = Patches.of(tokens).gathered(queries)
    torch.testing.assert_close(gathered, torch.cat(expected, dim=1), atol=1e-3, rtol=0)


@pytest.mark.parametrize("patches", [1, 4])
def test_a_picture_of_one_colour_gives_its_only_token(patches):
    token = torch.randn(1, 1, 32, generator=stream())
    gathered = Patches.of(token.expand(-1, patches, -1)).gathered(torch.ones(32, 2))
    torch.testing.assert_close(gathered, token[0])


def test_damping_spares_only_the_directions_that_earlier_patches_lack():
    axes = torch.linalg.qr(torch.randn(3, 3, generator=stream()).double()).Q
    correlation = axes @ torch.tensor([2.7, 0.3, 0]).double().diag() @ axes.T
    shares = axes.T @ damping(correlation, softness=0.3).double() @ axes
    torch.testing.assert_close(shares.float(), torch.tensor([0.1, 0.5, 1]).diag())


def test_projection_keeps_earlier_images_features_where_they_were_summed(federation):
    def drift(softness):
        trial = federation(**{"queries.softness": softness})
        first, second, _ = (positions[-1].state for positions in trial.learn())
        images = torch.cat([shard.data.images for shard in trial.shards(trial.tasks[0])])
        before, after = (
            trial.statistics_model.under(state.queries).read(images)[0] for state in (first, second)
        )
        assert not same_tensors(first.queries, second.queries)
        return (after - before).norm()

    assert drift(0.3) < drift(1e6) / 2


def test_training_lowers_the_loss(federation):
    for positions in federation(rounds=6).learn():
        losses = [position.notes["loss"] for position in positions if "loss" in position.notes]
        assert len(losses) == 6
        assert losses[-1] < losses[0] / 2


def test_the_first_columns_are_the_default_s_whatever_the_prompts(federation):
    ours = federation().learn()[-1][-1].state.statistics
    plain = federation(method="totals").learn()[-1][-1].state.statistics
    width = plain.width
    assert ours.width > width
    close = {"atol": 5e-3, "rtol": 0}
    torch.testing.assert_close(2**0.5 * ours.class_sums[:, :width], plain.class_sums, **close)
    moment = 2 * unpack(ours.second_moment)[:width, :width]
    torch.testing.assert_close(moment, unpack(plain.second_moment), **close)


@pytest.mark.parametrize("site_images", [3, 500])
def test_a_site_sums_all_of_its_images_however_few_it_trains_on(federation, site_images):
    trial = federation(**{"queries.site_images": site_images, "clients": 1})
    opened, *_, closed = trial.learn()[0]
    task, queries = trial.tasks[0], closed.state.queries
    (shard,) = trial.shards(task)
    site = trial.make_site(task, opened.briefing)
    (sent,) = site.answers()[COUNT](0, CountQueried(queries), [replace(shard)])
    exact = trial.statistics_model.under(queries).summed([shard.data], task.classes).statistics
    assert sent.counts.tolist() == exact.counts.tolist()
    torch.testing.assert_close(sent.class_sums, exact.class_sums, atol=2e-3, rtol=0)


@given(st.lists(st.integers(0, 4), min_size=1, max_size=30), st.integers(0, 99))
def test_a_sample_takes_every_class_before_it_repeats_one(labels, seed):
    order = evenly_by_class(torch.tensor(labels), stream(seed)).tolist()
    assert sorted(order) == list(range(len(labels)))
    assert {labels[row] for row in order[: len(set(labels))]} == set(labels)


def test_a_run_s_model_goes_on_in_a_lesson_and_no_patch_is_cached(
    tiny_settings, colour_folder, tmp_path, monkeypatch
):
    monkeypatch.setenv("TPPR_CACHE", str(tmp_path / "cache"))
    results = tppr.run(out=tmp_path / "run", settings=tiny_settings | QUERIES | {"classes": 3})
    assert (results.recipe, results.final_accuracy) == ("queries", 100)
    assert not (tmp_path / "cache").exists()
    tppr.learn(tmp_path / "run/model", colour_folder)
    assert tppr.evaluate(tmp_path / "run/model", colour_folder).accuracy == 100
