"""Pages that are one file, with no script and nothing to fetch."""

import base64
import io
from pathlib import Path

import jinja2
from matplotlib.figure import Figure
from PIL import Image

from ioulab import __version__
from ioulab.imaging.charts import save_figure
from ioulab.imaging.images import Pixels

FIGURE_DPI = 190
JPEG_QUALITY = 85


def render_page(template: Path, /, **values: object) -> str:
    """Fill in a template, which extends base.html and may import the macros of parts.html. All text is escaped."""
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader([template.parent, Path(__file__).parent]),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
    )
    return environment.get_template(template.name).render(version=__version__, **values)


def figure_png(figure: Figure) -> bytes:
    """Return the figure as a PNG file that is sharp at a page's width."""
    buffer = io.BytesIO()
    save_figure(figure, buffer, FIGURE_DPI)
    return buffer.getvalue()


def figure_url(figure: Figure) -> str:
    """Return the figure as a data URL."""
    return data_url(figure_png(figure), "png")


def picture_url(pixels: Pixels) -> str:
    """Return an RGB photo as a data URL."""
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, "JPEG", quality=JPEG_QUALITY)
    return data_url(buffer.getvalue(), "jpeg")


def data_url(content: bytes, image_format: str) -> str:
    """Return the bytes of an image file as a data URL."""
    return f"data:image/{image_format};base64,{base64.b64encode(content).decode()}"
