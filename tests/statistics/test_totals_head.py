"""The head that tunes itself from statistics, on made-up features."""

import pytest
import torch
import torch.nn.functional as F
from clouds import EVERYTHING, clouds, fit, logits
from hypothesis import given, settings
from hypothesis import strategies as st

from tppr.statistics.calibration import calibration_error
from tppr.statistics.gcv import gcv_error
from tppr.statistics.standardised import Standardised
from tppr.statistics.sums import Statistics
from tppr.statistics.tridiagonal import Tridiagonal
from tppr.statistics.tuned_discriminant import tuned_discriminant

SEEDED = settings(max_examples=25, deadline=None, derandomize=True, database=None)
# Counts and widths at which the basis comes from eigenvectors, a sketch, and reflections.
SHAPES = [([4, 9, 40], 30), ([4, 9, 20], 120), ([40, 70, 100], 520), ([100, 200, 300], 520)]


def on_the_step(counts, width, **options):
    """Features that summing does not round, so that both sides of a comparison see the same."""
    features, labels = clouds(counts, width, **options)
    return (features * 2**15).trunc() / 2**15, labels


def assert_gcv_is_that_of_the_features(counts, width, penalty):
    features, labels = on_the_step(counts, width)
    statistics, images = Statistics.of(features, labels, len(counts)), len(labels)
    scatter = Tridiagonal(statistics.scatter(), images - 1)
    sums = scatter.into_basis(statistics.class_sums - statistics.counts[:, None] * statistics.mean)

    centred, targets = features.double() - features.double().mean(0), F.one_hot(labels).double()
    damped = centred.T @ centred + penalty * torch.eye(width).double()
    hat = centred @ torch.linalg.solve(damped, centred.T) + 1 / images
    expected = (targets - hat @ targets).square().sum() / images / (1 - hat.trace() / images) ** 2

    found = gcv_error(scatter, sums, statistics.counts, int(statistics.images), penalty)
    assert found == pytest.approx(float(expected), rel=1e-6)


@SEEDED
@given(
    counts=st.lists(st.integers(1, 12), min_size=2, max_size=5),
    width=st.sampled_from([1, 3, 20, 150]),
    penalty=st.floats(0.01, 10),
)
def test_gcv_from_few_images_equals_gcv_from_their_features(counts, width, penalty):
    assert_gcv_is_that_of_the_features(counts, width, penalty)


@pytest.mark.parametrize(("counts", "width"), SHAPES)
def test_gcv_is_the_same_in_every_basis(counts, width):
    assert_gcv_is_that_of_the_features(counts, width, 0.05)


@pytest.mark.parametrize(("counts", "width"), SHAPES)
def test_logits_are_those_of_a_discriminant_fitted_to_the_features(counts, width, monkeypatch):
    monkeypatch.setattr("tppr.statistics.tuned_discriminant._ROOM_FOR_RARE", 0)  # tested below
    features, labels = on_the_step(counts, width, spread=5.0)
    head = fit(features, labels)
    variance, mean = torch.var_mean(features.double(), 0, correction=0)
    deviation = (variance + variance.mean() / len(labels)).sqrt()
    standard = (features - mean) / deviation
    means = torch.stack([standard[labels == label].mean(0) for label in range(3)])
    within = (standard - means[labels]).T @ (standard - means[labels])
    precision = torch.linalg.inv(within + head.penalty * torch.eye(width))
    fitted = (precision @ within).trace()
    mean_errors, centre = fitted / (len(labels) - 3 - fitted) / labels.bincount(), means.mean(0)
    lengths = ((means - centre) @ precision * (means - centre)).sum(1)
    usual = ((lengths - mean_errors)[labels]).mean()
    mean_errors = (lengths - usual).clamp(0.7 * mean_errors, mean_errors)
    real = (lengths - mean_errors).clamp(min=lengths / 10)
    stretch = (real.mean() / real) ** (3 / 13 / 2)
    new, _ = clouds([100] * 3, width, spread=5.0, seed=1)
    offsets = ((new - mean) / deviation - centre)[:, None] - stretch[:, None] * (means - centre)
    distances = (offsets @ precision * offsets).sum(2) - stretch**2 * mean_errors

    # Up to the temperature, and to what all classes of an image share.
    found, expected = (
        rows - rows.mean(1, keepdim=True) for rows in (logits(head, new), -distances)
    )
    torch.testing.assert_close(
        found / found.std(), expected.float() / expected.std(), atol=1e-3, rtol=0
    )


@pytest.mark.parametrize(("telling", "chosen"), [("last", 0), ("first", 1)])
def test_columns_are_read_only_if_they_help(telling, chosen):
    signal, labels = clouds([15] * 4, 20, spread=1.0)
    noise, _ = clouds([60], 20, seed=1)
    features = F.normalize(torch.cat([noise, signal] if telling == "last" else [signal, noise], 1))
    candidates = [slice(20, None), slice(0, None)]

    head = fit(features, labels, candidates)

    assert head.columns == candidates[chosen]
    assert bool(head.weight[:, :20].any()) == (telling == "first")


