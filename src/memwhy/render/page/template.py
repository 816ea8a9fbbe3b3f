"""Fills the Jinja templates in `assets`, which draw a description's parts as HTML."""

import base64
import hashlib
from collections.abc import Iterable
from importlib.resources import files
from typing import Any

import jinja2
import msgspec
from markupsafe import Markup

from memwhy import __version__
from memwhy.model.naming import shell_line
from memwhy.render.mask import AnyMask, Mask
from memwhy.render.parts import CODE, Section
from memwhy.render.text import printable

# These are joined into one script in this order, and share its global scope.
_SCRIPTS = (
    "vendor/uPlot.iife.min.js",
    "page.js",
    "chart.js",
    "timeline.js",
    "heatmap.js",
    "icicle.js",
    "flame.js",
    "holders.js",
)
_STYLES = ("vendor/uPlot.min.css", "parts.css", "page.css")


def _asset(name: str) -> str:
    return files("memwhy.render.page").joinpath("assets", name).read_text("utf-8")


def _prose(text: str) -> Markup:
    """Return the text as escaped HTML, with each span between backticks as <code>."""
    pieces = enumerate(CODE.split(printable(text)))
    return Markup().join(
        Markup("<code>{}</code>").format(piece) if index % 2 else piece for index, piece in pieces
    )


def _template(name: str) -> jinja2.Template:
    templates = jinja2.Environment(
        loader=jinja2.FunctionLoader(_asset),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=jinja2.StrictUndefined,
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    templates.filters.update(prose=_prose, shell=shell_line, kind=lambda part: type(part).__name__)
    return templates.get_template(name)


def page(template: str, data: object, mask: AnyMask, **values: Any) -> bytes:
    """Return a whole page, with `data` as JSON for the scripts and `values` for the template.

    Both must already be masked. The page's Content-Security-Policy allows only its own script.
    """
    script = f"/*\n{_asset('vendor/uPlot.LICENSE')}*/\n" + "\n".join(map(_asset, _SCRIPTS))
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    # Escaping "<" keeps a "</script>" in the data from ending its element.
    text = msgspec.json.encode(data, enc_hook=float).decode().replace("<", "\\u003c")
    return (
        _template(template)
        .render(
            script=Markup(script),
            script_digest=digest,
            style=Markup("".join(map(_asset, _STYLES))),
            data=Markup(text),
            version=__version__,
            is_masked=isinstance(mask, Mask),
            **values,
        )
        .encode()
    )


def notebook_card(sections: Iterable[Section]) -> str:
    """Return the sections as HTML for a notebook, with no script, as an untrusted one runs none."""
    style = Markup(_asset("parts.css"))
    return _template("notebook.html").render(sections=sections, style=style)
