"""The pages that run a script of their own, and their pictures."""

import io
import secrets
from typing import Any

import jinja2
from markupsafe import Markup
from PIL import Image

_LOADER = jinja2.PackageLoader("tppr.apps")
_TEMPLATES = jinja2.Environment(
    loader=_LOADER,
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
)


def as_jpeg(picture: Image.Image, quality: int = 75) -> bytes:
    picture.save(file := io.BytesIO(), "JPEG", quality=quality)
    return file.getvalue()


def render(template: str, **values: Any) -> str:
    """The page's policy lets only the script with its nonce run."""
    page = _TEMPLATES.get_template(template)
    return page.render(nonce=secrets.token_hex(16), verbatim=_verbatim, **values)


def _verbatim(name: str) -> Markup:
    """A script or a style sheet of ours, whose braces are not the template's."""
    return Markup(_LOADER.get_source(_TEMPLATES, name)[0])
