"""The model that a site would have, had it not joined: of its own images alone."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from tppr.config.lessons import lesson_config
from tppr.core.errors import TpprError, name_some
from tppr.core.progress import Listener, Meter
from tppr.data.names import ClassIndex, name_key
from tppr.data.read_options import Read
from tppr.data.sites import SiteSource
from tppr.data.streams import views_in
from tppr.federated.new_images import read_sites
from tppr.methods.ingredients.summing import StatisticsModel
from tppr.model.inference.assessing import given_labels
from tppr.model.inference.predictor import Predictor
from tppr.nn.heads.classifier import Classifier
from tppr.statistics.sums import Statistics


def statistics_by_site(
    predictor: Predictor, sources: Sequence[SiteSource], read: Read, listener: Listener | None
) -> Iterator[tuple[str, Statistics]]:
    """Of the training images that are of the model's classes. One site at a time is in memory."""
    if not sources:
        return
    card, model = predictor.card, _model_of(predictor)
    index, setup = ClassIndex(card.class_names, aliases=card.aliases), lesson_config(card, {})[0]
    with ExitStack() as resources:
        found = read_sites(sources, index.names, setup.general, resources, listener, read)
        meter = Meter(sum(views_in(site.stream) for site in found), listener, activity="Summing")
        for key, name in {name_key(site.name): site.name for site in found}.items():
            parts = []
            for site in (site for site in found if name_key(site.name) == key):
                labels = torch.tensor(index.labels(site.class_names))[site.stream.labels]
                parts.append(replace(site.stream, labels=labels)[labels >= 0])
            with model.encoder.register_forward_hook(meter.count_passes):
                statistics = model.summed(parts, len(index.names)).statistics
            yield name, statistics


def heads_alone(
    predictor: Predictor, taught: Iterable[tuple[str, Statistics]], sites: Collection[str]
) -> Mapping[str, Callable[[Tensor], frozenset[int]]]:
    """From an image's features to its labels, for those of the `sites` that have taught any."""
    spelt, heads, others = {name_key(site): site for site in sites}, {}, []
    names = predictor.card.class_names
    for name, statistics in taught:
        if (site := spelt.get(name_key(name))) is None:
            others.append(name)
        elif statistics.counts[: len(names)].any():
            head = _model_of(predictor).head(statistics, names).to(torch.device("cpu"))
            heads[site] = partial(_labels, head, predictor.card.multi_label)
    if others and not heads:
        raise TpprError(
            f"The images to evaluate are of {name_some(sorted(sites))} Those given as --alone are "
            f"of {name_some(others)} Give both as NAME=SOURCE, with one name."
        )
    return heads


def _labels(head: Classifier, multi_label: bool, features: Tensor) -> frozenset[int]:
    return frozenset(given_labels(head.logits(features), multi_label))


def _model_of(predictor: Predictor) -> StatisticsModel:
    if (model := predictor.statistics_model) is None or predictor.card.privacy:
        raise TpprError(
            "--alone needs a model of totals, frozen or tppr (queries), without a privacy budget."
        )
    return model
