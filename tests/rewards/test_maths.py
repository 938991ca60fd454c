import gc
import json
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal
from fractions import Fraction
from pathlib import Path

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxrl.errors import RewardError
from tests import tiny
from tests.rewards.scoring import make_reward_manager, rows_with, score, scores_of

CASES = [
    json.loads(line) for line in Path(__file__).with_name("cases").joinpath("math.jsonl").read_bytes().splitlines()
]
SAME = [
    (r"\$1,200.00", "1200"),
    (r"1{,}200", "#### 1,200"),
    (r"10,\!000", 10000),
    (r"x = -\dfrac{1}{2}.", -0.5),
    (r"18 \text{ dollars}", "18"),
    (r"5 cm^2", r"5\text{ cm}^2"),
    ("12 apples a day", "12"),
    (r"90^\circ", "90"),
    (r"\text{(B)}", "(b)"),
    ("0.33333", r"\frac13"),
    (r"50\%", "50"),
    (r"50\%", "1/2"),
    (r"\left( 0.5, \sqrt{4} \right]", r"(\frac{1}{2},2]"),
    (r"\begin{bmatrix} 0.5 & 2x \\ 1 & 0 \end{bmatrix}", r"\begin{pmatrix}1/2&x+x\\1&0\end{pmatrix}"),
    (r"\{2, 1\}", r"\{1,2\}"),
    (r"(x+1)^2", "x^2+2x+1"),
    (r"\frac{\sqrt{2}}{2}", r"\frac{1}{\sqrt2}"),
    (r"1\frac{1}{2}", "1.5"),
    (r"2 \times 10^{-7}", "0.0000002"),
    (r"2^{10}", "1024"),
    (r"(-\infty, 1) \cup (2, \infty)", r"(2,\infty)\cup(-\infty,1)"),
    ("3", ["2", "3"]),
    ("2 + 16 = 18", "18"),
    ("3.1416", r"\pi"),
    (r"\sqrt{2}", "1.414"),
    ("0.6667", "2/3"),
    (r"\$7 \text{ million}", "7,000,000"),
    ("2 dozen eggs", "24"),
    (r"40 \text{ centimeters}", "40cm"),
    (r"60 \text{ mph}", r"60 \text{ miles per hour}"),
    (r"9 \text{ square feet}", r"9\,\mathrm{ft}^2"),
    (r"12 \text{ km/h}", "12"),
    (r"9.8 \text{ m/s}^2", "9.8"),
    (r"-\$5", r"-5 \text{ dollars}"),
    (r"25^\circ C", "25"),
    (r"8:00 \text{ PM}", "8 p.m."),
    ("08:15", "8:15"),
    ("2:4", "1:2"),
    ("5:12", "5/12"),
    ("2:4:6", "1:2:3"),
    (r"1 : \sqrt{2}", r"\frac{\sqrt{2}}{2}"),
    ("2x = 12", "x = 6"),
    ("y = x", "x = y"),
    (r"x = \frac12 = 0.5", "1/2"),
    (r"\sqrt{2} \approx 1.4142", r"\sqrt2"),
    ("f(x) = x(x + 1)^2", "x^3 + 2x^2 + x"),
    (r"\theta = 30^{\circ}", "30"),
    ("(x, y) = (2, 3)", "(2,3)"),
    ("x = 2, y = 3", "(2, 3)"),
    ("y = 3, x = 2", "x=2, y=3"),
    (r"x = 2 \text{ or } x = 3", "3, 2"),
    (r"x_1 = 2, x_2 = 3", "3, 2"),
    (r"x \in \{1, 2\}", "x = 2, x = 1"),
    (r"x = \pm 2", "-2, 2"),
    (r"\frac{1 \pm \sqrt5}{2}", r"\frac{1-\sqrt5}{2}, \frac{1+\sqrt5}{2}"),
    (r"x < 1 \text{ or } x \geq 2", r"(-\infty, 1) \cup [2, +\infty)"),
    (r"\{x \mid x > 3\}", r"(3, \infty)"),
    ("2x > 6", "3 < x"),
    (r"x \in \mathbb{R}", r"(-\infty, \infty)"),
    (r"\{\}", r"\emptyset"),
    ("(1,200)", "(1, 200)"),
    (r"\frac{1,000}{8}", "125"),
    (r"(1+i)^2", "2i"),
    (r"e^{\ln 3}", "3"),
    (r"\log_2 8", "3"),
    (r"\log_{10}(1000)", "3"),
    (r"\binom{5}{2}", "10"),
    ("5!", "120"),
    ("2(3)(4)", "24"),
    ("sqrt(8)", r"2\sqrt2"),
    ("2*pi", r"2\pi"),
    ("2**-1", "0.5"),
    (r"\sin^2 x + \cos^2 x", "1"),
    (r"\sqrt{3 + 2\sqrt2}", r"1 + \sqrt2"),
    ("yx + 2ax", "x(y + 2a)"),
    ("ax + by", "yb + xa"),
    ("ad - bc", "-cb + ad"),
    (r"\mathbf{\frac{3}{4}}", ".75"),
    (r"-2\frac{1}{4}", "-2.25"),
    ("1½", "1.5"),
    (r"0.1\overline{6}", "1/6"),
    ("seven", "7"),
    ("No", r"\text{no}"),
    ("C) 48", "48"),
    (r"\text{(C)}", "C"),
    ("1e-07", 1e-7),
    ("4", r"We get $\boxed{2 + 2}$ in the end."),
    ("9", r"There are $\boxed 9$ of them."),
    ("204", "204.0"),
    ("73", "073"),
    ("12", r"12^{\mathrm{th}}\ \text{grade}"),
    ("3rd", r"3^{\text{rd}}"),
    ("21st", "21"),
    ("12^{th}", "12"),
    *((rf"{font}{{18}}", "18") for font in ("", r"\underline", r"\color{red}", r"\textcolor{red}", r"\large")),
    *((rf"18{unit}", "18") for unit in (r"/\text{day}", r"\text{ T-shirts}", r"\text{ (dollars)}", "¢", r"\text{ N}")),
    (r"\bf 18 \hspace{2mm} \text{m}", "18"),
    (r"1 \text{ point}", "1"),
    (r"\frac12 cup", "0.5"),
    (r"{10 \choose 2}", "45"),
    (r"\frac12 abh", r"\frac{h b a}{2}"),
    ("2e - 1", "-1 + 2e"),
    (r"\sqrt[3]{-8}", "-2"),
    (r"\sqrt[3]{-2}", r"-\sqrt[3]{2}"),
    (r"\text{Option C}", "C"),
    (r"\vec{v} = \begin{pmatrix} 0.2 \\[4pt] -3 \end{pmatrix}", r"\left(\begin{array}{c} 1/5 \\ -3 \end{array}\right)"),
]
DIFFERENT = [
    ("100001", "100000"),
    (r"10^{20} + 1", r"10^{20}"),
    ("0.333", "1/3"),
    ("50", "0.5"),
    ("0.18", "18"),
    (r"1 \times 10^{-7}", r"2 \times 10^{-7}"),
    ("-4", "4"),
    ("1,2", "12"),
    ("1 1/2", "11/2"),
    ("(1, 2)", "(1, 2]"),
    ("(1, 2)", "(2, 1)"),
    ("(1, 2)", "(1, 2, 3)"),
    (r"\begin{pmatrix} 1 & 2 \end{pmatrix}", r"\begin{pmatrix} 1 \\ 2 \end{pmatrix}"),
    ("5 or 6", "6"),
    (r"5 \text{ or } 6", "5"),
    ("5, 6", "6"),
    ("17=18", "18"),
    ("x = 2 + 15 = 18", "18"),
    ("2 x", "2"),
    ("2t", "2"),
    ("5 million", "5"),
    ("1 2", "3"),
    ("seat", r"\text{east}"),
    ("3 m", "3 n"),
    (r"2\pi", "2"),
    (r"2\mathrm{i}", "2"),
    ("1/0", "0"),
    (r"\frac{", "1"),
    ("x + 1", "y + 1"),
    ("(" * 3000 + "1" + ")" * 3000, "2"),
    ("9" * 5000, "9"),
    ("3.14159", "3.1416"),
    ("3.1415", r"\pi"),
    ("3.14", r"\pi"),
    ("0.6666", "2/3"),
    ("3333", "10000/3"),
    ("0.06250", "0.062501"),
    ("1.000", r"\sin^2 1 + \cos^2 1 + 0.0001"),
    (r"\pi + 10^{-30}", r"\pi"),
    ("a + b = 18", "18"),
    ("2x = 18", "18"),
    ("y = 6", "x = 6"),
    ("X = 6", "x = 6"),
    ("1 = 2", "3 = 5"),
    ("x^2 = 4", "x = 2"),
    ("x = 3, y = 2", "(2, 3)"),
    ("x = 3, y = 2", "2, 3"),
    ("x = 3, y = 2", "x = 2, y = 3"),
    ("x > 6", "6"),
    (r"x \neq 6", "6"),
    (r"x \neq 6", "x = 6"),
    ("y > 3", "x > 3"),
    ("-x > -3", "x > 3"),
    (r"x > 1 \text{ or } x < 2", r"x > 1 \text{ and } x < 2"),
    (r"\pm 2", "2"),
    ("1, 1, 2", "1, 2, 2"),
    ("1, 200", "1,200"),
    ("3{,}5", "35"),
    ("3{,}5", "3"),
    *((rf"7 \text{{ {words}}}", "7") for words in ("billion", "Thousands", "k", "M", "lakh", "Millionen", "dozen")),
    *((rf"7 \text{{ {words}}}", "7") for words in ("at least", "squared", "tenths", "and a half", "is wrong", "pi")),
    *((rf"7 \text{{ {words}}}", "7") for words in ("below zero", "times ten", "p.m.", "BC", "x", "万", "apples or so")),
    *((words, "7") for words in ("7k", "7 xyz", "7mg", "not 7", "about 7", "7+", "7!", "7...", "7_8", "7'", "$7M")),
    (r"\text{more than } 7", "7"),
    (r"\$5", r"5 \text{ cents}"),
    ("€5", r"\$5"),
    (r"5 \text{ cm}", r"5 \text{ cm}^2"),
    (r"5 \text{ km}", r"5 \text{ km/h}"),
    (r"25^\circ C", r"25^\circ F"),
    (r"30^\circ", r"30 \text{ radians}"),
    (r"\sin 30^\circ", r"\sin 30"),
    ("10:30", "1/3"),
    ("1:05", "1/5"),
    ("3:30:30", "1:10:10"),
    ("1:2:3", "1/6"),
    ("101_2", "101"),
    ("101_2 + 1", "102"),
    (r"2\frac{3}{2}", "3.5"),
    ("2²", "22"),
    ("I", "i"),
    ("E", "e"),
    ("x'", "x"),
    ("f(x) + f(y)", "f(x + y)"),
    ("on", "no"),
    ("BCA", "ABC"),
    ("(C) or (D)", "C"),
    ("(C) 48, (D) 50", "C"),
    ("(C) is wrong", "C"),
    ("(C) 48", "(C) 50"),
    ("(a)(b + c)", "a"),
    (r"\int_0^1 2x dx", "1"),
    (r"\sum_{k=1}^{3} k", "6"),
    (r"\frac{1}{0}", r"\frac{2}{0}"),
    ("{" * 900 + "}" * 900, "2"),
    ("2e - 1", "0.2"),
    ("3e + 2", "300"),
    ("2e3", "6e"),
    ("1.2.3", "0.36"),
    ("3!!", "720"),
    (r"\phantom{5}", "5"),
    *((product, "2") for product in ("2abh", "2uvw", r"2\text{n}", r"2\mathrm{a}", r"2 \text{ times n}")),
    (r"\frac12 abh", "1/2"),
    (r"4\pi kqe", r"4\pi"),
    *((rf"7 \text{{ {words}}}", "7") for words in ("mln", "bil", "millones", "milioni", "sixteenths", "twelfths")),
    *((rf"7 \text{{ {words}}}", "7") for words in ("doubled", "upwards", "excluded", "thirty-seconds", "permille")),
    (r"2 + 3 \text{ million}", "5000000"),
    (r"2 + 3\%", "0.05"),
    (r"x = 2 \text{ or } y = 3", "(2, 3)"),
    ("(A) BCD", "A"),
]


