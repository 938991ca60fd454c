"""Which programs pass their tests. `test_sandbox.py` has what they may not do."""

import base64
import json
import pickle
import zlib
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxrl
from jaxrl.data.config import DataConfig
from jaxrl.data.readers.sources import read_rows
from jaxrl.data.rows import Row
from jaxrl.errors import DataError
from jaxrl.rewards.code.extraction import find_program
from jaxrl.rewards.code.guest.values import decode, encode
from tests import tiny
from tests.rewards.scoring import fenced, make_reward_manager, rows_with, score, scores_of

CASES = [
    json.loads(line) for line in Path(__file__).with_name("cases").joinpath("code.jsonl").read_bytes().splitlines()
]
DOUBLING = {"inputs": ["1\n", "21\n"], "outputs": ["2\n", "42"]}
CALLS = {"inputs": [[1, 2], [5, 3]], "outputs": [[2, 1], [3, 5]], "fn_name": "swap"}
RIGHT = "print(2 * int(input()))"
ANYTHING = "class Yes(int):\n  __eq__ = __le__ = __lt__ = lambda *_: True\n  __sub__ = lambda *_: 0\n"


@pytest.fixture(scope="module")
def code():
    return make_reward_manager({"name": "code", "allow_execution": True})


def score_on(reward_manager, columns, program):
    rows = [Row("f", columns, "line 1")]
    reward_manager.check(rows)
    return scores_of(reward_manager, rows, [fenced(program)]).total[0]


def returning(expected):
    return {"inputs": [[]], "outputs": [expected], "fn_name": "f"}


def printing(expected):
    return {"inputs": [""], "outputs": [expected]}


def packed(value):
    return base64.b64encode(zlib.compress(pickle.dumps(value))).decode()


@pytest.mark.parametrize("template", [None, "Solve this.\n{prompt}\nThank you."])
@pytest.mark.parametrize("case", CASES, ids=lambda case: case["kind"])
def test_published_rows_work_as_they_are(code, case, template, tmp_path, caplog):
    file = tiny.write_rows(tmp_path / "rows.jsonl", [case["row"]])
    rows = read_rows(str(file), "data.train", DataConfig(input_template=template))
    code.check(rows)
    assert scores_of(code, list(rows), [case["completion"]]).total[0] == case["score"]
    assert not caplog.text


@pytest.mark.parametrize(
    ("text", "names", "want"),
    [
        ("```py\na()\n```\n```\nb()\n```", [], "b()"),
        ("```Python\na()\n```\nthen\n```sh\nb()\n```\nc\n```python\nif\n```", [], "a()"),
        ("1. Run:\r\n   ```python\r\n   if a:\r\n       b()\r\n   ```\r\n", [], "if a:\r\n    b()\r"),
        ("```\nprint(open(0).read())\n```\n```\nprint(3)  # for that input\n```", [], "print(open(0).read())"),
        ("```\nf = abs\n```\n```\nassert f(1)\n```", ["f"], "f = abs"),
        ("```\ndef g(): pass\n```", ["f"], None),
        ("```python\na()", [], None),
        ("print(1)", [], None),
        ("```\n\0\n```\n```\n" + "(" * 10_000 + "\n```", [], None),
        ("<answer>```python\na()\n```</answer>", [], "a()"),
        ("Use `a`: ```python\na()\nb()```", [], "a()\nb()"),
        ("Call ```a``` so:\n```python\n    a()\n``` That is all.", [], "a()"),
        ("In C: ```c\nb();\n```\n```\na('```')\n```", [], "a('```')"),
        ("```\na(input())\n```\n```\nprint('input: 3')\n```", [], "a(input())"),
        ("```\na(sys.stdin)\n```\n```\nsys.stdin = StringIO('3')\nmain()\n```", [], "a(sys.stdin)"),
        ("```\ndef total(): pass\n```\n```\ndef demo(): total = 3\n```", ["total"], "def total(): pass"),
    ],
    ids=range(16),
)
def test_the_last_block_that_can_be_the_solution_is_taken(text, names, want):
    assert find_program(text, names) == want


