"""Decides whether two mathematical answers are the same. What takes algebra is handed to a callback."""

import dataclasses
import itertools
import re
from collections.abc import Callable, Sequence
from typing import Literal

from jaxrl.rewards.maths.notation import normalise, squeezed
from jaxrl.rewards.maths.quantities import as_number, as_quantity, has_finite_decimal, is_rounding
from jaxrl.rewards.maths.structure import (
    Choice,
    Members,
    Relation,
    as_choice,
    as_elements,
    as_interval,
    as_members,
    as_quotient,
    as_relation,
)

# Longer answers are equal only as text. This also bounds the time that the patterns can take.
MAX_LENGTH = 2000
Claim = Literal["equal", "multiple", "positive multiple"]
Algebra = Callable[[Claim, str, str], bool]
_INTEGER = re.compile(r"-?[0-9]{1,100}")
# The parser would skip or misread these.
_NO_ALGEBRA = re.compile(
    r"""
    \\text | ^[A-Z]{2,}$ | \\[hv]?phantom     # words, and what is not shown
    | (?<![\w\\{])[\d)][\dA-F)]*[ ]?_ | \{\d+_  # a number's base
    | [\d.][ ][\d.] | \.\d*\. | \{,\} | \de\d   # digits that are no plain number
    | [:'"] | \^\{?(T|\\top) | !!               # times, primes, transposes and double factorials
    """,
    re.VERBOSE,
)
_ZERO_DECIMALS = re.compile(r"(?<=\d)\.0+(?![\d\\.])")


def is_right(parts: Sequence[str], reference: str, algebra: Algebra) -> bool:
    """Whether an answer is right. If it has several parts, each has to give the reference, or all of them together."""
    is_each_right = len(parts) > 1 and all(are_equivalent(part, reference, algebra) for part in parts)
    return is_each_right or (bool(parts) and are_equivalent(", ".join(parts), reference, algebra))


def are_equivalent(answer: str, reference: str, algebra: Algebra) -> bool:
    if _INTEGER.fullmatch(answer) and _INTEGER.fullmatch(reference):
        return int(answer) == int(reference)
    if max(len(answer), len(reference)) > MAX_LENGTH:
        return answer.strip() == reference.strip()
    try:
        # Data sets store whole numbers as floats, and their 204.0 is no rounding of anything.
        return _Comparison(algebra).same(normalise(answer), _ZERO_DECIMALS.sub("", normalise(reference)))
    except RecursionError:
        return False


