import gc
import json
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxrl.errors import RewardError
from tests import tiny
from tests.rewards.scoring import make_scorer, rows_with, score, scores_of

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
    ("3.14159", "3.1416"),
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
    ("a + b = 18", "18"),
    ("4", r"We get $\boxed{2 + 2}$ in the end."),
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
]


@pytest.fixture(scope="module")
def strict():
    return make_scorer({"name": "math", "concurrency": 1})


def workers():
    return {child.pid for child in psutil.Process().children() if "jaxrl.rewards.algebra" in child.cmdline()}


@pytest.mark.parametrize(("answer", "reference"), SAME)
def test_equivalent_answers_score_1(strict, answer, reference):
    assert score(strict, rf"So \boxed{{{answer}}}.", reference) == 1


@pytest.mark.parametrize(("answer", "reference"), DIFFERENT, ids=lambda text: text[:30])
def test_other_answers_score_0(strict, answer, reference):
    assert score(strict, rf"So \boxed{{{answer}}}.", reference) == 0


@given(st.fractions(-(10**6), 10**6, max_denominator=50), st.integers(1, 9), st.sampled_from([0, 1e-5, 1e-3, 1]))
def test_numbers_are_equal_within_a_relative_tolerance(strict, reference, factor, error):
    answer = reference * (1 + Fraction(str(error)))
    written = rf"\boxed{{\frac{{{answer.numerator * factor}}}{{{answer.denominator * factor}}}}}"
    are_whole = answer.denominator == reference.denominator == 1
    assert score(strict, written, str(reference)) == (answer == reference or (error < 1e-4 and not are_whole))


@given(st.lists(st.sampled_from([*"12x.,-^_{}()[]$&= ", r"\frac", r"\sqrt", r"\text{", r"\\", "\0", "é"])).map("".join))
def test_nonsense_is_scored_and_never_an_error(strict, nonsense):
    assert score(strict, rf"\boxed{{{nonsense}}}", r"7\sqrt{3}") == 0


def test_the_score_is_the_same_from_any_thread(strict):
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(lambda text: score(strict, text, "2x"), [r"\boxed{x+x}", r"\boxed{x}"])) == [1, 0]


def test_endless_arithmetic_scores_0_and_leaves_no_process():
    before, scorer = workers(), make_scorer({"name": "math", "timeout": 0.5, "concurrency": 1})
    texts = [r"\boxed{9^{9^{9^{9}}}}", r"\boxed{9^9^9^9}", r"\boxed{\sqrt{4}}", "2"]
    scores = scores_of(scorer, rows_with(2, 2, 2, 2), texts)
    assert scores.total.tolist() == [0, 0, 1, 0]
    assert scores.metrics["reward/math/timed_out"] >= scores.metrics["reward/math/no_answer"] == 0.25
    assert len(workers() - before) == 1
    del scorer
    gc.collect()
    assert workers() <= before


def test_a_verifier_that_cannot_start_is_an_error_and_not_a_0(tmp_path, monkeypatch):
    (tmp_path / "math_verify.py").write_text("raise ImportError('a broken install')")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(RewardError, match=r"rewards\.0 \(math\).*a broken install"):
        score("math", r"\boxed{x}", "y")


def test_gsm8k(strict):
    if not (file := tiny.ROOT.parent / "shared/data/gsm8k/test.jsonl").exists():
        pytest.skip("GSM8K is not part of the repository")
    solutions = [json.loads(line)["answer"] for line in file.read_text().splitlines()]
    rows, lenient = rows_with(*solutions), make_scorer({"name": "math", "lenient": True})
    workings, finals = zip(*(solution.split("#### ") for solution in solutions), strict=True)
    assert scores_of(lenient, rows, solutions).total.sum() == len(rows) == 1319
    assert scores_of(strict, rows, [rf"\boxed{{{final}}}" for final in finals]).total.sum() == 1319
    assert scores_of(strict, rows, solutions).total.sum() == 0
    numbers = [int(final.replace(",", "")) for final in finals]
    for changed in ([n + 1 for n in numbers], [-n for n in numbers], [100 * n for n in numbers]):
        texts = [f"{working}#### {number}" for working, number in zip(workings, changed, strict=True)]
        assert scores_of(lenient, rows, texts).total.sum() == 0
        assert scores_of(strict, rows, [rf"\boxed{{{number}}}" for number in changed]).total.sum() == 0
