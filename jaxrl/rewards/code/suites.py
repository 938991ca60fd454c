"""Reads a row's tests from the columns that jaxrl, APPS, LiveCodeBench, HumanEval or MBPP keeps them in."""

import ast
import base64
import builtins
import collections
import contextlib
import dataclasses
import functools
import io
import json
import pickle
import re
import sys
import zlib
from collections.abc import Iterator, Mapping
from decimal import Decimal
from typing import Any, NamedTuple, NoReturn

from jaxrl.rewards.code.extraction import bound_names, parsed, python_blocks, used_names

MAX_UNPACKED_BYTES = 2**30
# For each layout, the columns that a row has to fill, and the others that are read.
_LAYOUTS = {
    "LiveCodeBench": ("public_test_cases", "private_test_cases metadata"),
    "HumanEval": ("test entry_point", "prompt"),
    "MBPP": ("test_list", "challenge_test_list test_setup_code test_imports code"),
    "APPS": ("input_output", "starter_code"),
}


class FaultyTests(Exception):
    """Tests that cannot be used. The message says why."""


class ProgramTest(NamedTuple):
    """One test: texts for a program that reads and prints; for a function, its arguments and its result."""

    given: Any
    expected: Any


@dataclasses.dataclass(frozen=True)
class CaseSuite:
    function: str
    """The name of the function to call; empty for a program that reads and prints."""
    cases: list[ProgramTest]
    packed: str = ""
    """LiveCodeBench's private tests, which can be very large."""

    @property
    def tested_names(self) -> list[str]:
        return [self.function] if self.function else []

    @functools.cached_property
    def private_cases(self) -> list[ProgramTest]:
        with _as_faulty_tests("private_test_cases cannot be unpacked: "):
            return _livecodebench_cases(_unpacked(self.packed), self.function) if self.packed else []


@dataclasses.dataclass(frozen=True)
class AssertSuite:
    tested_names: list[str]
    """What the program has to define."""
    tests: list[str]
    preamble: str = ""
    """Runs before the tests, and before the program. It holds no answer."""


Suite = CaseSuite | AssertSuite


def suite_columns(columns: Mapping[str, Any], answer_column: str) -> dict[str, Any]:
    """Returns what `read_suite` needs of a row's filled columns, and nothing if it has no tests."""
    answer = columns.get(answer_column)
    layouts = [(needed.split(), others.split()) for needed, others in _LAYOUTS.values()]
    published = [[*needed, *others] for needed, others in layouts if columns.keys() >= set(needed)]
    # Beside published tests, the answer's column may hold a copy of one of them, or a solution.
    answer_has_tests = isinstance(answer, dict) or (isinstance(answer, str) and answer.lstrip().startswith("{"))
    if published and not (answer_has_tests and answer != columns.get("input_output")):
        return {name: columns[name] for name in published[0] if name in columns}
    return {} if answer is None else {"answer": answer}


def read_suite(columns: Mapping[str, Any]) -> Suite:
    with _as_faulty_tests():
        if "public_test_cases" in columns:
            return _livecodebench(columns)
        if "entry_point" in columns:
            return _humaneval(columns)
        if "test_list" in columns:
            return _mbpp(columns)
        return _apps(columns) if "input_output" in columns else _inputs_and_outputs(columns["answer"])


@contextlib.contextmanager
def _as_faulty_tests(prefix: str = "") -> Iterator[None]:
    try:
        yield
    except (ValueError, EOFError, zlib.error, pickle.UnpicklingError) as error:
        raise FaultyTests(f"{prefix}{error}") from None
    except (TypeError, LookupError, AttributeError, RecursionError) as error:
        raise FaultyTests(f"{prefix}a part is missing, or of the wrong type ({error})") from None


def _inputs_and_outputs(value: Any) -> CaseSuite:
    tests = _from_json(value)
    if not (isinstance(tests, dict) and all(isinstance(tests.get(side), list) for side in ("inputs", "outputs"))):
        raise ValueError("they lack a list of inputs or of outputs")
    inputs = tests["inputs"]
    outputs = tests["outputs"]
    function = _function_name(tests.get("fn_name"), "fn_name")
    if not inputs or len(inputs) != len(outputs):
        raise ValueError(f"they have {len(inputs)} inputs and {len(outputs)} outputs")
    return CaseSuite(function, [_case(function, *pair) for pair in zip(inputs, outputs, strict=True)])


def _apps(columns: Mapping[str, Any]) -> CaseSuite:
    suite = _inputs_and_outputs(columns["input_output"])
    if not suite.function:
        return suite
    results = [case.expected for case in suite.cases]
    if _are_wrapped(results, columns.get("starter_code", "")):
        results = [result[0] for result in results]
    arguments = [list(map(_with_number_keys, case.given)) for case in suite.cases]
    return CaseSuite(suite.function, list(map(ProgramTest, arguments, results)))


def _are_wrapped(results: list[Any], starter_code: str) -> bool:
    """Whether each result is wrapped in a list, as for most of APPS. LeetCode's are not, and state their type."""
    if not all(isinstance(result, list) and len(result) == 1 for result in results):
        return False
    stated = re.search(r"->\s*((?:(?:List|list)\[)+|List|list)", starter_code)
    return not stated or max(map(_depth, results)) > stated[1].lower().count("list")


def _depth(value: Any) -> int:
    return 1 + max(map(_depth, value), default=0) if isinstance(value, list) else 0


