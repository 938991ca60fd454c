"""Lists the English words that say what a number means."""

import re


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


SCALES = {"dozen": 12, "hundred": 100, "thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}
NUMERALS = {
    word: value
    for value, word in enumerate(
        re.findall(
            r"\w+",
            "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen "
            "seventeen eighteen nineteen twenty",
        )
    )
}
FUNCTIONS = _words("sqrt pi sin cos tan cot sec csc arcsin arccos arctan sinh cosh tanh ln log exp")

# Each unit's own name comes first.
_UNIT_SPELLINGS = """
    meter m metre, centimeter cm centimetre, millimeter mm millimetre, kilometer km kilometre, inch in inches,
    foot ft feet, yard yd, mile mi, gram g, milligram mg, kilogram kg, pound lb lbs, ounce oz, liter l litre,
    milliliter ml millilitre, gallon gal, cup, second s sec, minute min, hour h hr hrs, day, week, month, year yr,
    dollar usd, cent, euro eur, yen, percent, degree deg, radian rad, celsius c, fahrenheit f, newton n, joule j,
    watt w, volt v, hertz hz, square sq, cubic cu, per a an each every, mph, kph, unit
"""
UNITS = {word: group.split()[0] for group in _UNIT_SPELLINGS.split(",") for word in group.split()}

# Before a number or after it, these make it a guess, a bound, or a part of another number.
QUALIFIERS = _words(
    """
    or nor not never cannot isn wasn aren except unless maybe perhaps possibly probably either neither wrong incorrect
    false than least most over under above below between beyond plus minus negative squared cubed factorial root power
    twice double triple half halves third thirds quarter quarters fourth fourths fifth fifths sixth sixths seventh
    sevenths eighth eighths ninth ninths tenth tenths hundredth hundredths thousandth thousandths divided multiplied
    mod modulo base binary octal hexadecimal repeating recurring ish bc bce doubled tripled halved negated exceed
    exceeds exceeding excluded excluding upward upwards onward onwards reciprocal sine cosine logarithm
    """
)
# These make a sentence of what follows a number, or change its size in a way that is not worked out.
_NO_UNITS = _words(
    """
    and but if is are was were be no on to at by as it so up out off then because about around approximately roughly
    approx nearly almost max maximum minimum etc am pm noon midnight thirty forty fifty sixty seventy eighty ninety
    score gross grand lakh lakhs crore crores myriad thou mil mill mille permille mln mio mn bil bln bn mrd trn tn
    remainder something anything any other otherwise
    """
)
# Large numbers in any spelling, and fractions such as "sixteenths".
_NUMBER_WORD = re.compile(r"[mbr]ill?i?[oó]n|illiard|(?:eleven|twelf|teen|tie)ths?$")
# In another case, these are variables or scales: a capital M may be a million.
_LETTER_UNITS = "mglsha" + "LNJWVCF"
KNOWN_WORDS = frozenset((*UNITS, *QUALIFIERS, *_NO_UNITS, *NUMERALS, *FUNCTIONS, "of", "yes", "odd"))


def scale_of(word: str) -> int | None:
    return SCALES.get(word.lower().removesuffix("s"))


def is_unit(word: str) -> bool:
    """Whether it may say what is counted. Any noun may, so this knows the words that may not."""
    if len(word) == 1:
        return word in _LETTER_UNITS
    if "-" in word:
        return all(len(part) == 1 or is_unit(part) for part in word.split("-"))
    word = word.lower()
    is_number = word.removesuffix("s") in NUMERALS or scale_of(word) or _NUMBER_WORD.search(word)
    return word.isascii() and not (is_number or word in QUALIFIERS or word in _NO_UNITS)


def is_word(letters: str) -> bool:
    """Whether bare letters spell a word, rather than a product such as `xyz`, `abc` or `ax`."""
    letters = letters.lower()
    if len(letters) < 3:
        return letters in KNOWN_WORDS
    return letters in UNITS or (bool(re.search("[aeiou]", letters)) and not set(letters) <= set("abcdxyz"))
