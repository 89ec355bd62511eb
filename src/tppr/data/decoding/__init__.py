"""Turn an image file, as people save them, into square RGB pixels."""

from tppr.data.decoding.blanks import is_almost_blank
from tppr.data.decoding.reading import UnreadableImage, decode, enlarge

__all__ = ["UnreadableImage", "decode", "enlarge", "is_almost_blank"]
