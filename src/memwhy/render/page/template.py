"""Fills the templates, which draw a description's parts as HTML."""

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
from memwhy.render.mask import Mask, NoMask
from memwhy.render.parts import CODE, Section
from memwhy.render.text import printable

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
    pieces = enumerate(CODE.split(printable(text)))
    return Markup().join(Markup("<code>{}</code>").format(x) if n % 2 else x for n, x in pieces)


def _template(name: str) -> jinja2.Template:
    templates = jinja2.Environment(
        loader=jinja2.FunctionLoader(_asset),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=jinja2.StrictUndefined,
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    templates.filters.update(prose=_prose, shell=shell_line, kind=lambda x: type(x).__name__)
    return templates.get_template(name)


def page(template: str, data: object, mask: NoMask, **values: Any) -> bytes:
    """`data` is for the scripts. Both it and the values must have been through the mask."""
    script = f"/*\n{_asset('vendor/uPlot.LICENSE')}*/\n" + "\n".join(map(_asset, _SCRIPTS))
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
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
    """With no script, as a notebook that is not trusted runs none."""
    style = Markup(_asset("parts.css"))
    return _template("notebook.html").render(sections=sections, style=style)
