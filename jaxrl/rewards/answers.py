"""Finds the marked answer in a response or in a reference. Every search takes time linear in the text."""

import re

from jaxrl.rewards.config import AnswerForm

FORMS: dict[AnswerForm, tuple[str, str]] = {
    "box": ("\\boxed{", "}"),
    "tags": ("<answer>", "</answer>"),
    "hashes": ("#### ", ""),
    "line": ("Answer: ", ""),
}
BOX = re.compile(r"\\(?:boxed|fbox)\s*+\{")
_OPENINGS = {"box": BOX, "tags": re.compile("<answer>")}
_LINE_MARKS = {
    "hashes": re.compile("####"),
    "line": re.compile(r"^[ \t*#]*+(?:final )?answer\**+[ \t]*+:", re.IGNORECASE | re.MULTILINE),
}
_BRACE = re.compile(r"\\.|[{}]")
_WORD = re.compile(r"(?<![\\{a-zA-Z])[a-zA-Z]{2,}+(?![({])")
_SENTENCE_END = re.compile(
    r"[.!?](?<!i\.e\.)(?<!e\.g\.)(?<!approx\.)(?<!resp\.)(?<!vs\.)[$*)\]\\]*+\s|\n(?![ \t]*+(?:[-*]|\d++[.)])\s)"
)
# A sentence of these words alone goes on with a list of guesses.
_LINKS = re.compile(r"(?i)or|and|also|else|maybe|perhaps|possibly|alternatively|it|is|be|could|might|may|answer")
_DENIAL = re.compile(r"[nN](?:(?<!\w.)(?i:ot)|'t|(?<=\\n)eq?)(?: be| equal to)?[\s$*]*+(?:\\[(\[]\s*+)?$")
_SCALE = re.compile(r"(?i)(?:[ $*]|\\[)\] ,]|\\text\{)*+((?:dozen|hundred|thousand|[bm]illion|trillion)s?)\b")
_BLANK = re.compile(
    r"""(?:
    [\s{}$~._\u200b-\u200f\u2060\ufeff] | \\[ ,;:!_()\[\]\\] | \\\Z
    | \\(?:[hv]?phantom|[hv]space\*?|(?:text)?color)\{(?:[^{}]|\{[^{}]*+\})*+\}
    | \\(?:q?quad|[a-z]*space|[a-z]*style|text\w*+|math\w++|mbox|boxed|underline|[lc]?dots)
    )*+""",
    re.VERBOSE,
)
_DISPLAY = re.compile(r"\$\$.+?\$\$|\\\[.+?\\\]", re.DOTALL)
# Between two operands, the stars are a power.
_BOLD = re.compile(r"(?<![\w)])\*\*|\*\*(?![\w(-])")
_BOX_WITHOUT_BRACES = re.compile(r"\\boxed ?(\d)(?=\.?\$)")


def find_answer(text: str, form: AnswerForm) -> str | None:
    """Returns the last answer in this form, as a list if it has several parts."""
    return ", ".join(find_parts(text, form)) or None


def find_parts(text: str, form: AnswerForm) -> list[str]:
    """Returns the last answer in this form; nothing if it is left open, empty or denied.

    Different boxes or tags in the closing sentence are parts of one answer, so a list of guesses is no right one.
    """
    if form in _LINE_MARKS:
        return _line_after(_LINE_MARKS[form], text)
    marked = _marked(text, form)
    if not marked:
        return []
    *earlier, (before, last, after) = marked
    if is_empty(last) or _DENIAL.search(before[-30:]):
        return []
    scale = _SCALE.match(after)
    parts = [rf"{last} \text{{ {scale[1]}}}" if scale else last]
    for gap, part, _ in reversed(earlier):
        if _starts_sentence(before):
            break
        if not is_empty(part):
            parts.append(part)
        before = gap
    return list(dict.fromkeys(reversed(parts)))


def final_answer(reference: str) -> str:
    """Returns a reference's answer. A reference may be a worked solution, which ends as GSM8K's do or holds a box."""
    braced = _BOX_WITHOUT_BRACES.sub(r"\\boxed{\1}", reference)  # As some of MATH's have it.
    return find_answer(last_line(reference), "hashes") or find_answer(braced, "box") or reference


def is_empty(answer: str) -> bool:
    return bool(_BLANK.fullmatch(answer))


def is_prose(text: str) -> bool:
    return len(_WORD.findall(text)) > 5


def in_form(answer: str, form: AnswerForm) -> str:
    return answer.join(FORMS[form])


def closing_brace(text: str) -> int:
    r"""Returns where the brace that is open at the start of `text` closes, or -1. `\{` and `\}` are no braces."""
    depth = 1
    for mark in _BRACE.finditer(text):
        if mark[0] == "{":
            depth += 1
        elif mark[0] == "}":
            depth -= 1
        if depth == 0:
            return mark.start()
    return -1


def last_line(text: str) -> str:
    return text.rstrip().rpartition("\n")[2]


def _line_after(mark: re.Pattern[str], text: str) -> list[str]:
    *before, rest = mark.split(text)
    rest = rest.lstrip("* \t\r\n")
    line = _BOLD.sub("", rest.partition("\n")[0]).strip("*` \t\r")
    if is_empty(line) and (display := _DISPLAY.match(rest)):
        line = display[0]
    return [line] if before and not is_empty(line) else []


def _marked(text: str, form: AnswerForm) -> list[tuple[str, str, str]]:
    """Returns what each box or tag holds, between the text before it and after it. One left open holds nothing."""
    closing = FORMS[form][1]
    marked = []
    before, *pieces = _OPENINGS[form].split(text)
    for piece in pieces:
        end = closing_brace(piece) if form == "box" else piece.find(closing)
        if end >= 0:
            content = piece[:end].strip()
            after = piece[end + len(closing) :]
        else:
            content = ""
            after = piece
        marked.append((before, content, after))
        before = after
    return marked


def _starts_sentence(gap: str) -> bool:
    """Whether the text between two answers ends one sentence, and begins another that says something."""
    sentences = map(_WORD.findall, _SENTENCE_END.split(gap)[1:])
    return any(not all(map(_LINKS.fullmatch, words)) and words[0].lower() != "or" for words in sentences)
