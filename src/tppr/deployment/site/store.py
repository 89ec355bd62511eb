"""What a site keeps on disk, so that a restart loses nothing and no image counts twice.

A site never decides that a lesson has counted. It files what it gave under the lesson's job, and
the server's model names the jobs that it is made of.
"""

import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import reduce
from itertools import starmap
from operator import add
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from tppr.core.errors import TpprError
from tppr.core.records import Tensors, prefixed, under
from tppr.deployment.protocol.messages import Standing
from tppr.federated.cells import UNLABELLED, Cells, rows_of
from tppr.federated.history import History
from tppr.statistics.sums import Statistics
from tppr.storage.checkpoint import Checkpoint
from tppr.storage.files import tensor_bytes, write_atomically
from tppr.storage.migrations import with_whole_statistics

ELSEWHERE, FORGOTTEN = "elsewhere", "forgotten"
"""Filed like jobs: the images that were taught on one machine, and those never to teach."""

_FORMAT = {"format_version": "1"}
_GIVEN, _DIGESTS, _IMAGES = "given.safetensors", "digests.safetensors", "images"
_CONTRASTED, _GOOD_ROWS = "contrasted", "good_rows"


class SiteStore:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._orders, self._passes = folder / "orders", folder / "passes"

    def keep_order(self, name: str, payload: bytes) -> None:
        self._orders.mkdir(parents=True, exist_ok=True)
        write_atomically(self._orders / name, payload)

    def order(self, name: str) -> bytes:
        return (self._orders / name).read_bytes()

    def drop_orders(self) -> None:
        shutil.rmtree(self._orders, ignore_errors=True)

    def checkpoint(self, work: str) -> Checkpoint:
        """Of the pass that this hash names. Only the latest is kept."""
        if not (self._passes / work).exists():
            self.drop_passes()
        return Checkpoint(self._passes / work)

    def drop_passes(self) -> None:
        shutil.rmtree(self._passes, ignore_errors=True)

    def enrol(self, job: str, digests: Tensor) -> None:
        write_tensors(self.folder / job / _DIGESTS, {"digests": digests})

    def enrolled(self, jobs: Iterable[str] | None = None) -> Tensor:
        """The images of these lessons, or of all that were begun."""
        files = (self.folder / job / _DIGESTS for job in (self._jobs() if jobs is None else jobs))
        parts = (read_tensors(file)["digests"] for file in files if file.exists())
        return torch.cat([torch.zeros(0).long(), *parts])

    def taught(self, jobs: Sequence[str]) -> Tensor:
        """All that are not new to a model of these lessons."""
        return self.enrolled([*jobs, ELSEWHERE, FORGOTTEN])

    def keep_given(
        self,
        job: str,
        given: Statistics,
        images: History | None = None,
        contrasted: bool = False,
        good_rows: Tensor | None = None,
    ) -> None:
        """So that the site can withdraw them when its images are gone. The labels of the `images`
        are rows of the statistics. If `contrasted`, the model is to have all of its contrasts."""
        more = prefixed(_IMAGES, images.to_tensors()) if images else {}
        more |= {_CONTRASTED: torch.tensor(True)} if contrasted else {}
        more |= {_GOOD_ROWS: good_rows} if good_rows is not None and len(good_rows) else {}
        write_tensors(self.folder / job / _GIVEN, given.to_tensors() | more)

    def given(self, standing: Standing, row_count: int) -> Statistics:
        """All that the model has of this site's labelled images, in the model's rows."""

        def in_rows(labels: Tensor, file: Path) -> Statistics:
            given = Statistics.from_tensors(with_whole_statistics(read_tensors(file)))
            places = (labels > UNLABELLED).nonzero()[:, 0]
            rows = rows_of(labels[places], len(standing.class_names))
            return given.rows(places.tolist()).spread(rows, row_count)

        return reduce(add, starmap(in_rows, self._counted(standing)))

    def cells(self, standing: Standing) -> tuple[Cells, bool]:
        """The same by label, unlabelled images too; and whether the model has its contrasts."""
        cells, contrasted = Cells(), False
        for labels, file in self._counted(standing):
            stored = read_tensors(file, lambda name: not name.endswith("second_moment"))
            stored["second_moment"] = stored["counts"].new_zeros(0)  # it shows the format
            given = Statistics.from_tensors(with_whole_statistics(stored))
            cells += Cells.of(0, labels[: given.classes], given)
            contrasted = _CONTRASTED in stored
        return cells, contrasted

    def own_part_of(self, standing: Standing) -> Standing:
        """A site's copy of the card does not say which lessons it gave to."""
        given = {
            j: rows for j, rows in standing.labels.items() if (self.folder / j / _GIVEN).exists()
        }
        return standing.model_copy(update={"labels": given})

    def _counted(self, standing: Standing) -> Iterator[tuple[Tensor, Path]]:
        """In order, the statistics that this site has in the model, and their rows' labels."""
        for job in filter(standing.labels.get, standing.jobs):
            if not (file := self.folder / job / _GIVEN).is_file():
                raise TpprError(f"'{file}' is missing. Restore it from a backup.")
            yield torch.tensor(standing.labels[job]), file

    def held(self, standing: Standing) -> History:
        """This site's images that the model can give back, under today's labels."""
        held = History()
        for job, labels in standing.labels.items():
            if labels and (images := self._images_of(job)):
                held += replace(images, labels=torch.tensor(labels)[images.labels])
        return held

    def take_out(
        self,
        digests: Tensor,
        features: Tensor,
        patches_of: Callable[[Tensor], Statistics | None],
        standing: Standing,
        but: str,
    ) -> None:
        """Leave no trace of these images in what was given to other lessons than `but`.

        Only the standing's jobs are in the model, and no other can return to it.
        """
        for job in set(self._jobs()) - {but}:
            if not (images := self._images_of(job)):
                continue
            if not (is_there := torch.isin(digests, images.digests)).any():
                continue
            if not standing.labels.get(job):
                shutil.rmtree(self.folder / job)
                continue
            stored = read_tensors(self.folder / job / _GIVEN)
            given, rows = Statistics.from_tensors(stored), images.of(digests[is_there]).labels
            unlabelled = standing.labels[job][: given.classes].count(UNLABELLED)
            part = Statistics.of(features[is_there], rows, given.classes, unlabelled)
            good_rows = stored.get(_GOOD_ROWS, rows[:0])
            given -= part.with_patches(patches_of(digests[is_there][torch.isin(rows, good_rows)]))
            self.keep_given(job, given, images.without(digests), _CONTRASTED in stored, good_rows)

    def drop_withdrawn(self, standing: Standing) -> None:
        for job in (job for job, labels in standing.labels.items() if not labels):
            (self.folder / job / _GIVEN).unlink(missing_ok=True)

    def _jobs(self) -> list[str]:
        return [folder.name for folder in self.folder.glob("?" * 64)]

    def _images_of(self, job: str) -> History | None:
        file = self.folder / job / _GIVEN
        stored = read_tensors(file, lambda name: _IMAGES in name) if file.exists() else {}
        return History.from_tensors(under(_IMAGES, stored)) if stored else None

    def memory(self, jobs: Sequence[str], job: str, round_index: int) -> Tensors:
        """As it was before this round, however often the round has been tried."""
        earlier = [file for done in jobs for _, file in self._memories(done)]
        earlier += [file for index, file in self._memories(job) if index < round_index]
        return read_tensors(earlier[-1]) if earlier else {}

    def remember(self, job: str, round_index: int, memory: Tensors) -> None:
        """The memory that the round began with stays too, since the server may repeat the round."""
        stored = self._memories(job)
        write_tensors(self.folder / job / f"memory-{round_index}.safetensors", memory)
        before = [file for index, file in stored if index < round_index]
        for file in before[:-1] + [file for index, file in stored if index > round_index]:
            file.unlink()

    def _memories(self, job: str) -> list[tuple[int, Path]]:
        files = (self.folder / job).glob("memory-*.safetensors")
        return sorted((int(file.stem.removeprefix("memory-")), file) for file in files)


def write_tensors(file: Path, tensors: Tensors) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(file, tensor_bytes(tensors, _FORMAT))


def read_tensors(file: Path, is_wanted: Callable[[str], bool] = bool) -> Tensors:
    try:
        with safe_open(file, "pt") as stored:
            names = filter(is_wanted, stored.keys())
            return {name: stored.get_tensor(name).clone() for name in names}
    except SafetensorError as error:
        raise TpprError(
            f"'{file}' is damaged. Restore it from a backup. If its lesson has not finished, "
            f"you can instead delete '{file.parent}'."
        ) from error
