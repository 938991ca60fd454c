r"""Normalises the many ways to write an answer to one spelling. Nothing that carries meaning is removed.

In the result, each word stands in a `\text{}` of its own, and bare letters are variables.
"""

import re
import unicodedata
from fractions import Fraction

from jaxrl.rewards.answers import closing_brace
from jaxrl.rewards.maths.vocabulary import FUNCTIONS, KNOWN_WORDS, is_word

WORD = r"\\text\{([^{}]+)\}"
_SYMBOLS = str.maketrans(
    {
        "\N{MINUS SIGN}": "-",
        "\N{EN DASH}": "-",
        "\N{MULTIPLICATION SIGN}": r"\times ",
        "\N{MIDDLE DOT}": r"\cdot ",
        "\N{DOT OPERATOR}": r"\cdot ",
        "\N{DIVISION SIGN}": r"\div ",
        "\N{FRACTION SLASH}": "/",
        "\N{UNION}": r"\cup ",
        "±": r"\pm ",
        "√": r"\sqrt ",
        "∛": r"\sqrt[3] ",
        "π": r"\pi ",
        "θ": r"\theta ",
        "∞": r"\infty ",
        "≤": r"\le ",
        "≥": r"\ge ",
        "≠": r"\ne ",
        "≈": r"\approx ",
        "∈": r"\in ",
        "∅": r"\emptyset ",
        "°": r"^\circ ",
    }
)
_FONT = re.compile(
    r"\\(?:(text(?:bf|it|rm|normal|sf|tt)?|mathrm|mbox)|math(?:bf|it|sf)|boldsymbol|bm|boxed|fbox|underline"
    r"|(?:text)?color\{\w+\})\s*\{"
)
_LETTERS = re.compile(r"\\(?:begin|end|text|operatorname)\{[^{}]*\}|\\[a-zA-Z]+|([^\W\d_]+)")
# Other pairs of letters that touch a number may be variables, as in 2mg.
_TOUCHING_UNITS = ("cm", "km", "mm", "kg", "ft", "am", "pm")
_END = r"(?![a-zA-Z])"
_ARGUMENT = r"\s*(\d|[a-zA-Z]|\\[a-zA-Z]+|\{(?:[^{}]|\{[^{}]*\})*\})"


def _rules(*pairs: tuple[str, str]) -> list[tuple[re.Pattern[str], str]]:
    return [(re.compile(pattern), replacement) for pattern, replacement in pairs]


