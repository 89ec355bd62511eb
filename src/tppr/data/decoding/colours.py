"""From an 8-bit image of any mode and orientation to upright RGB."""

import io
from contextlib import suppress

from PIL import Image, ImageCms

# By the Orientation tag of EXIF and TIFF.
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def upright(image: Image.Image, orientation: object) -> Image.Image:
    """Pillow's `exif_transpose` also rewrites the other tags, and fails on an odd one."""
    turn = next((turn for tag, turn in _TURNS.items() if tag == orientation), None)
    return image if turn is None else image.transpose(turn)


def to_rgb(image: Image.Image, profile: bytes | None) -> Image.Image:
    if image.mode == "CMYK" and profile:
        with suppress(ImageCms.PyCMSError):  # damaged, or made for other colours
            source, srgb = io.BytesIO(profile), ImageCms.createProfile("sRGB")
            image = ImageCms.profileToProfile(image, source, srgb, outputMode="RGB") or image
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")