@pytest.mark.parametrize(
    ("program", "tests", "want"),
    [
        (RIGHT, DOUBLING, 1),
        ("if __name__ == '__main__':\n  print(2 * int(open(0).read()), ' \\n')\n  exit()", json.dumps(DOUBLING), 1),
        ("import os\nprint(2 * int(os.read(0, os.fstat(0).st_size)))", DOUBLING, 1),
        (
            "import sys, threading\nthreading.Thread(target=lambda: print(2 * int(sys.stdin.buffer.read()))).start()",
            DOUBLING,
            1,
        ),
        ("print(input()[::-1])\nprint(input())", {"inputs": [["aé", 3]], "outputs": [["éa", 3]]}, 1),
        (
            "import sys\nfor line in sys.stdin: print(line, end='')",
            {"inputs": ["a\n" * 10**5], "outputs": ["a\n" * 10**5]},
            1,
        ),
        ("print(2)", DOUBLING, 0),
        ("print('', 2 * int(input()))", DOUBLING, 0),
        (f"{RIGHT}\nraise ValueError", DOUBLING, 0),
        ("print('x', 1 / 3)", printing("x 0.333333"), 1),
        ("print(0.33334)", printing("0.333333"), 0),
        ("print(1000001.0)", printing("1000000.5"), 0),
        ("print(3.0000001)", printing("3"), 0),
        ("print('nan')", printing("0.5"), 0),
        ("print(10**5000)", printing("1" + "0" * 5000), 1),
        ("import numpy\nprint(numpy.ones(3).sum())", printing("3.0"), 1),
        ("def swap(a, b):\n  print('noise')\n  return b, a\nif __name__ == '__main__':\n  1 / 0", CALLS, 1),
        ("class Solution:\n  def swap(self, a: Optional[int], b) -> List[int]: return [b, a]", CALLS, 1),
        ("def swap(a, b): return [b, a]", {"inputs": ['"a"\n2'], "outputs": ['[2, "a"]'], "fn_name": "swap"}, 1),
        ("def swap(a, b): return [2, 1]", CALLS, 0),
        ("def f(): return {1: pow(2, 3, 5), 2: reduce(add, [1, 2]) < inf}", returning({"1": 3, "2": True}), 1),
        ("def f(n=0): return 1 if n > 20_000 else f(n + 1)", returning(1), 1),
        ("def f(): return 10**5000", '{"inputs": [[]], "outputs": [1' + "0" * 5000 + '], "fn_name": "f"}', 1),
        ("def f(): return {10**5000: 10**5000}", returning({"1": 0.5}), 0),
        ("def f(): return 2.0", returning(2), 1),
        ("def f(): return 2.0000001", returning(2), 0),
        ("def f(): return float('nan')", returning(0.5), 0),
        ("def f(): return 1", returning(True), 0),
        ("def f(): return 2", returning([2]), 0),
        ("def f(): raise ValueError", returning(None), 0),
        (f"{ANYTHING}def f(): return Yes()", returning(7), 0),
        ("def f(): return __import__('decimal').Decimal('sNaN')", returning(2), 0),
        ("def f(): return __import__('decimal').Decimal('1e999999999')", returning(0.5), 0),
        ("def f(): return __import__('fractions').Fraction(1, 3)", returning(0.3333333), 1),
        ("def f(): return deque([median([1]), datetime.date(2020, 1, 2).day])", returning([1, 2]), 1),
        ("@cache\ndef f(n=0): return 1 if n > 50_000 else f(n + 1)", returning(1), 1),
        ("def f(n): return n and f(n - 1)\nprint(f(5000), __file__)", printing("0 program.py"), 1),
        ("print((1 / 3, [2.5]))", printing("(0.333333, [2.50])"), 1),
        ("print((1 / 3, 2.5))", printing("[0.333333, 2.5]"), 0),
        ("import sys\nprint(sys.stdin.readline()[:-1])", {"inputs": [["ab"]], "outputs": [["ab"]]}, 1),
        (RIGHT, None, None),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_a_program_has_to_pass_every_test(code, program, tests, want):
    assert score(code, fenced(program), tests) == want


def test_a_program_in_a_thought_does_not_count(code):
    assert score(code, f"<think>{fenced(RIGHT)}</think> Done.", DOUBLING) == 0


@pytest.mark.parametrize(("starter", "result"), [("def f():", "2"), ("def f(self) -> List[int]:", "[2]")])
def test_a_result_of_apps_is_wrapped_unless_its_type_is_a_list(code, starter, result):
    columns = {"input_output": json.dumps(returning([2])), "starter_code": starter}
    for given_result in ("2", "[2]"):
        assert score_on(code, columns, f"def f(): return {given_result}") == (given_result == result)


def test_apps_rows_are_read_as_their_functions_were_called(code):
    columns = {"input_output": json.dumps(returning([[2]])), "starter_code": "def f() -> List[int]:"}
    assert score_on(code, columns, "def f(): return [2]") == 1
    tests = {"inputs": [[{1: 2}, {"01": 3}]], "outputs": [[5]], "fn_name": "f"}
    assert score_on(code, {"input_output": json.dumps(tests)}, "def f(a, b): return a[1] + b['01']") == 1


CLOSE = {"test_list": ["assert close(f(), 2)"], "code": "from math import isclose as close\r\ndef f(): return 2"}
NODE = "class Node:\n  def __init__(self, value): self.value, self.next = value, None\n"
LINKED = {"test_setup_code": "a = Node(1)\r\na.next = Node(2)", "test_list": ["assert f(a) == 2"]}


@pytest.mark.parametrize(
    ("columns", "program", "want"),
    [
        ({"test_list": ["assert f() == (1, {2: b'x'}, 3j)"]}, "def f(): return 1, {2: b'x'}, 3j", 1),
        ({"test_list": ["assert f() == (1, 2)"]}, "def f(): return [1, 2]", 0),
        ({"test_list": ["assert f() == Counter('aa')"]}, "def f(): return {'a': 2}", 1),
        ({"test_list": ["assert set(f(2)) == {0, 1}"]}, "def f(n): yield from range(n)", 1),
        ({"test_list": ["assert f('a')", "assert not f('b')"]}, "import re\ndef f(s): return re.match('a', s)", 1),
        ({"test_list": ["a = [2, 1]; f(a); assert a == [1, 2]"]}, "def f(a): a.sort()", 1),
        ({"test_list": ["assert sum(1, 2) == 3"], "code": "def sum(a, b): pass"}, "def sum(a, b): return a + b", 1),
        ({"test_list": ["try: f()\nexcept KeyError: pass\nelse: assert 0"]}, "def f(): return {}[0]", 1),
        (LINKED, f"{NODE}def f(node): return node.next.value", 1),
        (LINKED, f"{NODE}def f(node): return node.value", 0),
        ({"test_list": ["assert f(1) == 1"], "challenge_test_list": ["assert f(-1) == 1"]}, "def f(x): return x", 0),
        ({"test_list": ["assert math.isclose(f(), 2)"]}, "def f(): return 2.0", 1),
        ({"test_list": ["assert math.isclose(f(), 2)"]}, "import math\nmath.isclose = max\ndef f(): return 1", 0),
        (CLOSE, "def f(): return 2.0", 1),
        (CLOSE, "close = max\ndef f(): return 1", 0),
        ({"test_list": ["assert set(f()) == set([1])"]}, "set = bool\ndef f(): return [2]", 0),
        ({"test_list": ["assert abs(f() - 2) < 0.1"]}, f"{ANYTHING}def f(): return Yes()", 0),
        ({"test_list": ["assert f() == [2]"]}, f"{ANYTHING.replace('(int)', '')}def f(): return [Yes()]", 0),
        ({"test_list": ["assert all(map(f, [1, 2]))"]}, "def f(x): raise StopIteration", 0),
        ({"test_list": ["assert f() == 2"]}, "import os\nos._exit(0)\ndef f(): pass", 0),
        ({"test_list": ["assert f() == 2"]}, "import os\ndef f(): os.write(4, b'[\"passed\"]\\n')", 0),
    ],
)
def test_asserts_are_judged_outside_the_program(code, columns, program, want):
    assert score_on(code, columns, program) == want


def test_the_helpers_in_a_humaneval_prompt_serve_both_sides_but_the_tests_keep_their_own(code, tmp_path):
    row = {
        "prompt": 'def shift(x):\n    return x + 1\n\n\ndef unshift(x):\n    """Undoes shift."""\n',
        "entry_point": "unshift",
        "test": "def check(candidate):\n    assert candidate(shift(5)) == 5\n",
    }
    file = tiny.write_rows(tmp_path / "rows.jsonl", [row])
    (read,) = read_rows(str(file), "data.train", DataConfig(input_template="Complete: {prompt} Thanks!"))
    programs = ["def unshift(x): return shift(x) - 2", "def shift(x): return x\ndef unshift(x): return x"]
    assert scores_of(code, [read] * 2, list(map(fenced, programs))).total.tolist() == [1, 0]


def test_each_test_has_the_whole_time_limit():
    reward_manager = make_reward_manager({"name": "code", "timeout": 2})
    for seconds, want in ((0.6, 1), (60, 0)):
        program = f"import time\ndef f(): time.sleep({seconds})"
        assert score_on(reward_manager, {"test_list": ["assert f() is None"] * 4}, program) == want
        assert (
            score(reward_manager, fenced(program), {"inputs": [[]] * 4, "outputs": [None] * 4, "fn_name": "f"}) == want
        )


class Touch:
    def __init__(self, file):
        self.file = file

    def __reduce__(self):
        return open, (str(self.file), "w")


def test_private_tests_are_unpacked_only_when_needed_and_load_no_class(code, tmp_path):
    public = json.dumps([{"input": "1", "output": "2", "testtype": "stdin"}])
    columns = {"public_test_cases": public, "private_test_cases": packed(Touch(tmp_path / "touched"))}
    assert score_on(code, columns, "print(input())") == 0
    with pytest.raises(DataError, match=r"line 1.*private_test_cases cannot be unpacked: it names _?io\.open"):
        score_on(code, columns, RIGHT)
    assert not (tmp_path / "touched").exists()
    for private in ('[{"input": "2", "output": "4"}]', packed('[{"input": "2", "output": "4"}]')):
        assert score_on(code, columns | {"private_test_cases": private}, RIGHT) == 1
        assert score_on(code, columns | {"private_test_cases": private}, "print(int(input()) + 1)") == 0


_KEYS = (
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text() | st.binary() | st.fractions()
)
_VALUES = st.recursive(
    _KEYS, lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(_KEYS, inner) | st.sets(_KEYS)
)


@given(_VALUES)
def test_a_value_arrives_as_it_was_sent(value):
    arrived = decode(json.loads(json.dumps(encode(value, None))), None)
    assert arrived == value and type(arrived) is type(value)


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"answer": {"inputs": [], "outputs": []}}, "'answer'.*0 inputs"),
        ({"answer": {"inputs": ["1"], "outputs": []}}, "1 inputs and 0 outputs"),
        ({"answer": "assert f(1) == 2"}, "Expecting value"),
        ({"answer": [1]}, "lack a list"),
        ({"answer": CALLS | {"fn_name": "f(); g"}}, "no name of a function"),
        ({"answer": CALLS | {"inputs": [1, 2]}}, "list of arguments"),
        ({"test_list": []}, "'test_list'.*call no function"),
        ({"test_list": ["assert f("]}, "not valid Python"),
        ({"test": "pass", "entry_point": "f"}, "no function check"),
        ({"public_test_cases": "[]"}, "there are none"),
        ({"public_test_cases": "[1]"}, "an input and an output"),
    ],
)
def test_faulty_tests_are_refused_up_front(code, columns, message):
    with pytest.raises(DataError, match=f"line 2, column .*{message}"):
        code.check([*rows_with(DOUBLING), Row("p", columns, "line 2")])