_BEFORE_WORDS = _rules(
    (r"(?<=\d)(?:\{,\}|,\\!\s*|\\,)(?=\d{3}(?!\d))", ""),
    (r"(\\\\)(?:\[[\d.]+[a-z]{2}\])?|\\[ ,;:]|\\q?quad|\\hspace\{[^{}]*\}|~", r"\1 "),
    (rf"\\(?:[lL]arge|LARGE|[hH]uge|small|bf|rm|it){_END}|\\color\{{\w+\}}(?!\s*\{{)", " "),
    (rf"\\(?:left|right){_END}\.?|\\[bB]igg?[lr]?{_END}|\\displaystyle|\\!|(?<!\\)(?:\$|\\[()\[\]])", ""),
    (r"^\s*\*\*(.*)\*\*\.?\s*$", r"\1"),
    (r"(?s)[(\[]\s*\\begin\{array\}\{[lcr]+\}(.*?)\\end\{array\}\s*[)\]]", r"\\begin{pmatrix}\1\\end{pmatrix}"),
    # An ordinal's ending becomes a unit.
    (r"(?:(?<=1)st|(?<=2)nd|(?<=3)rd|(?<=\d)th)(?=\.?$| [a-z]{3}| ?\\text)", r"\\text{th}"),
    (r"(?i)(?<![a-z\\])([ap])\.\s?m\b\.?", r"\1m"),
    (r"\\operatorname\{([a-z]+)\}", r"\\\1 "),
    (rf"(?i)(?<![a-z\\])inf(?:inity)?{_END}", r"\\infty "),
)
_AFTER_WORDS = _rules(
    (r"(?<!\.)\.\s*$", ""),
    (r"(?<=\d)\s*(?:\^\{th\}|\^\{\s*\\text\{(?:st|nd|rd|th)\}\s*\}|\\text\{(?:st|nd|rd)\})", r"\\text{th}"),
    (r"(\\text\{[a-zA-Z]+)\}-\\text\{(?=[a-zA-Z]{3})", r"\1-"),  # T-shirts
    (r"(?<=\d)\s*\(\s*((?:\\text\{[a-z]{2,}\}\s*)+)\)\s*$", r" \1"),  # 18 (dollars)
    (r"\\?%", r"\\%"),
    (r"\^\s*\{\s*\\circ\s*\}|\^\s+\\circ|\\degree", r"^\\circ "),
    (r"\\[dtc](frac|binom)", r"\\\1"),
    (rf"\\(le|ge|ne)q(?:slant)?{_END}", r"\\\1 "),
    (r"<=", r"\\le "),
    (r">=", r"\\ge "),
    (rf"\\lt{_END}", "<"),
    (rf"\\gt{_END}", ">"),
    (r"\+/-", r"\\pm "),
    (r"\*\*", "^"),
    (r"\\lbrace", r"\\{"),
    (r"\\rbrace", r"\\}"),
    (r"\\varnothing|\\\{\s*\\\}", r"\\emptyset "),
    (r"\\mathbb\s*\{R\}\s*$", r"(-\\infty,\\infty)"),
    (r"(?<![\w})])\s*\+\s*\\infty", r"\\infty"),
    (r"(?<![\d.])\.(?=\d)", "0."),
    (r"(\\sqrt(?:\[\d+\])?)\s*(\d+(?:\.\d+)?|[a-zA-Z]|\\pi|\((?:[^()]|\([^()]*\))*\))", r"\1{\2}"),
    (r"\^\s*(-\d+|\((?:[^()]|\([^()]*\))*\))", r"^{\1}"),
    (r"([_^])\{\s*([a-zA-Z]|\d(?=\}(?! ?\d)))\s*\}", r"\1\2"),
    (r"([_^])(\d) (?=\d)", r"\1{\2} "),
    (r"^\s*0(?=\d:\d\d)", ""),
    (r"(?i):00(?=\s*\\text\{[ap]m\})", ""),
)
_GROUPED = re.compile(r"(?<![\d.])(?<!\d,)[1-9]\d{0,2}(?:,\d{3})+(?!,?\d)")
_GROUPED_BY_SPACES = re.compile(r"^(?:-|\\\$)*[1-9]\d{0,2}(?: \d{3})+(?! ?\d)")
_MIXED = re.compile(r"(?<![\w.^/}])(?<![\^_] )(\d+)(?: ?\\frac\{(\d+)\}\{(\d+)\}| (\d+)/(\d+))(?![\d.^/])")
_REPEATING = re.compile(r"(\d+)\.(\d*)\\(?:overline|bar|dot) ?(?:\{(\d+)\}|(\d))(?!\d|\\dot)")


def normalise(text: str) -> str:
    text = _from_unicode(text)
    if len(re.findall(r"(?<!\\)\$", text)) == 1:  # It closes no formula, so it is money.
        text = re.sub(r"(?<!\\)\$", r"\\$", text)
    text = _rewritten(text, _BEFORE_WORDS)
    text = _without_outer_braces(_without_fonts(text).strip())
    text = _LETTERS.sub(_mark_bare_word, text)
    text = _rewritten(text, _AFTER_WORDS)
    text = re.sub(rf"\\frac{_END}{_ARGUMENT}{_ARGUMENT}", _braced_fraction, text)
    text = " ".join(text.split())
    text = _without_separators(text)
    text = _MIXED.sub(_mixed_number, text)
    return _REPEATING.sub(_repeating_decimal, text)


def squeezed(text: str) -> str:
    """Returns what two normalised texts share if they say the same. A space between digits stays: 1 2 is not 12."""
    text = re.sub(WORD, lambda word: word[1].casefold() if len(word[1]) > 1 else word[1], text)
    return re.sub(r"(?<!\d) | (?!\d)", "", text)


def _rewritten(text: str, rules: list[tuple[re.Pattern[str], str]]) -> str:
    for pattern, replacement in rules:
        text = pattern.sub(replacement, text)
    return text


