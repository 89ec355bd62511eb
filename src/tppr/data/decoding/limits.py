"""How large a picture may be. Readers ask with the size in its header, before they allocate."""

from PIL import Image

from tppr.data.decoding.picture import UnreadableImage

MAX_UNPACKED_BYTES = 2**30


def check_size(pixels: int, unpacked_bytes: int) -> None:
    if Image.MAX_IMAGE_PIXELS and pixels > 2 * Image.MAX_IMAGE_PIXELS:  # where Pillow refuses
        raise too_many_pixels()
    if unpacked_bytes > MAX_UNPACKED_BYTES:
        raise UnreadableImage("over the limit of 1 GiB when unpacked; scale it down")


def too_many_pixels() -> UnreadableImage:
    limit = 2 * (Image.MAX_IMAGE_PIXELS or 0) // 10**6
    return UnreadableImage(f"over the limit of {limit} megapixels; scale it down")