@pytest.fixture(scope="module")
def strict():
    return make_reward_manager({"name": "math", "concurrency": 1})


@pytest.fixture(scope="module")
def lenient():
    return make_reward_manager({"name": "math", "concurrency": 1, "lenient": True})


def workers():
    return {child.pid for child in psutil.Process().children() if "jaxrl.rewards.maths.algebra" in child.cmdline()}


@pytest.mark.parametrize(("answer", "reference"), SAME)
def test_equivalent_answers_score_1(strict, answer, reference):
    assert score(strict, rf"So \boxed{{{answer}}}.", reference) == 1


@pytest.mark.parametrize(("answer", "reference"), DIFFERENT, ids=lambda text: text[:30])
def test_other_answers_score_0(strict, answer, reference):
    assert score(strict, rf"So \boxed{{{answer}}}.", reference) == 0
    assert score(strict, rf"So \boxed{{{reference}}}.", answer) == 0


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["kind"])
def test_known_cases(strict, lenient, case):
    assert score(lenient, case["completion"], case["answer"]) == case["score"]
    assert "options" in case or score(strict, case["completion"], case["answer"]) == case["score"]


@pytest.mark.parametrize(
    ("text", "reference", "want"),
    [
        ("\\boxed{11}\n\\boxed{12}\n\n\\boxed{13}", "13", 0),
        (r"It is \boxed{11}. Or \boxed{12}. Or maybe \boxed{13}.", "13", 0),
        ("Options:\n- first \\boxed{12}\n- second \\boxed{13}", "13", 0),
        (r"\boxed{12}\fbox{13}", "13", 0),
        (r"It is $\boxed{1}$, $\boxed{200}$.", "1,200", 0),
        (r"It is not $\boxed{13}$.", "13", 0),
        (r"It is $\boxed{7}$ million.", "7", 0),
        (r"It is $\boxed{7}$ million.", "7000000", 1),
        (r"It is \boxed{1/2}, that is, \boxed{0.5}.", "0.5", 1),
        (r"So $x = \boxed{8}$ or $x = \boxed{-3}$.", "-3, 8", 1),
        ("Is it \\boxed{12}?\nFinal answer: \\fbox{13}", "13", 1),
        (r"\boxed{\boxed{13}}", "13", 1),
        (r"Put it in \boxed{}: \boxed{13}", "13", 1),
        (r"\boxed{13}. Then \boxed{", "13", 0),
        (r"It is \boxed{12}, i.e. twelve, or \boxed{13}.", "13", 0),
        ("It is either\n$$\\boxed{12}$$\nor, if order matters,\n$$\\boxed{13}$$", "13", 0),
        (r"It is \boxed{12}. Or did I miss one? Counting again gives \boxed{13}.", "13", 1),
    ],
)
def test_the_closing_sentence_holds_the_answer(strict, text, reference, want):
    assert score(strict, text, reference) == want


