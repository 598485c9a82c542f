"""Creates and saves matplotlib figures in which text from a run is never parsed."""

import io
import textwrap
import warnings
from collections.abc import Callable
from functools import cache

import matplotlib
from matplotlib import font_manager
from matplotlib.figure import Figure
from matplotlib.text import Text

from omnisteer.bench.report.table_formats import sanitize_text

# Okabe and Ito's palette, which is distinguishable with any colour vision.
COLORS = ("#222222", "#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00")
MARKERS = "osD^vP"
_FONT = "DejaVu Sans"  # matplotlib ships it.
_STYLE = {
    "text.parse_math": False,
    "text.usetex": False,
    "svg.fonttype": "none",
    "svg.hashsalt": "omnisteer",  # With no date in the metadata, the same run gives the same bytes.
    "pdf.fonttype": 42,  # Many venues refuse Type 3 fonts.
    "font.family": [_FONT, "sans-serif"],
    "font.size": 8,
    "axes.titlesize": 8,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "figure.titlesize": 9,
    "figure.titleweight": "bold",
    "legend.frameon": False,
}


def render_figure(draw: Callable[[Figure], None], file_format: str) -> bytes:
    """Call `draw` on an empty figure, and return the content of an "svg" or "pdf" file."""
    file = io.BytesIO()
    with matplotlib.rc_context(_STYLE | {"savefig.format": file_format}), warnings.catch_warnings():  # type: ignore[arg-type]
        figure = Figure(layout="constrained")
        draw(figure)
        if file_format == "svg":  # The viewer's fonts draw the text.
            warnings.filterwarnings("ignore", "Glyph .* missing from font")
        for text in figure.findobj(Text):
            if not text.get_text().isascii():
                fonts = filter(None, [_FONT, *map(_find_font, text.get_text()), "sans-serif"])
                text.set_fontfamily(list(dict.fromkeys(fonts)))
        figure.savefig(file, metadata={"Date" if file_format == "svg" else "CreationDate": None})
    return file.getvalue()


def format_label(text: str, width: int = 40) -> str:
    """`text` wrapped at `width` characters. A PDF shows the code point of a character that no installed font has."""
    text = sanitize_text(text).replace("\ufffe", "\\ufffe").replace("\uffff", "\\uffff")  # XML forbids both.
    if matplotlib.rcParams["savefig.format"] == "pdf":
        text = "".join(each if each.isascii() or _find_font(each) else f"[U+{ord(each):04X}]" for each in text)
    return textwrap.fill(text, width, max_lines=5, placeholder="…")


@cache
def _find_font(character: str) -> str | None:
    """The family of an installed font that has `character`. The default font is tried first."""
    fonts = sorted(font_manager.fontManager.ttflist, key=lambda font: (font.name != _FONT, font.name))
    for font in fonts if character.isprintable() else ():
        is_candidate = font.style == "normal" and not font.name.startswith("Last Resort")
        if is_candidate and font_manager.get_font(font.fname).get_char_index(ord(character)):
            return font.name
    return None
