"""Print a model's answer to a prompt."""

import argparse
import sys
from collections.abc import Sequence

from jaxrl import cli


def main(argv: Sequence[str] | None = None) -> int:
    return cli.run(make_parser(), _command, argv)


def make_parser() -> argparse.ArgumentParser:
    parser = cli.make_parser(
        "generate", __doc__, 'HuggingFaceTB/SmolLM2-135M-Instruct "What is the capital of France?"'
    )
    parser.add_argument(
        "model", metavar="MODEL", help="a Hub id, a model folder, a run folder, a checkpoint or a memory"
    )
    parser.add_argument("prompt", metavar="PROMPT", help="one turn of the user")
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

    from jaxrl.errors import ConfigError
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
    model: Memory | RolloutModel
    if SavedMemory.find(arguments.model):
        model = Memory(arguments.model, dtype=arguments.dtype)
    else:
        model = RolloutModel(arguments.model, dtype=arguments.dtype)
        model.load_weights()
    prompt = {"prompt": arguments.prompt, "images": arguments.image}
    completions = model.generate([prompt], seed=arguments.seed, chat_template=chat_template, **options)
    print_message(completions[0].text)


if __name__ == "__main__":
    sys.exit(main())