@pytest.mark.parametrize(
    "line", [" **18**.", " **18** apples", " `18`", " 2 * 3**2", "\n$$\n18\n$$", "**\n\\[\n\\boxed{18}\n\\]\nDone."]
)
def test_a_line_s_answer_may_be_set_in_markdown(line):
    reward_manager = make_reward_manager({"name": "math", "answer_form": "line", "concurrency": 1})
    assert scores_of(reward_manager, rows_with(18, 19), [f"So.\nAnswer:{line}"] * 2).total.tolist() == [1, 0]


def test_a_whole_reference_that_is_stored_as_a_float_is_no_rounding(strict):
    assert score(strict, r"\boxed{\sqrt{41617}}", 204.0) == 0
    assert score(strict, r"\boxed{204.0}", r"\sqrt{41617}") == 1


@pytest.mark.parametrize(
    ("text", "right", "wrong"),
    [
        ("The answer is 3. \\boxed{4} or 5", "4", "3"),
        ("#### Step 1\nThe answer is $1,200 a day. That took 3 steps.", "1200", "3"),
        (r"The answer is $\sqrt{2}$.", r"\sqrt2", "2"),
        ("The answer is **12** because 3 * 4 = 12.", "12", "3"),
        ("The answer is 2 + 3.", "5", "2"),
        ("The answer is:\n\\[\n\\frac{1}{2}\n\\]", "0.5", "1"),
        ("the answer is: Paris", "paris", "Rome"),
        ("The answer is (B).", "B", "A"),
        ("Answer: 18 apples", "18", "18 pears"),
        ("<answer>She has 8 million now.</answer>", "8000000", "8"),
        ("It fell by 3 and is now -1,200.5.", "-1200.5", "1200.5"),
        (r"so \frac{3}{4} of them", "0.75", "4"),
        ("She sells 9 eggs * $2 = $18 every day.", "18", "2"),
        ("It costs $5 and he pays $20.", "20", "5"),
        ("It is 40 km away.", "40", "40 cm"),
        ("We meet at 8:15 a.m. today", "8:15 am", "8:15 pm"),
        ("That leaves 3 1/2 cups", "3.5", "1/2"),
        ("The area is 2x + 1.", "1 + 2x", "1"),
        ("The point is (2, 5).", "(2, 5)", "5"),
        ("There are 5! ways.", "120", "5"),
        ("We find x = 4.", "4", "y = 4"),
        ("So 2x = 18.", "x = 9", "18"),
        ("pages 10-12", "-2", "12"),
        ("He has 7 more apples than Tom.", "7", "8"),
        ("He has 7 left over.", "7", "8"),
        *((f"It {text}.", None, "7") for text in ("is 6 or else it must be 7", "exceeds 7", "is two hundred 7")),
        *((f"The answer is {text}.", None, "7") for text in ("7 eggs in the box or 8", "not at all going to be 7")),
        *((f"It is {hedged}.", None, "7") for hedged in ("6 or 7", "more than 7", "at least 7", "6, 7", "5 to 7")),
        *((f"It is {piece}.", None, "7") for piece in ("2 out of 7", "minus 7", "7 squared", "half of 7", "x > 7")),
        *((f"It is {piece}.", None, "7") for piece in ("1 hour and 7 minutes", "7 and a half", "sqrt(7)", "7k")),
        *((f"The answer is {hedged}.", None, "7") for hedged in ("7 or 8", "7, maybe 8", "7 (or 8)", "7 to 9")),
        *((text, None, "7") for text in ("It isn't 7.", "#### 7 or 8", "Answer: not 7", r"\boxed{7", "no idea")),
    ],
)
def test_a_lenient_search_takes_a_whole_expression(lenient, text, right, wrong):
    assert right is None or score(lenient, text, right) == 1
    assert score(lenient, text, wrong) == 0


