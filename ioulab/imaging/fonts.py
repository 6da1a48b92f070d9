"""A font for a name in any script."""

import functools
import importlib.util
import logging
from pathlib import Path

log = logging.getLogger(__name__)


def legible(text: str) -> tuple[str, str]:
    """The text and a font file that has all its characters. With no such font here, the text in Latin letters."""
    font = _font_with(frozenset(character for character in text if not character.isascii()))
    if font is None:
        from anyascii import anyascii

        _say_once()
        return anyascii(text), _usual_font()
    return text, font


@functools.cache
def _usual_font() -> str:
    """Matplotlib's own, found without the cost of importing it."""
    spec = importlib.util.find_spec("matplotlib")
    assert spec is not None and spec.origin is not None  # noqa: PT018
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
    """Plain sans-serif faces first. A last-resort font draws every character, as a box."""
    from matplotlib.font_manager import findSystemFonts

    paths = sorted(path for path in findSystemFonts() if "lastresort" not in path.lower())
    paths.sort(key=lambda path: [word in path.lower() for word in ("italic", "bold", "thin", "light", "serif", "mono")])
    return [_usual_font(), *paths]


@functools.cache
def _say_once() -> None:
    log.warning(
        "No font here has the letters of some names, so pictures spell them in Latin ones. Noto fonts would do."
    )
