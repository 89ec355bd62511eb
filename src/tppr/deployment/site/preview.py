"""What a lesson would send from a site. Nothing leaves it, and no budget is spent."""

from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from typing import Any

from rich.filesize import decimal

from tppr.config.lessons import lesson_config, without_statistics
from tppr.core.errors import TpprError, name_some
from tppr.core.records import Record
from tppr.core.settings_files import flatten
from tppr.data.decoding.windows import Window
from tppr.data.names import ClassIndex
from tppr.deployment.protocol.messages import NO_STATISTICS, Standing, Survey
from tppr.deployment.site.folder import SiteFolder
from tppr.deployment.site.lesson_images import LessonImages
from tppr.deployment.site.options import SiteOptions
from tppr.deployment.site.problems import Problem
from tppr.deployment.site.rules import SiteRules
from tppr.deployment.site.sent_log import shapes_of
from tppr.deployment.site.store import SiteStore
from tppr.federated.task import Task
from tppr.methods.ingredients.recipes import with_recipe
from tppr.model.assembly import Federation
from tppr.nn.encoders.files import name_for
from tppr.privacy.noise import deviations
from tppr.privacy.terms import Terms, no_class_names
from tppr.statistics.contrasts import Contrasts, Contribution
from tppr.storage.model_folder import ModelCard


def preview(
    folder: SiteFolder,
    options: SiteOptions,
    card: ModelCard | None,
    settings: Mapping[str, Any],
    terms: Terms | None,
    masked: bool,
) -> list[str]:
    """Lines for people. `card` is that of the site's copy of the model, whose next lesson it is."""
    if terms and not terms.classes:
        raise no_class_names(terms.budget)
    rules, flags = SiteRules.read(folder.rules), flatten(settings)
    config, _ = lesson_config(card, flags, private=bool(terms))
    setup = config.general
    with ExitStack() as resources:
        try:
            rules.check_model(config)
            rules.check_lesson(setup.method, terms.budget if terms else None, masked)
            pinned = name_for(card.backbone, setup.backbone) if card else None
            federation = Federation(config, pinned=pinned, private=bool(terms))
            survey = Survey(
                settings=config.as_table(),
                encoder_sha256=federation.encoder.sha256,
                number=0,
                standing=SiteStore(folder.path / "lessons").own_part_of(Standing.of(card)),
                masked=masked,
                terms=terms,
            )
            images = LessonImages(survey, folder, options, rules, resources)
        except Problem as problem:
            if problem.key == NO_STATISTICS and (plain := without_statistics(card, flags, config)):
                lines = preview(folder, options, card, plain, terms, masked)
                return [f"{problem} So all sites would get the recipe standard.", *lines]
            raise TpprError(f"This site would refuse that lesson. {problem}") from problem
        return [
            f"Rules: {'; '.join(rules.lines()) or 'none'}",
            f"Method: {with_recipe(setup.method, config.recipe)}, on {setup.backbone}",
            *_what_leaves(images, federation, card),
        ]


def _what_leaves(
    images: LessonImages, federation: Federation, card: ModelCard | None
) -> Iterator[str]:
    names, terms, masked = images.summary.classes, images.survey.terms, images.survey.masked
    if ranges := images.summary.ranges:
        found = ", ".join(str(Window(*ends)) for ends in ranges.values())
        yield f"It would first send the range of its deep pictures, {found}."
        yield "To see the rest, give that range as --window."
        return
    if corrected := len(images.corrections.digests):
        yield f"It would carry the corrections of {corrected} images, and name their classes."
    if images.unlabelled:
        yield f"It would take {len(images.unlabelled)} unlabelled images into the site's mean."
    if not images.summary.gives:
        yield "It would send only that it has no new image, or that it withdraws."
        return
    if terms and (site := images.private):
        yield "It would send the declared class names, whether or not it has images of them."
        counts = dict(zip(site.classes, site.counts, strict=True))
        noise = deviations(terms.budget, site.images_per_unit)
        yield (
            f"Noise for {terms.budget}, as a deviation: {noise.counts:.3g} in a count, "
            f"{noise.class_sums:.3g} in a sum, {noise.second_moment:.3g} in the second moment."
        )
        if site.repeats:
            yield "It would repeat the noisy sums of an earlier try, and use no other image."
    else:
        taught = images.stream.labels.tolist() if images.stream else []
        counts = Counter(names[label] for label in sorted(taught))
        yield "It would send these classes' names, and their exact counts. No noise is added."
    yield f"Images: {name_some([f'{name} ({count})' for name, count in counts.items()], 200)}"

    index = ClassIndex(card.class_names, aliases=card.aliases) if card else ClassIndex()
    labels = sorted(set(map(index.add, names)))
    # Another site's classes add rows, and a later lesson of some methods a few more numbers.
    task, server = Task(0, tuple(index.names), 0, tuple(labels)), federation.server
    if (model := federation.statistics_model) is None or model.trains:
        state, _ = server.open_task(server.initial_state(), task)
        for phase in filter(lambda phase: phase.rounds, server.phases(task)):
            yield _step(phase.name, phase.rounds, phase.blank_reply(state, task, 0))
    if model:
        statistics = model.empty(len(labels), noisy=bool(terms))
        contrasts = Contrasts.empty(task.classes * model.corrects_for_sites, model.width)
        yield _step("sum", 1, Contribution(statistics, contrasts))
        if contrasts.classes and images.rules.written.site_offsets:
            yield (
                "The contrasts may show the operator this site's mean feature, and its counts. "
                "The rule 'site_offsets' withholds them."
            )
    if federation.method.holds_out:
        yield "Also sums of right answers and scores, on a tenth of the images."
    yield (
        "These numbers would be masked, which hides them if another site gives to the lesson too."
        if masked
        else "The operator would see these numbers."
    )


def _step(name: str, rounds: int, reply: Record) -> str:
    tensors, times = reply.to_tensors(), "once" if rounds == 1 else f"{rounds} times"
    size = decimal(8 * sum(tensor.numel() for tensor in tensors.values()))
    return f"Step '{name}', {times}, up to {size}: {shapes_of(tensors)}"