def _from_unicode(text: str) -> str:
    if text.isascii():
        return text
    # Compatibility forms would turn 2² into 22, and 1½ into 11/2.
    text = re.sub("[⁰¹²³⁴-⁻ⁿ]+", r"^{\g<0>}", text)
    text = re.sub("[₀-₉]+", r"_{\g<0>}", text)
    text = re.sub("[¼-¾⅐-⅞]", r" \g<0>", text)
    return unicodedata.normalize("NFKC", text).translate(_SYMBOLS)


def _without_fonts(text: str) -> str:
    done = ""
    while font := _FONT.search(text):
        length = closing_brace(text[font.end() :])
        if length < 0:
            break
        inner = _without_fonts(text[font.end() : font.end() + length])
        before = text[: font.start()]
        text = text[font.end() + length + 1 :]
        if font[1]:
            inner = _LETTERS.sub(_mark_word, inner)
        is_script = before.rstrip().endswith(("^", "_"))
        done += before + (f"{{{inner}}}" if is_script else f" {inner} ")
    return done + text


def _without_outer_braces(text: str) -> str:
    is_one_group = text.startswith("{") and closing_brace(text[1:]) == len(text) - 2
    return text[1:-1] if is_one_group and r"\choose" not in text else text


def _mark_word(letters: re.Match[str]) -> str:
    if not letters[1]:
        return letters[0]
    is_function = letters[1] in FUNCTIONS and letters[1] != "sec"
    return f"\\{letters[1]} " if is_function else f"\\text{{{letters[1]}}}"


def _mark_bare_word(letters: re.Match[str]) -> str:
    before = letters.string[: letters.start()][-20:]
    after = letters.string[letters.end() :]
    return _mark_word(letters) if letters[1] and _is_bare_word(letters[1], before, after) else letters[0]


def _is_bare_word(word: str, before: str, after: str) -> bool:
    if word == "m":
        return bool(re.search(r"\d $", before) and re.fullmatch(r"(\^\{?\d\}?|/s)?\.?\s*", after))
    if len(word) == 1:  # Only in a rate, as in "km/h" or "dollars a day".
        return word in "ahs" and bool(re.search(r"(?<![\\a-z])([a-z]{2,} |[a-z]{2,}/|m/)$", before))
    if len(word) == 2 and word not in (*FUNCTIONS, *_TOUCHING_UNITS, "or"):
        is_term = re.search(r"\S$|[-+=*] $", before) or re.match(r" ?[-+=]", after)
        return is_word(word) and not is_term
    if len(word) == 3 and re.search(r"[^\s(,]$|(?:[-+=*})]|\\[a-z]+\d*) $", before):  # As in 2abh.
        return word.lower() in KNOWN_WORDS
    return word in FUNCTIONS or is_word(word)


def _braced_fraction(fraction: re.Match[str]) -> str:
    top, bottom = (part if part.startswith("{") else f"{{{part}}}" for part in fraction.groups())
    return rf"\frac{top}{bottom}"


def _without_separators(text: str) -> str:
    """Removes thousands separators.

    In `(1,200)` the comma parts two numbers, unless the text puts a space after such commas.
    """
    text = _GROUPED_BY_SPACES.sub(lambda number: number[0].replace(" ", ""), text)
    if re.search(r"[(\[]|\\\{|\\langle", text) and ", " not in text:
        return text
    return _GROUPED.sub(lambda number: number[0].replace(",", ""), text)


def _mixed_number(mixed: re.Match[str]) -> str:
    whole, top, bottom = (int(part) for part in mixed.groups() if part)
    # With an improper fraction it could be a sum or a product. A space between digits keeps it from being read at all.
    return rf"\frac{{{whole * bottom + top}}}{{{bottom}}}" if top < bottom else f"{whole} {top}/{bottom}"


def _repeating_decimal(decimal: re.Match[str]) -> str:
    whole = decimal[1]
    fixed = decimal[2]
    period = decimal[3] or decimal[4]
    value = (int(whole + fixed) + Fraction(int(period), 10 ** len(period) - 1)) / 10 ** len(fixed)
    return rf"\frac{{{value.numerator}}}{{{value.denominator}}}"
