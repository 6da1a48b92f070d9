"""Text as LaTeX sets it, and about how wide that is."""

import re
import unicodedata

from ioulab.system.tables import printable

SPECIALS = {
    **{character: f"\\{character}" for character in "&%$#_{}"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    '"': "''",
    # At the start of a row, these would be read as part of the last row's end.
    "[": "{[}",
    "]": "{]}",
    "*": "{*}",
}
SYMBOLS = {"±": "pm", "†": "dagger", "‡": "ddagger", "≤": "leq", "≥": "geq", "≈": "approx", "≠": "neq", "∞": "infty"}
SYMBOLS |= {"→": "rightarrow", "←": "leftarrow", "↑": "uparrow", "↓": "downarrow", "✓": "checkmark", "∆": "Delta"}
# LaTeX has no command for a Greek letter that looks like a Latin one.
AS_LATIN = {"Alpha": "A", "Beta": "B", "Epsilon": "E", "Zeta": "Z", "Eta": "H", "Iota": "I", "Kappa": "K", "Mu": "M"}
AS_LATIN |= {"Nu": "N", "Omicron": "O", "Rho": "P", "Tau": "T", "Chi": "X", "omicron": "o"}
GREEK_NAME = re.compile(r"GREEK (SMALL|CAPITAL) LETTER (FINAL )?([A-Z]+)")
LAST_LATIN = "\u017f"  # pdfLaTeX reads the accented letters up to here
NARROW = set(" .,:;()[]-iljtfr!|'")


def latex_text(text: str) -> str:
    """Escape a user's text. Greek letters and common signs become maths, which pdfLaTeX sets with no package."""
    escaped = "".join(map(_latex_character, _plain_forms(text)))
    return re.sub(r"(?<!\S)-(?=\d)", "$-$", escaped)  # a minus sign, not a hyphen


def needs_unicode_engine(latex: str) -> bool:
    """Tell whether escaped text still has letters that pdfLaTeX cannot set, such as Chinese or Cyrillic ones."""
    return any(
        character > LAST_LATIN and unicodedata.category(character) not in ("Pd", "Pi", "Pf") for character in latex
    )


def width_in_ems(text: str) -> float:
    """Estimate the text's width in Computer Modern at a small size, which is wider than most journals' fonts."""
    return sum(map(_character_ems, text))


def _character_ems(character: str) -> float:
    if character in NARROW:
        return 0.36
    if unicodedata.east_asian_width(character) in "WF" or character in "MWm%":
        return 1.0
    return 0.53 if character.islower() or character.isdigit() else 0.79


def _plain_forms(text: str) -> str:
    """Replace variant forms with the usual ones: a full-width bracket with a bracket, and the micro sign with mu."""
    return unicodedata.normalize("NFKC", printable(text)).replace("\N{MINUS SIGN}", "-")


def _latex_character(character: str) -> str:
    if character in SYMBOLS:
        return f"$\\{SYMBOLS[character]}$"
    unaccented = unicodedata.normalize("NFD", character)[0]
    if not ("\u0391" <= unaccented <= "\u03c9" and (greek := GREEK_NAME.fullmatch(unicodedata.name(unaccented, "")))):
        return SPECIALS.get(character, character)
    case, final, name = greek.groups()
    name = name.replace("LAMDA", "LAMBDA")
    command = "varsigma" if final else name.lower() if case == "SMALL" else name.capitalize()
    return AS_LATIN.get(command, f"$\\{command}$")
