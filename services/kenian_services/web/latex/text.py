"""Escape text for pdfLaTeX, and estimate its printed width."""

import re
import unicodedata
from functools import cache

from kenian_schemas.display.table import to_single_line

PREAMBLE = r"""% pdfLaTeX prints a character that it lacks as its code point.
\providecommand{\unicodeletter}[2]{\ifdefined\Umathcode#1\else U+#2\fi}"""

_TEXT_COMMANDS = re.findall(
    r"(\S)(\S+)",
    r"""\textbackslash ~textasciitilde ^textasciicircum <textless >textgreater |textbar
    `textasciigrave °textdegree †dag –textendash —textemdash …dots ‘textquoteleft ’textquoteright
    “textquotedblleft ”textquotedblright ßss øo ØO łl ŁL æae ÆAE œoe ŒOE""",
)
_MATH_COMMANDS = re.findall(
    r"(\S)(\S+)",
    """×times ·cdot ±pm ≤leq ≥geq ≈approx ≠neq ∞infty →rightarrow ←leftarrow ↑uparrow ↓downarrow
    ∇nabla ∂partial √surd ∆Delta ℓell""",
)
_SYMBOLS = (
    {char: f"\\{char}" for char in "&%$#_{}"}
    | {char: f"{{{char}}}" for char in "[]*"}  # after \\ or a rule, these would be its argument
    | {char: f"\\{name}{{}}" for char, name in _TEXT_COMMANDS}
    | {char: f"$\\{name}$" for char, name in _MATH_COMMANDS}
    | dict(zip("ΑΒΕΖΗΙΚΜΝΟΡΤΧο", "ABEZHIKMNOPTXo", strict=True))
    | {"−": "$-$", '"': r"\texttt{\char34}", "\u00a0": "~"}
)
_ACCENTS = dict(
    zip(
        "\u0300\u0301\u0302\u0303\u0304\u0306\u0307\u0308\u030a\u030b\u030c\u0327",
        "`'^~=u.\"rHvc",
        strict=True,
    )
)
_MINUS = re.compile(r"(?<![\w-])-(?=\d)")
_FRAGMENT = re.compile(r"[^ _/=]*[ _/=]*")  # a line may break after each
_MAX_UNBROKEN_WIDTH = 8.0
# Upper bounds in em for Computer Modern, the widest of the usual text fonts.
_WIDTHS = (
    dict.fromkeys("il.,:;'![]", 0.28)
    | dict.fromkeys(" \u00a0fj-", 0.34)
    | dict.fromkeys("rst()I", 0.4)
    | dict.fromkeys("0123456789acegoz/_*$", 0.5)
    | dict.fromkeys("mw%+−=±×≤≥≈≠<>@&#ω", 0.84)
    | dict.fromkeys("MW…—→←∞", 1.03)
)


def escape_text(text: str, *, allow_breaks: bool = False) -> str:
    """Return LaTeX that prints `text`.

    With `allow_breaks`, a line may also end after "_", "/" or "=", and inside a very long word.
    """
    pieces = []
    for fragment in _FRAGMENT.findall(_normalize_text(text)):
        is_long = allow_breaks and _sum_widths(fragment.rstrip()) > _MAX_UNBROKEN_WIDTH
        pieces.append((r"\allowbreak{}" if is_long else "").join(map(_escape_char, fragment)))
        if allow_breaks and fragment.endswith(("_", "/", "=")):
            pieces.append(r"\allowbreak{}")
    return re.sub(r"-(?=-)", "-{}", "".join(pieces))


def estimate_width(text: str) -> float:
    """Return an upper bound on the width of `text`, in em."""
    return _sum_widths(_normalize_text(text))


def estimate_min_width(text: str) -> float:
    """Return the width in em below which `escape_text` cannot wrap `text`."""
    widths = (
        _sum_widths(fragment.rstrip()) for fragment in _FRAGMENT.findall(_normalize_text(text))
    )
    return min(_MAX_UNBROKEN_WIDTH, max(widths))


def estimate_line_count(text: str, width: float) -> int:
    """Return the number of lines that `text` takes in `width` em, allowing for ragged ends."""
    natural_width = estimate_width(text)
    return 1 if natural_width <= width else int(1.2 * natural_width / width) + 1


def _normalize_text(text: str) -> str:
    text = unicodedata.normalize("NFC", to_single_line(text))
    return _MINUS.sub("−", text).replace("± ", "±\u00a0")


def _sum_widths(text: str) -> float:
    return sum(map(_estimate_char_width, text))


@cache
def _estimate_char_width(char: str) -> float:
    if r"\unicodeletter" in _escape_char(char):
        return 4.6
    return _WIDTHS.get(char, 0.8 if char.isupper() else 0.57 if char.isascii() else 0.68)


@cache
def _escape_char(char: str) -> str:
    if char.isascii() or char in _SYMBOLS:
        return _SYMBOLS.get(char, char)
    name, decomposed = unicodedata.name(char, ""), unicodedata.normalize("NFKD", char)
    if "α" <= char <= "ω" or ("Α" <= char <= "Ω" and name):
        letter = name.split()[-1].lower().replace("lamda", "lambda")
        return f"$\\{letter.title() if char.isupper() else letter}$"
    if (form := unicodedata.decomposition(char)).startswith(("<sub>", "<super>")):
        command = "textsubscript" if form.startswith("<sub>") else "textsuperscript"
        return f"\\{command}{{{''.join(map(_escape_char, decomposed))}}}"
    if len(decomposed) == 2 and decomposed[0].isascii() and decomposed[1] in _ACCENTS:
        return f"\\{_ACCENTS[decomposed[1]]}{{{decomposed[0]}}}"
    if form.startswith("<") and all(x.isascii() or "α" <= x <= "ω" for x in decomposed):
        return "".join(map(_escape_char, decomposed))
    return rf"\unicodeletter{{{char}}}{{{ord(char):04X}}}"