@dataclasses.dataclass(frozen=True)
class _Comparison:
    """Compares two answers from their outermost structure inwards. Every rule holds both ways round."""

    algebra: Algebra

    def same(self, ours: str, theirs: str) -> bool:
        if not (ours and theirs):
            return False
        if squeezed(ours) == squeezed(theirs):
            return True
        if self._same_choice(as_choice(ours), theirs) or self._same_choice(as_choice(theirs), ours):
            return True
        members = as_members(ours)
        their_members = as_members(theirs)
        if members or their_members:
            return self._same_members(members or Members([ours], set()), their_members or Members([theirs], set()))
        relation = as_relation(ours)
        their_relation = as_relation(theirs)
        if relation and their_relation:
            return self._same_relation(relation, their_relation)
        if lone := relation or their_relation:
            lone = as_interval(lone)
            return lone.is_equation and all(self.same(value, theirs if relation else ours) for value in lone.values)
        return self._same_quantity(ours, theirs)

    def _same_choice(self, choice: Choice | None, text: str) -> bool:
        if choice is None:
            return False
        if other := as_choice(text):
            captions_agree = not (choice.caption and other.caption) or self.same(choice.caption, other.caption)
            return choice.letter == other.letter and captions_agree
        return text.upper() == choice.letter or self.same(choice.caption, text)

    def _same_members(self, ours: Members, theirs: Members) -> bool:
        for named, other in ((ours.parts, theirs.parts), (theirs.parts, ours.parts)):
            names = _initials(named)
            if len(set(names)) > 1 and not _initials(other):  # As `x = 2, y = 3` beside `(2, 3)` or `2, 3`.
                point = as_elements(other[0]) if len(other) == 1 and re.fullmatch(r"\(.*\)", other[0]) else None
                is_point = names == sorted(names) and "or" not in ours.joints | theirs.joints
                return is_point and self._same_in_order(named, point.parts if point else other)
        are_conditions = any(re.search(r"[<>]|\\[lgn]e ", part) for part in (*ours.parts, *theirs.parts))
        if are_conditions and len(ours.joints | theirs.joints) > 1:
            return False
        unmatched = list(theirs.parts)
        if len(ours.parts) != len(unmatched):
            return False
        for part in ours.parts:
            match = next((other for other in unmatched if self.same(part, other)), None)
            if match is None:
                return False
            unmatched.remove(match)
        return True

    def _same_relation(self, ours: Relation, theirs: Relation) -> bool:
        bounds = as_interval(ours)
        their_bounds = as_interval(theirs)
        if bounds.name and bounds.name == their_bounds.name:
            pairs = itertools.product(bounds.values, their_bounds.values)
            if all(itertools.starmap(self.same, pairs)):
                return True
        if ours.operators != theirs.operators:
            return False
        if len(ours.sides) > 2:
            return self._same_in_order(ours.sides, theirs.sides)
        claim: Claim = "multiple" if ours.operators[0] in ("=", r"\ne") else "positive multiple"
        return self._by_algebra(claim, "({})-({})".format(*ours.sides), "({})-({})".format(*theirs.sides))

    def _same_in_order(self, ours: Sequence[str], theirs: Sequence[str]) -> bool:
        return len(ours) == len(theirs) and all(map(self.same, ours, theirs))

    def _same_quantity(self, ours: str, theirs: str) -> bool:
        quantities = as_quantity(ours), as_quantity(theirs)
        if len({quantity.unit for quantity in quantities if quantity.unit}) > 1:
            return False
        if self._same_value(*(quantity.value for quantity in quantities)):
            return True
        plain, percentage = sorted(quantities, key=lambda quantity: quantity.unit)
        if plain.unit or percentage.unit != ("percent",):
            return False
        return self._same_value(rf"\frac{{{percentage.value}}}{{100}}", plain.value)

    def _same_value(self, ours: str, theirs: str) -> bool:
        if squeezed(ours) == squeezed(theirs):
            return bool(ours)
        elements = as_elements(ours)
        their_elements = as_elements(theirs)
        if elements and their_elements:
            return elements.shape == their_elements.shape and self._same_in_order(elements.parts, their_elements.parts)
        if elements or their_elements:
            return False
        ours = as_quotient(ours)
        theirs = as_quotient(theirs)
        number = as_number(ours)
        their_number = as_number(theirs)
        if number is None or their_number is None:
            return self._by_algebra("equal", ours, theirs)
        return (
            number == their_number
            or (is_rounding(ours, their_number) and not has_finite_decimal(their_number))
            or (is_rounding(theirs, number) and not has_finite_decimal(number))
        )

    def _by_algebra(self, claim: Claim, ours: str, theirs: str) -> bool:
        # A letter that is set upright, such as e or i, is no word.
        ours, theirs = (re.sub(r"\\text\{([a-zA-Z])\}", r" \1", text) for text in (ours, theirs))
        return not (_NO_ALGEBRA.search(ours) or _NO_ALGEBRA.search(theirs)) and self.algebra(claim, ours, theirs)


def _initials(parts: Sequence[str]) -> list[str]:
    """Returns the names that the parts give values to. Those of roots, such as `x_1` and `x_2`, count as one."""
    relations = filter(None, map(as_relation, parts))
    return [relation.name.partition("_")[0] for relation in relations if relation.name]