def test_rare_classes_are_recalled_nearly_as_in_a_balanced_fit():
    new, truth = clouds([300] * 4, 200, spread=3.0, seed=100)

    def recalls(counts):
        """Over twelve draws, since one draw of four images moves a recall by 8 points."""
        heads = (fit(*clouds(counts, 200, spread=3.0, seed=seed)) for seed in range(12))
        right = torch.stack([logits(head, new).argmax(1) == truth for head in heads]).float()
        return right[:, truth < 2].mean(), right[:, truth >= 2].mean()

    (common, rare), (_, balanced) = recalls([400, 400, 4, 4]), recalls([4] * 4)
    assert common > 0.99
    assert rare > max(0.78, balanced - 0.045)


def test_a_rare_class_that_spreads_wider_than_the_common_one_gets_room(monkeypatch):
    def wide_and_rare(counts, seed):
        spread = torch.tensor([1.0, 2.0]).repeat_interleave(torch.tensor(counts))[:, None]
        return clouds(counts, 16, spread=spread, seed=seed)

    def recalls():
        right = logits(fit(*wide_and_rare([1000, 10], seed=0)), new).argmax(1) == truth
        return right.view(2, -1).float().mean(1)

    new, truth = wide_and_rare([500, 500], seed=1)
    common, rare = recalls()
    monkeypatch.setattr("tppr.statistics.tuned_discriminant._ROOM_FOR_RARE", 0)
    assert common > 0.99
    assert rare > 0.99 > 0.95 > recalls()[1]


@pytest.mark.parametrize(("per_class", "accuracy"), [(10, 0.83), (100, 0.87)])
def test_scores_are_calibrated_where_some_images_are_far_harder_than_others(per_class, accuracy):
    def uneven(count, seed):
        hardness = torch.randn(10 * count, 1, generator=torch.Generator().manual_seed(seed + 7))
        return clouds([count] * 10, 100, spread=2 * (0.8 * hardness).exp(), seed=seed)

    new, truth = uneven(200, seed=1)
    scores, found = logits(fit(*uneven(per_class, seed=0)), new).softmax(1).max(1)

    assert float((found == truth).float().mean()) == pytest.approx(accuracy, abs=0.01)
    # Half or twice the temperature gives 0.06 to 0.3.
    assert calibration_error(scores, found == truth) < 0.045


@pytest.mark.parametrize(("width", "draws"), [(120, 30), (600, 1)])
def test_images_taken_out_with_other_features_do_not_mislead_the_choices(width, draws):
    """Of 40 images the choices vary by chance, so those are drawn many times."""
    candidates, losses = [slice(width // 4), slice(width)], []
    new, truth = clouds([200] * 4, width, spread=4.0, seed=100)
    for seed in range(draws):
        features, labels = clouds([width // 3] * 4, width, spread=4.0, seed=seed)
        gone = torch.arange(len(labels)) % 4 > 0
        noise = torch.randn(features[gone].shape, generator=torch.Generator().manual_seed(500))
        other = F.normalize(features[gone] + 0.1 * features.std(0) * noise)
        left = Statistics.of(features, labels, 4) - Statistics.of(other, labels[gone], 4)
        exact = fit(features[~gone], labels[~gone], candidates)
        inexact = tuned_discriminant(Standardised(left), candidates)
        right = [(logits(head, new).argmax(1) == truth).float().mean() for head in (exact, inexact)]
        losses.append(right[0] - right[1])

    # Taking the negative eigenvalues for zero costs 0.3.
    assert sum(losses) / draws < 0.05


def test_one_class_is_certain_and_a_class_without_images_is_never_chosen():
    features, labels = clouds([3], 8)
    head = tuned_discriminant(Standardised(Statistics.of(features, labels + 1, 3)), EVERYTHING)
    assert logits(head, features).softmax(1).tolist() == [[0, 1, 0]] * 3


@pytest.mark.parametrize("classes", [2, 5])
def test_one_image_a_class_is_enough(classes):
    features, labels = clouds([1] * classes, 50, spread=0.3)
    new, truth = clouds([10] * classes, 50, spread=0.3, seed=1)
    assert torch.equal(logits(fit(features, labels), new).argmax(1), truth)


def test_copies_of_one_image_a_class_are_told_apart():
    features, labels = clouds([1] * 3, 50)
    head = fit(features.repeat(5, 1), labels.repeat(5))
    assert torch.equal(logits(head, features).argmax(1), labels)


def test_classes_of_identical_images_get_equal_scores():
    features, _ = clouds([1], 50)
    head = fit(features.repeat(7, 1), torch.tensor([0, 0, 0, 0, 1, 1, 2]))
    scores = logits(head, features).softmax(1)
    torch.testing.assert_close(scores, torch.full((1, 3), 1 / 3), atol=1e-3, rtol=0)
