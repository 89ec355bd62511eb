"""What a model keeps of the images that it was taught."""

from dataclasses import dataclass

from torch import Tensor

from tppr.heads.calibration import CalibrationSums
from tppr.records import Record


@dataclass(frozen=True)
class History(Record):
    digests: Tensor
    """A 64-bit hash of each image taught, so that none counts twice."""
    calibration: CalibrationSums
