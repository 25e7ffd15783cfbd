"""Draw a chart with matplotlib, as SVG or PDF."""

import io
import threading
import warnings
from typing import Literal
from xml.etree import ElementTree

import matplotlib.style
from matplotlib.backends.backend_svg import FigureCanvasSVG
from matplotlib.figure import Figure

from kenian.plotting.figure import fill_figure
from kenian.plotting.style import RC_PARAMS
from kenian_schemas.display.table import to_single_line
from kenian_services.web.figures.chart import Chart

# matplotlib's settings and fonts are global to the process, so one figure is drawn at a time.
_DRAWING_LOCK = threading.Lock()
_XLINK = "http://www.w3.org/1999/xlink"

# A viewer draws an SVG's text with its own fonts.
warnings.filterwarnings("ignore", r"Glyph \d+ .* missing from font")


def render_chart(chart: Chart, file_format: Literal["svg", "pdf"]) -> bytes:
    """Return the file's content, which does not depend on the time or the user's matplotlibrc."""
    file = io.BytesIO()
    rc_params = RC_PARAMS | {"svg.hashsalt": chart.name}
    with _DRAWING_LOCK, matplotlib.style.context(["default", rc_params]):
        figure = Figure((chart.width, chart.height), dpi=72)
        fill_figure(figure, chart.draw, escape_missing_glyphs=file_format == "pdf")
        if file_format == "pdf":
            figure.savefig(file, format="pdf", metadata={"CreationDate": None})
            return file.getvalue()
        FigureCanvasSVG(figure).print_svg(file)  # type: ignore[no-untyped-call]
    return _convert_styles(file.getvalue(), chart.title)


def _convert_styles(svg: bytes, title: str) -> bytes:
    """Replace inline styles, which the page's Content-Security-Policy blocks, with attributes."""
    root = ElementTree.fromstring(svg)
    for element in root.iter():
        element.tag = element.tag.rpartition("}")[2]
        element[:] = [child for child in element if not child.tag.endswith(("metadata", "style"))]
        for declaration in element.attrib.pop("style", "").split(";"):
            name, _, value = declaration.partition(":")
            if value:
                element.set(name.strip(), value.strip())
        if link := element.attrib.pop(f"{{{_XLINK}}}href", None):
            element.set("xlink:href", link)
        if element.tag == "g":
            element.attrib.pop("id", None)
    root.attrib |= {"xmlns": "http://www.w3.org/2000/svg", "xmlns:xlink": _XLINK}
    root.attrib |= {"stroke-linejoin": "round", "role": "img", "aria-label": to_single_line(title)}
    return ElementTree.tostring(root, encoding="unicode").encode()
