"""Whether two mathematical answers are the same, as far as that can be told without algebra."""

import re
from collections.abc import Callable
from fractions import Fraction

TOLERANCE = Fraction(1, 10_000)
# Longer answers are equal only as text. This also bounds the time that the patterns below can take.
MAX_LENGTH = 2000
_WRAPPER = r"\\(?:text(?:bf|it|rm|normal)?|math(?:rm|bf)|mbox|boxed)\s*\{([^{}]*)\}"
_REWRITES = (
    (r"(\\\\)|\\[ ,;:]|\\q?quad|~", r"\1 "),
    (r"\\(?:left|right)(?![a-z])|\\displaystyle|\\!|\\?\$|[€£¥]|(?<!\\)\\[()\[\]]", ""),
    (r"\^\s*(?:\\circ|\{\s*\\circ\s*\})|\\degree|°", ""),
    (r"\\[dt]frac", r"\\frac"),
    (r"\{,\}", ","),
    ("\N{MINUS SIGN}", "-"),
    (r"\.\s*$", ""),
    # A unit in a wrapper. Mathematical constants are set upright too.
    (
        rf"(?<=[\d}}])\s*(?!\\mathrm\{{[ei]\}})(?=\\(?:text|mathrm|mbox)\s*\{{[^\d{{}}]*\}}){_WRAPPER}(?:\^\{{?\d\}}?)?\s*$",
        "",
    ),
    (_WRAPPER, r"\1"),
    (r"^\s*[a-zA-Z]\s*=(?=[^=]*$)", ""),
)
_DECIMAL = r"(?:\d++\.?\d*+|\.\d++)"
_GROUPED = re.compile(r"[-+]?[1-9]\d{0,2}(?:(?:,\d{3})+|(?: \d{3})+)(?:\.\d+)?")
# Shorter words may be products, as in 2 xy.
_NO_UNIT = r"(?!(?:and|not|squared|cubed|dozen|hundred|thousand|[a-z]+illion)\b)"
_UNIT = rf"{_NO_UNIT}(?:[a-zA-Z]{{3,}}|[ckm]?m|[km]g|m[lL]|ft|in|lb|oz|hr|sq)"
_WITH_UNIT = re.compile(rf"([-+]?[\d.,/]+)\s+{_UNIT}(?:[ /](?:{_UNIT}|an?|[hs]))*(?:\^\{{?\d\}}?)?")
_NUMBER = re.compile(
    rf"(?P<sign>[-+]?)(?:(?P<plain>{_DECIMAL}(?:[eE][-+]?\d{{1,3}})?)(?:/(?P<under>{_DECIMAL}))?"
    rf"|\\frac\{{(?P<top>-?{_DECIMAL})\}}\{{(?P<bottom>-?{_DECIMAL})\}})"
)
# As a product, a word would equal its anagrams. As a mixed number, 1 2 would be 3.
_NO_ALGEBRA = re.compile(r"[a-zA-Z]{4,}|[\d.]++(?: [\d.]++)+")
_MATRIX = re.compile(r"\\begin\{([pb]?matrix)\}(.*)\\end\{\1\}", re.DOTALL)


def are_equivalent(answer: str, reference: str, algebra: Callable[[str, str], bool]) -> bool:
    """`algebra` decides for those parts that are neither the same text nor plain numbers."""
    if max(len(answer), len(reference)) > MAX_LENGTH:
        return answer.strip() == reference.strip()
    answer, reference = normalise(answer), normalise(reference)
    if not (answer and reference):
        return False
    if _squeezed(answer) == _squeezed(reference):
        return True
    if (ours := as_number(answer)) is not None and (theirs := as_number(reference)) is not None:
        return are_close(ours, theirs)
    if (parts := _elements(answer)) and (their_parts := _elements(reference)):
        pairs = zip(parts[1], their_parts[1], strict=True)
        return parts[0] == their_parts[0] and all(are_equivalent(*pair, algebra) for pair in pairs)
    return not (_NO_ALGEBRA.fullmatch(answer) or _NO_ALGEBRA.fullmatch(reference)) and algebra(answer, reference)


def normalise(text: str) -> str:
    for pattern, replacement in _REWRITES:
        text = re.sub(pattern, replacement, text)
    text = " ".join(text.split())
    if with_unit := _WITH_UNIT.fullmatch(text):
        text = with_unit[1]
    return re.sub("[, ]", "", text) if _GROUPED.fullmatch(text) else text


def as_number(text: str) -> Fraction | None:
    if not (match := _NUMBER.fullmatch(text)):
        return None
    top, bottom = Fraction(match["plain"] or match["top"]), Fraction(match["under"] or match["bottom"] or 1)
    return (-top if match["sign"] == "-" else top) / bottom if bottom else None


def are_close(answer: Fraction, reference: Fraction) -> bool:
    """Two whole numbers have to be equal, however large."""
    are_whole = answer.denominator == reference.denominator == 1
    return abs(answer - reference) <= (0 if are_whole else TOLERANCE * abs(reference))


def _squeezed(text: str) -> str:
    """A space between digits stays: 1 1/2 is not 11/2."""
    return re.sub(r"(?<!\d) | (?!\d)", "", text).casefold()


def _elements(text: str) -> tuple[object, list[str]] | None:
    """Returns the brackets and size of a tuple, an interval or a matrix, and what is in it."""
    if (matrix := _MATRIX.fullmatch(text)) and "\\begin" not in matrix[2]:
        rows = [row.split("&") for row in matrix[2].split("\\\\") if row.strip()]
        return list(map(len, rows)), [cell for row in rows for cell in row]
    depth, cuts = 0, [0]
    for place, char in enumerate(text[:-1]):
        depth += (char in "([{") - (char in ")]}")
        if not 0 < depth < 20:
            return None
        if char == "," and depth == 1:
            cuts.append(place)
    if len(cuts) == 1 or text[0] not in "([" or text[-1] not in ")]":
        return None
    return (text[0], len(cuts), text[-1]), [text[a + 1 : b] for a, b in zip(cuts, [*cuts[1:], -1], strict=True)]
