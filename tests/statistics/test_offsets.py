"""The default head at sites whose features differ, and at sites whose features do not."""

import pytest
import torch
import torch.nn.functional as F
from clouds import EVERYTHING, logits
from helpers import same_tensors, stream
from hypothesis import given, settings
from hypothesis import strategies as st

from tppr.federated.cells import UNLABELLED, Cells
from tppr.statistics.standardised import Standardised
from tppr.statistics.sums import Statistics
from tppr.statistics.tuned_discriminant import tuned_discriminant

WIDTH = 200
CENTRES = 0.35 * torch.randn(8, WIDTH, generator=stream(1))
LOOKS = torch.randn(3, WIDTH, generator=stream(2))
# Each class also looks a little different at each site.
QUIRKS = 0.25 * torch.randn(3, 8, WIDTH, generator=stream(3))


def drawn(counts, shift, seed=0):
    """`counts` has a row for each site, and a column for each class."""
    counts = torch.tensor(counts)
    cells = torch.arange(counts.numel()).repeat_interleave(counts.flatten())
    sites, labels = cells // counts.shape[1], cells % counts.shape[1]
    noise = torch.randn(len(cells), WIDTH, generator=stream(seed))
    looks = LOOKS[sites] + QUIRKS[sites, labels]
    return F.normalize(3 + CENTRES[labels] + shift * looks + noise), labels, sites


def cells_of(features, labels, sites):
    return Cells.of(sites, labels, Statistics.of(features, torch.arange(len(labels)), len(labels)))


def heads(features, labels, sites):
    """Without and with the sites."""
    classes, has_label = int(labels.max()) + 1, labels != UNLABELLED
    statistics = Statistics.of(features[has_label], labels[has_label], classes)
    contrasts = cells_of(features, labels, sites).contrasts(classes, classes)
    return [
        tuned_discriminant(Standardised(statistics, known), EVERYTHING)
        for known in (None, contrasts)
    ]


def recall(head, counts, shift):
    features, labels, _ = drawn(counts, shift, seed=9)
    return float((logits(head, features).argmax(1) == labels).double().mean())


def own_classes(shift, counts=((40,) * 4,) * 2):
    """Each of two sites labels two classes, and leaves its other images unlabelled."""
    features, labels, sites = drawn(counts, shift)
    return features, labels.where(labels // 2 == sites, UNLABELLED), sites


def test_a_class_that_one_site_taught_is_recognised_at_the_others():
    plain, aware = heads(*drawn([[40, 40, 40, 40], [40, 40, 40, 0], [40, 40, 40, 0]], shift=1.5))
    elsewhere, others = [[0] * 4, [0, 0, 0, 100], [0, 0, 0, 100]], [[50, 50, 50, 0]] * 3
    assert recall(plain, elsewhere, 1.5) < 0.6 < 0.9 < recall(aware, elsewhere, 1.5)
    assert recall(aware, others, 1.5) > 0.75


def test_unlabelled_images_part_sites_from_classes_that_they_do_not_share():
    plain, aware = heads(*own_classes(shift=1))
    others, own = [[0, 0, 50, 50], [50, 50, 0, 0]], [[50, 50, 0, 0], [0, 0, 50, 50]]
    assert recall(plain, others, 1) < 0.05
    assert recall(aware, others, 1) > 0.6
    assert recall(aware, own, 1) > 0.9


@settings(max_examples=25, deadline=None, derandomize=True)
@given(
    st.lists(
        st.lists(st.sampled_from([0, 1, 3, 40]), min_size=4, max_size=4), min_size=2, max_size=2
    )
)
def test_sites_that_differ_only_in_their_mix_get_the_plain_labels(counts):
    plain, aware = heads(*drawn([*counts, [5] * 4], shift=0))
    new, _, _ = drawn([[100] * 4], shift=0, seed=9)
    assert (logits(plain, new).argmax(1) == logits(aware, new).argmax(1)).double().mean() > 0.99


@pytest.mark.parametrize(
    "unlabelled",
    [
        [[60, 60, 0, 0], [0, 0, 60, 60]],
        [[0, 0, 60, 60], [60, 60, 0, 0]],
        [[30, 30, 0, 0, 60, 0], [0, 0, 30, 30, 0, 60]],
    ],
    ids=["own classes", "the others'", "untaught classes"],
)
def test_no_mix_of_unlabelled_images_passes_for_an_offset(unlabelled):
    features, labels, sites = drawn([[40, 40, 0, 0], [0, 0, 40, 40]], shift=0)
    more, _, their_sites = drawn(unlabelled, shift=0, seed=5)
    labels = F.pad(labels, (0, len(more)), value=UNLABELLED)
    plain, aware = heads(torch.cat([features, more]), labels, torch.cat([sites, their_sites]))
    assert torch.equal(plain.weight, aware.weight)


def test_the_order_of_the_classes_does_not_choose_the_correction():
    features, labels, sites = drawn([[30] * 6] * 3, shift=1)
    order, is_own = torch.tensor([4, 0, 3, 5, 1, 2]), labels // 2 == sites
    (plain, one), (_, other) = (
        heads(features, named.where(is_own, UNLABELLED), sites) for named in (labels, order[labels])
    )
    assert not torch.allclose(plain.weight, one.weight, atol=1)
    torch.testing.assert_close(other.weight[order], one.weight, atol=0.01, rtol=0.001)


def test_merging_classes_in_the_total_equals_merging_them_at_the_sites():
    cells, merged = (
        cells_of(*own_classes(shift=1, counts=[[7, 3, 2, 9], [1, 4, 6, 5]])),
        [0, 1, 0, 2],
    )
    has_label = cells.labels != UNLABELLED
    labels = torch.tensor(merged)[cells.labels * has_label].where(has_label, UNLABELLED)
    at_sites = cells.relabelled(labels).contrasts(3, 3).to_tensors()
    assert same_tensors(cells.contrasts(4, 4).spread(merged, 3).to_tensors(), at_sites)