def _with_number_keys(argument: Any) -> Any:
    """Restores a dict's whole-number keys, which JSON has turned into text. APPS's own grader does so too."""
    if isinstance(argument, dict) and all(re.fullmatch(r"0|-?[1-9]\d{0,99}", key) for key in argument):
        return {int(key): value for key, value in argument.items()}
    return argument


def _livecodebench(columns: Mapping[str, Any]) -> CaseSuite:
    function = _function_name(_from_json(columns.get("metadata", {})).get("func_name"), "func_name")
    cases = _livecodebench_cases(_from_json(columns["public_test_cases"]), function)
    private = columns.get("private_test_cases", [])
    if isinstance(private, str) and not private.lstrip().startswith("["):
        return CaseSuite(function, cases, private)
    cases += _livecodebench_cases(_from_json(private), function)
    if not cases:
        raise ValueError("there are none")
    return CaseSuite(function, cases)


def _livecodebench_cases(tests: Any, function: str) -> list[ProgramTest]:
    if not all(isinstance(test, dict) and {"input", "output"} <= test.keys() for test in tests):
        raise ValueError("each should have an input and an output")
    return [_case(function, test["input"], test["output"]) for test in tests]


class _PlainUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError(f"it names {module}.{name}, and jaxrl loads no class")


def _unpacked(packed: str) -> Any:
    inflater = zlib.decompressobj()
    data = inflater.decompress(base64.b64decode(packed), MAX_UNPACKED_BYTES)
    if inflater.unconsumed_tail:
        raise ValueError("they come to more than the limit of 1 GiB")
    return _from_json(_PlainUnpickler(io.BytesIO(data)).load())


def _humaneval(columns: Mapping[str, Any]) -> AssertSuite:
    function = _function_name(columns["entry_point"], "entry_point")
    if "check" not in bound_names(_syntax_tree(columns["test"])):
        raise ValueError("test defines no function check")
    # The prompt has the imports, and helpers that the tests call too.
    prompt = columns.get("prompt", "")
    sources = (source + end for source in (prompt, *python_blocks(prompt)) for end in ("", "\n    pass"))
    preamble = next((source for source in sources if (tree := parsed(source)) and function in bound_names(tree)), "")
    return AssertSuite([function], [f"{columns['test']}\ncheck({function})"], preamble)


def _mbpp(columns: Mapping[str, Any]) -> AssertSuite:
    asserts = [*_from_json(columns["test_list"]), *_from_json(columns.get("challenge_test_list", []))]
    setup = "\n".join([*_from_json(columns.get("test_imports", [])), columns.get("test_setup_code", "")])
    tree = _syntax_tree("\n".join([setup, *asserts]))
    parameters = {node.arg for node in ast.walk(tree) if isinstance(node, ast.arg)}
    free = used_names(tree) - bound_names(tree) - parameters - _imports_in(tree).keys()
    imports = _imports_for(free, columns.get("code", ""))
    if not (asserts and free - imports.keys()):
        raise ValueError("they call no function")
    return AssertSuite(sorted(free - imports.keys()), ["\n".join([*imports.values(), setup]), *asserts])


def _imports_for(names: set[str], solution: str) -> dict[str, str]:
    """Returns an import for each name that the asserts take from a library, and not from the program.

    Were a program to supply `set` or `math.isclose`, it would decide its own tests.
    """
    imports = {name: f"import {name}" for name in names & sys.stdlib_module_names}
    for module in (collections, builtins):
        public = getattr(module, "__all__", vars(module))
        imports |= {name: f"from {module.__name__} import {name}" for name in names.intersection(public)}
    if tree := parsed(solution):
        imports |= _imports_in(tree)
    defined = re.findall(r"^(?:def|class)\s+(\w+)", solution, re.MULTILINE)
    return {name: imports[name] for name in sorted(names.intersection(imports).difference(defined))}


def _imports_in(tree: ast.Module) -> dict[str, str]:
    """Returns the statement that imports each name."""
    statements = (node for node in ast.walk(tree) if isinstance(node, ast.Import | ast.ImportFrom))
    return {
        alias.asname or alias.name.partition(".")[0]: ast.unparse(node) for node in statements for alias in node.names
    }


def _syntax_tree(source: str) -> ast.Module:
    tree = parsed(source)
    if tree is None:
        raise ValueError("they are not valid Python")
    return tree


def _function_name(name: Any, key: str) -> str:
    if name and not (isinstance(name, str) and name.isidentifier()):
        raise ValueError(f"{key} is no name of a function")
    return name or ""


def _case(function: str, given: Any, expected: Any) -> ProgramTest:
    if not function:
        return ProgramTest(_text(given), _text(expected))
    if isinstance(given, str):  # LiveCodeBench writes an argument a line, and the result, as JSON text.
        return ProgramTest([_from_json(line) for line in given.split("\n") if line.strip()], _from_json(expected))
    if not isinstance(given, list):
        raise ValueError("each input should be a list of arguments")
    return ProgramTest(given, expected)


def _text(value: Any) -> str:
    lines = value if isinstance(value, list) else [value]
    if not all(isinstance(line, str | int | float) for line in lines):
        raise ValueError("without fn_name, each input and output should be text or a list of lines")
    text = "\n".join(map(str, lines))
    return text + "\n" if isinstance(value, list) else text


def _from_json(value: Any) -> Any:
    """Parses text as JSON, and passes on any other value. Some of APPS's numbers have more digits than `int` reads."""
    return json.loads(value, parse_int=lambda digits: int(Decimal(digits))) if isinstance(value, str) else value