def respellings(number):
    """Of a `Decimal`, worked out without jaxrl."""
    fraction, sign = Fraction(number), "-" * (number < 0)
    yield from (f"{number:,f}", f"{number:,f}".replace(",", "{,}"), f"{number:.5f}", f"{number:e}", f"x = {number:f}.")
    yield from (rf"\mathbf{{{number:f}}}", rf"{sign}\${abs(number):f}", rf"{number:f} \text{{ apples}}")
    yield rf"{sign}\dfrac{{{3 * abs(fraction.numerator)}}}{{{3 * fraction.denominator}}}"
    yield rf"{number / 1000:f} \text{{ thousand}}"
    yield rf"\left({number - 1:f}\right) + 1"


def mutations(number):
    """Yields responses that are wrong for that many meters."""
    last_place = Decimal(1).scaleb(number.as_tuple().exponent)
    for wrong in (number + last_place, number + last_place / 10**5, -number, 10 * number, number / 100):
        yield rf"\boxed{{{wrong:f}}}"
    for words in ("cm", "square meters", "million", "hundred meters", "or more"):
        yield rf"\boxed{{{number:f} \text{{ {words}}}}}"
    yield rf"\boxed{{{number + 1:f}}} or \boxed{{{number:f}}}"
    yield rf"\boxed{{{number:f}}}, \boxed{{{number + 1:f}}}"


