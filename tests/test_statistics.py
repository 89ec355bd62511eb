import pytest
import torch
from helpers import Federation, same_tensors, stream
from hypothesis import given
from hypothesis import strategies as st
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from torch.testing import assert_close

import tppr
from tppr import TpprError
from tppr.models.statistics import Sums, carry, discriminant

seeds = st.integers(0, 999)


def sample(count, seed, width=5, classes=3):
    labels = torch.arange(count) % classes
    return torch.randn(count, width, generator=stream(seed)).double() + labels[:, None], labels


def test_without_shrinkage_the_head_is_the_textbook_discriminant():
    features, labels = sample(300, 0)
    weight, bias = discriminant(Sums.of(features, labels, 3), prior_images=1e-9)
    reference = LinearDiscriminantAnalysis(solver="lsqr").fit(features, labels)
    ours = (features.float() @ weight.T + bias).softmax(1)
    assert_close(ours, torch.tensor(reference.predict_proba(features)).float(), atol=5e-3, rtol=0)


@pytest.mark.parametrize("random_features", [0, 48])
@pytest.mark.parametrize(("tasks", "clients", "beta"), [(3, 4, 0.5), (6, 50, 0.01), (2, 7, "iid")])
def test_frozen_is_the_pooled_fit(backbone, tiny_settings, random_features, tasks, clients, beta):
    base = tiny_settings | {"method": "frozen", "frozen.random_features": random_features}
    pooled = Federation(backbone, base, tasks=1, clients=1).classifier()
    spread = Federation(backbone, base, tasks=tasks, clients=clients, beta=beta).classifier()
    assert pooled.weight.shape == (6, random_features or 32)
    assert_close(spread.to_tensors(), pooled.to_tensors(), atol=2e-3, rtol=1e-4)


@given(seeds)
def test_a_returning_class_adds_to_its_sums(seed):
    features, labels = sample(30, seed)
    first = (labels < 2) & (torch.arange(30) < 15)
    added = Sums.of(features[first], labels[first], 2) + Sums.of(
        features[~first], labels[~first], 3
    )
    assert_close(added.to_tensors(), Sums.of(features, labels, 3).to_tensors())


def test_without_rounds_moments_is_frozen(backbone, tiny_settings):
    moments = Federation(backbone, tiny_settings, method="moments", rounds=0).classifier()
    frozen = Federation(backbone, tiny_settings, method="frozen").classifier()
    assert same_tensors(moments.to_tensors(), frozen.to_tensors())


@given(seeds)
def test_sums_carried_across_an_affine_drift_equal_a_recount(seed):
    (old, old_labels), (current, labels) = sample(20, seed), sample(40, seed + 1)
    linear = torch.randn(5, 5, generator=stream(seed)).double()
    moved = current @ linear + 2
    before, after = Sums.of(current, labels, 3), Sums.of(moved, labels, 3)
    carried = carry(Sums.of(old, old_labels, 3), before, after, current.T @ moved, ridge=1e-10)
    assert_close(carried.to_tensors(), Sums.of(old @ linear + 2, old_labels, 3).to_tensors())


@pytest.mark.parametrize("rows", [[0], [0, 1, 2], [0, 0, 0, 1, 1]])
def test_few_or_repeated_images_give_a_finite_head_that_knows_them(rows):
    features, labels = sample(3, 0, width=40)
    sums = Sums.of(features[rows], labels[rows], 3)
    weight, bias = discriminant(carry(sums, sums, sums, features[rows].T @ features[rows], 1.0), 40)
    logits = features[rows].float() @ weight.T + bias
    assert logits.isfinite().all()
    assert torch.equal(logits.argmax(1), labels[rows])


def test_moments_trains_its_prompts_in_every_task_and_counts_each_image_once(
    backbone, tiny_settings
):
    for index, (opened, *_, closed) in enumerate(
        Federation(backbone, tiny_settings, method="moments").learn()
    ):
        assert not torch.equal(opened.state.prompts, closed.state.prompts)
        assert closed.state.sums.counts.tolist() == [12] * 2 * (index + 1)


def test_a_site_withholds_its_rare_classes_and_is_told(tiny_settings, tmp_path, caplog):
    settings = tiny_settings | {"method": "frozen", "min_count": 4}
    results = tppr.run(out=tmp_path / "a", settings=settings)
    shared = {count for task in results.tasks for site in task.site_images for count in site}
    assert min(shared - {0}) >= 4
    assert "withholds its classes of under 4 images" in caplog.text
    with pytest.raises(TpprError, match="No site had anything to share"):
        tppr.run(out=tmp_path / "b", settings=settings | {"min_count": 99})