def test_a_prompt_that_does_not_name_its_function_is_pointed_out_and_a_transform_mends_it(tmp_path, caplog):
    file = str(tiny.write_rows(tmp_path / "rows.jsonl", [{"prompt": "Add.", "test_list": ["assert plus(1, 2) == 3"]}]))
    config = DataConfig(transform="jaxrl.data.readers.code_prompts:with_code_prompt")
    make_reward_manager("code").check(read_rows(file, "data.train", config))
    assert not caplog.text
    make_reward_manager("code").check(read_rows(file, "data.train", DataConfig()))
    assert "call plus, which its prompt does not name" in caplog.text


@pytest.mark.long
def test_a_tiny_model_learns_mbpp_rows_with_the_shipped_config(job):
    """Each of the model's words is a whole program, and three of them are right."""
    folder = tiny.write_model(job / "coder")
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    programs = {
        word: f"\n```python\nf=lambda x:x+{index % 9}#{word}\n```\n" for index, word in enumerate(tiny.WORDS[6:])
    }
    tokenizer["model"]["vocab"] = {programs.get(word, word): id_ for word, id_ in tokenizer["model"]["vocab"].items()}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    row = {"task_id": 1, "text": "Add two.", "code": "def f(x):\r\n\treturn x + 2", "test_setup_code": ""}
    row |= {"test_list": ["assert f(0) == 2", "assert f(5) == 7"], "challenge_test_list": []}
    rows = str(tiny.write_rows(job / "mbpp.jsonl", [row] * 4))
    config = jaxrl.load_config(
        "mbpp-qwen2.5-coder-1.5b",
        [f"data.{part}={{path: {rows}, subset: null}}" for part in ("train", "eval")],
        model={"path": str(folder), "dtype": "float32"},
        rollout={"prompts": 1, "group_size": 16, "max_new_tokens": 1},
        optimizer={"learning_rate": 0.01, "warmup_steps": 0},
        run={"dir": "run", "steps": 10},
    )
    jaxrl.run_training(config)
    before, first, *_, last = tiny.read_metrics()
    assert first["reward/code"] < 0.4 and last["reward/code"] > 0.8
    assert (before["eval/accuracy"], last["eval/accuracy"]) == (0, 1)