NUMBERS = st.builds(
    lambda digits, point: Decimal(digits).scaleb(-point), st.integers(-(10**9), 10**9), st.integers(0, 4)
)


@given(NUMBERS.filter(bool))
def test_a_right_answer_scores_1_however_it_is_spelt_and_0_once_it_is_changed(strict, number):
    for spelling in respellings(number):
        assert score(strict, rf"\boxed{{{spelling}}}", f"{number:f}") == 1, spelling
    for response in mutations(number):
        assert score(strict, response, rf"{number:f} \text{{ m}}") == 0, response


@given(st.integers(1, 10**4), st.sampled_from([3, 7, 11, 13]), st.integers(1, 8))
def test_a_decimal_stands_for_a_fraction_only_if_it_is_rounded_rightly_and_finely(strict, top, bottom, places):
    rounded = round(Decimal(top) / bottom, places)
    is_fair = len(rounded.as_tuple().digits) >= 4 or top % bottom == 0
    assert score(strict, rf"\boxed{{{rounded:f}}}", f"{top}/{bottom}") == is_fair
    assert score(strict, rf"\boxed{{{rounded + Decimal(1).scaleb(-places):f}}}", f"{top}/{bottom}") == 0


@given(st.lists(st.sampled_from([*"12x.,-^_{}()[]$&=:<%* \n", " or ", "answer is ", r"\pm", r"\(", "²"])).map("".join))
def test_nonsense_is_never_an_error_for_a_lenient_search(lenient, nonsense):
    assert score(lenient, nonsense, r"7\sqrt{3}") == 0


