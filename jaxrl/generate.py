"""Print a model's answer to a prompt. Without a prompt, chat with it."""

import argparse
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from jaxrl import cli
from jaxrl.errors import ConfigError


def main(argv: Sequence[str] | None = None) -> int:
    return cli.run(make_parser(), _command, argv)


def make_parser() -> argparse.ArgumentParser:
    parser = cli.make_parser(
        "generate",
        __doc__,
        'HuggingFaceTB/SmolLM2-135M-Instruct "What is the capital of France?"',
        'runs/quickstart --system "Be brief."',
    )
    parser.add_argument(
        "model", metavar="MODEL", help="a Hub id, a model folder, a run folder, a checkpoint or a memory"
    )
    parser.add_argument(
        "prompt", metavar="PROMPT", nargs="?", help="one turn of the user; by default, each line of input is one"
    )
    parser.add_argument("--system", metavar="TEXT", help="the system message")
    parser.add_argument(
        "--image", action="append", default=[], metavar="FILE", help="comes before the prompt, or at its next <image>"
    )
    parser.add_argument("--max-new-tokens", type=int, default=256, metavar="N", help="default: 256")
    parser.add_argument("--temperature", type=float, default=0.0, metavar="T", help="default: 0, which is greedy")
    parser.add_argument("--top-k", type=int, default=0, metavar="K", help="sample among the K likeliest tokens")
    parser.add_argument("--top-p", type=float, default=1.0, metavar="P", help="sample within this share of probability")
    parser.add_argument("--seed", type=int, default=0, metavar="N", help="for sampling; default: 0")
    parser.add_argument("--dtype", choices=["auto", "float32", "bfloat16"], default="auto", help="the compute type")
    parser.add_argument("--no-chat-template", action="store_true", help="send the prompt as it is")
    return parser


def _command(arguments: argparse.Namespace) -> None:
    import pydantic

    from jaxrl.memgen.generation import Memory
    from jaxrl.memgen.saved import SavedMemory
    from jaxrl.reporting.console import print_message
    from jaxrl.rollout.config import RolloutConfig
    from jaxrl.rollout.rollout_model import RolloutModel
    from jaxrl.settings import first_problem

    options = {name: getattr(arguments, name) for name in ("max_new_tokens", "temperature", "top_k", "top_p")}
    try:
        config = RolloutConfig(prompts=1, group_size=1, **options)
    except pydantic.ValidationError as error:
        key, problem = first_problem(error)
        raise ConfigError(f"--{key.replace('_', '-')} {problem}.") from None
    if config.temperature == 0 and (config.top_k or config.top_p < 1):
        raise ConfigError("--top-k and --top-p cannot apply to greedy decoding. Add --temperature, such as 0.7.")
    chat_template = False if arguments.no_chat_template else None
    messages = [] if arguments.system is None else [{"role": "system", "content": arguments.system}]
    needs_template = bool(messages) or arguments.prompt is None
    if needs_template and arguments.no_chat_template:
        raise ConfigError("--no-chat-template needs a PROMPT and no --system, since only the template marks turns.")
    model: Memory | RolloutModel
    if SavedMemory.find(arguments.model):
        model = Memory(arguments.model, dtype=arguments.dtype)
    else:
        model = RolloutModel(arguments.model, dtype=arguments.dtype)
        if needs_template:
            _check_template(arguments.model, messages)
        model.load_weights()

    def answer(prompt: Any) -> str:
        prompts = [{"prompt": prompt, "images": arguments.image}]
        (completion,) = model.generate(prompts, seed=arguments.seed, chat_template=chat_template, **options)
        print_message(completion.text)
        return completion.text

    if arguments.prompt is None:
        _chat(answer, messages)
    else:
        answer([*messages, {"role": "user", "content": arguments.prompt}] if messages else arguments.prompt)


def _check_template(path: str, system: list[dict[str, str]]) -> None:
    """Refuses a model that cannot take the conversation, before its weights are read."""
    from jaxrl.data.encoder import PromptEncoder
    from jaxrl.data.rows import Row, as_messages
    from jaxrl.weights.saved_model import SavedModel

    encoder = PromptEncoder(SavedModel.open(path, weights=False), None)
    if not encoder.is_templated:
        raise ConfigError(f"{path} has no chat template, so it needs a PROMPT and takes no --system.")
    encoder.check(Row([*system, *as_messages("Hello")], {}, "The conversation"))


def _chat(answer: Callable[[Any], str], messages: list[dict[str, str]]) -> None:
    """Answers each line of the input, with the turns before it but without their thinking."""
    from jaxrl.data.replies.readers import after_thought

    for line in _input_lines():
        messages = [*messages, {"role": "user", "content": line}]
        reply = answer(messages)
        messages.append({"role": "assistant", "content": after_thought(reply) or reply})


def _input_lines() -> Iterator[str]:
    is_typed = sys.stdin.isatty()
    if is_typed:
        print("Type a message. Ctrl-D ends the chat.", file=sys.stderr)
    while True:
        if is_typed:
            print("> ", end="", file=sys.stderr, flush=True)
        line = sys.stdin.readline()
        if not line:
            return
        if line.strip():
            yield line.strip()


if __name__ == "__main__":
    sys.exit(main())
