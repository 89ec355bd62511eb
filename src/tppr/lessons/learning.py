"""Create a model from the sites' own images, or teach it more."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from tppr.errors import TpprError
from tppr.experiments.forecast import announce_lesson_time
from tppr.federation.new_images import read_new_images
from tppr.inference.inspection import ModelInfo, info
from tppr.lessons.harm import harm_check
from tppr.lessons.lesson import Lesson, workspace
from tppr.lessons.local_sites import LocalSites
from tppr.lessons.taking_out import free_moving_images
from tppr.progress import Listener
from tppr.storage.files import StrPath, as_paths
from tppr.storage.model_folder import (
    read_card,
)


def learn(
    model: StrPath,
    sites: StrPath | Sequence[StrPath],
    *,
    preset: str | None = None,
    settings: Mapping[str, Any] | None = None,
    read: Mapping[str, Any] | None = None,
    relabel: bool = False,
    check: StrPath | None = None,
    max_drop: float | None = None,
    progress: Listener | None = None,
) -> ModelInfo:
    """Teach the model in the folder `model`, new or not, one task: the images of `sites`.

    A new model takes the `preset` "fast", "default" or "best", under any `settings`.
    `read` settles an ambiguous layout of the sites. With `relabel`, images that were taught under
    another label move to their new one. The lesson is refused if accuracy on the known classes of
    the source `check` would fall by more than `max_drop` points.

    The model changes all at once or not at all. After an interruption, the same call resumes.
    """
    folder, sources = Path(model), as_paths(sites)
    if not sources:
        raise TpprError("Give at least one site.")
    if max_drop is not None and (check is None or not 0 <= max_drop <= 100):
        raise TpprError("--max-drop takes 0 to 100 points, and needs held-out images as --check.")
    if relabel:
        Lesson.check_is_correctable(read_card(folder), "relabel images")
    flags = {**(settings or {}), **({"preset": preset} if preset else {})}
    with workspace(folder) as work, ExitStack() as resources:
        lesson = Lesson(folder, flags, work)
        approve = harm_check(check, max_drop, lesson, resources, progress, read)
        moving = free_moving_images(sources, lesson, relabel, resources, progress, read)
        taught, setup = set(lesson.history.digests.tolist()), lesson.federation.config.general
        classes = lesson.class_index()
        new = read_new_images(sources, classes, taught, setup, resources, progress, read)
        if moving.difference(new.digests):
            raise TpprError("min_count withholds images that were to move. The model is as it was.")
        if new.sites:
            local = LocalSites(lesson, new, work)
            announce_lesson_time(lesson.federation, local.task, len(new.digests), len(new.sites))
            local.warn_of_odd_sites(lesson.teach(local, progress, approve), sources)
        else:
            lesson.teach_nothing()
    return info(folder)