@given(st.lists(st.sampled_from([*"12x.,-^_{}()[]$&= ", r"\frac", r"\sqrt", r"\text{", r"\\", "\0", "é"])).map("".join))
def test_nonsense_is_scored_and_never_an_error(strict, nonsense):
    assert score(strict, rf"\boxed{{{nonsense}}}", r"7\sqrt{3}") == 0


def test_the_score_is_the_same_from_any_thread(strict):
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(lambda text: score(strict, text, "2x"), [r"\boxed{x+x}", r"\boxed{x}"])) == [1, 0]


def test_endless_arithmetic_scores_0_and_leaves_no_process():
    before, reward_manager = workers(), make_reward_manager({"name": "math", "timeout": 0.5, "concurrency": 1})
    texts = [r"\boxed{9^{9^{9^{9}}}}", r"\boxed{9^9^9^9}", r"\boxed{\sqrt{4}}", "2"]
    scores = scores_of(reward_manager, rows_with(2, 2, 2, 2), texts)
    assert scores.total.tolist() == [0, 0, 1, 0]
    assert scores.metrics["reward/math/timed_out"] >= scores.metrics["reward/math/no_answer"] == 0.25
    assert len(workers() - before) == 1
    del reward_manager
    gc.collect()
    assert workers() <= before


def test_a_verifier_that_cannot_start_is_an_error_and_not_a_0(tmp_path, monkeypatch):
    (tmp_path / "latex2sympy2_extended.py").write_text("raise ImportError('a broken install')")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(RewardError, match=r"rewards\.0 \(math\).*a broken install"):
        score("math", r"\boxed{x}", "y")


def test_gsm8k():
    if not (file := tiny.ROOT.parent / "shared/data/gsm8k/test.jsonl").exists():
        pytest.skip("GSM8K is not part of the repository")
    solutions = [json.loads(line)["answer"] for line in file.read_text().splitlines()]
    rows, strict, lenient = (
        rows_with(*solutions),
        make_reward_manager("math"),
        make_reward_manager({"name": "math", "lenient": True}),
    )
    workings, finals = zip(*(solution.split("#### ") for solution in solutions), strict=True)
    assert scores_of(lenient, rows, solutions).total.sum() == len(rows) == 1319
    assert scores_of(strict, rows, [rf"\boxed{{{final}}}" for final in finals]).total.sum() == 1319
    assert scores_of(strict, rows, solutions).total.sum() == 0
    numbers = [Decimal(final.replace(",", "")) for final in finals]
    for changed in ([n + 1 for n in numbers], [-n for n in numbers], [f"{n} million" for n in numbers]):
        texts = [f"{working}#### {number}" for working, number in zip(workings, changed, strict=True)]
        assert scores_of(lenient, rows, texts).total.sum() == 0
    in_meters = rows_with(*(rf"{number} \text{{ m}}" for number in numbers))
    for place, texts in enumerate(zip(*map(mutations, numbers), strict=True)):
        changes_unit = place in (5, 6)
        assert scores_of(strict, in_meters if changes_unit else rows, texts).total.sum() == 0
