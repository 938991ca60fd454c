"""Finding the answer in a response or in a reference. Every search takes time linear in the text."""

import re

from jaxrl.rewards.config import AnswerForm

THINK, END_THINK = "<think>", "</think>"
FORMS: dict[AnswerForm, tuple[str, str]] = {
    "box": ("\\boxed{", "}"),
    "tags": ("<answer>", "</answer>"),
    "hashes": ("#### ", ""),
    "line": ("Answer: ", ""),
}
_LINE_MARKS = {
    "hashes": re.compile("####"),
    "line": re.compile(r"^[ \t*#]*+(?:final )?answer\**+[ \t]*+:", re.IGNORECASE | re.MULTILINE),
}
_ANSWER_IS = re.compile(r"\banswer is\b:?", re.IGNORECASE)
_DIGITS = r"(?:\d{1,3}(?:(?:,|\{,\}|,\\!)\d{3}(?!\d))++|\d++)"
# A dash after a word or a bracket subtracts, or joins a range.
_NUMBER = re.compile(
    rf"(?:(?<![\w)}}])[-\N{{MINUS SIGN}}](?:\\?\$)?)?"
    rf"(?:\\[dt]?frac\{{\d+\}}\{{\d+\}}|{_DIGITS}(?:\.\d+|/\d+)?|(?<![\w.])\.\d+)"
)
_WORD = re.compile(r"(?<![\\{a-zA-Z])[a-zA-Z]{2,}+(?![({])")


def after_thought(response: str) -> str | None:
    """Returns what follows the last `</think>`: everything if there is no thought, and None if one is left open."""
    rest = response.rpartition(END_THINK)[2]
    return None if THINK in rest else rest


def find_answer(text: str, form: AnswerForm) -> str | None:
    """Returns the last answer in this form; None if there is none, or if it is left open or empty."""
    if form in _LINE_MARKS:
        return _line_after(_LINE_MARKS[form], text)
    opening, closing = FORMS[form]
    _, found, rest = text.rpartition(opening)
    end = closing_brace(rest) if form == "box" else rest.find(closing)
    return rest[:end].strip() or None if found and end >= 0 else None


def guess_answer(text: str, form: AnswerForm) -> str | None:
    """Tries `form`, the other forms, what follows "answer is", and the last number."""
    for one in dict.fromkeys((form, *FORMS)):
        # Anywhere but on the last line, #### is more likely a heading.
        if answer := find_answer(_last_line(text) if one == "hashes" != form else text, one):
            return answer if one == "box" else _first_number_of_prose(answer)
    if line := _line_after(_ANSWER_IS, text):
        return _first_number_of_prose(line.partition(". ")[0])
    return next(reversed(_NUMBER.findall(text)), None)


def final_answer(reference: str) -> str:
    """A reference may be a worked solution, which ends as GSM8K's do or holds a box."""
    return find_answer(_last_line(reference), "hashes") or find_answer(reference, "box") or reference


def is_prose(text: str) -> bool:
    return len(_WORD.findall(text)) > 5


def in_form(answer: str, form: AnswerForm) -> str:
    return answer.join(FORMS[form])


def closing_brace(text: str) -> int:
    r"""Returns where the brace that is open at the start of `text` closes, or -1. `\{` and `\}` are no braces."""
    depth = 1
    for mark in re.finditer(r"\\.|[{}]", text):
        depth += (mark[0] == "{") - (mark[0] == "}")
        if depth == 0:
            return mark.start()
    return -1


def _line_after(mark: re.Pattern[str], text: str) -> str | None:
    *before, rest = mark.split(text)
    return rest.lstrip("* \t\r\n").partition("\n")[0].strip("* \t\r") or None if before else None


def _last_line(text: str) -> str:
    return text.rstrip().rpartition("\n")[2]


def _first_number_of_prose(answer: str) -> str:
    number = _NUMBER.search(answer)
    return number[0] if number and _WORD.search(answer) else answer
