"""Turn an image file, as people save them, into square RGB pixels.

Start at `reading`. Nothing here imports torch, so a program that feeds an exported model can use
it, and tifffile, imagecodecs and pydicom are imported by the first file that needs them.
"""

from tppr.data.decoding.framing import Framing, enlarge, views_of
from tppr.data.decoding.picture import Picture, UnreadableImage
from tppr.data.decoding.reading import Content, decode, read_picture, require_picture
from tppr.data.decoding.remarks import Remarks
from tppr.data.decoding.windows import AUTO, FIT, LEGACY, checked_window

__all__ = [
    "AUTO",
    "FIT",
    "LEGACY",
    "Content",
    "Framing",
    "Picture",
    "Remarks",
    "UnreadableImage",
    "checked_window",
    "decode",
    "enlarge",
    "read_picture",
    "require_picture",
    "views_of",
]
