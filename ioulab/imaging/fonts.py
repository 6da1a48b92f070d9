"""Finding a font for a name in any script."""

import functools
import importlib.util
import logging
from pathlib import Path

log = logging.getLogger(__name__)
UNWANTED_STYLES = ("italic", "bold", "thin", "light", "serif", "mono")  # the least wanted first


def legible(text: str) -> tuple[str, str]:
    """Return the text and a font file that has all its characters.

    If no installed font has them, the text comes back in Latin letters.
    """
    font = _font_with(frozenset(character for character in text if not character.isascii()))
    if font is None:
        from anyascii import anyascii

        _warn_once()
        return anyascii(text), _usual_font()
    return text, font


@functools.cache
def _usual_font() -> str:
    """Return the path of matplotlib's own font, without the cost of importing matplotlib."""
    spec = importlib.util.find_spec("matplotlib")
    assert spec is not None
    assert spec.origin is not None
    return str(Path(spec.origin).parent / "mpl-data" / "fonts" / "ttf" / "DejaVuSans.ttf")


@functools.lru_cache(maxsize=1024)
def _font_with(characters: frozenset[str]) -> str | None:
    if not characters:
        return _usual_font()
    from matplotlib.ft2font import FT2Font

    for path in _installed_fonts():
        try:
            font = FT2Font(path)
        except (OSError, RuntimeError):
            continue
        if font.scalable and all(font.get_char_index(ord(character)) for character in (*characters, "0", "a")):
            return path
    return None


@functools.cache
def _installed_fonts() -> list[str]:
    """List the font files, plain sans-serif ones first. A last-resort font, which draws only boxes, is left out."""
    from matplotlib.font_manager import findSystemFonts

    paths = sorted(path for path in findSystemFonts() if "lastresort" not in path.lower())
    paths.sort(key=lambda path: [word in path.lower() for word in UNWANTED_STYLES])
    return [_usual_font(), *paths]


@functools.cache
def _warn_once() -> None:
    log.warning(
        "No installed font has the letters of some names, so images and charts spell them in Latin letters. "
        "To fix this, install the Noto fonts."
    )
