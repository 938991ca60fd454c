"""A byte-level tokenizer, chat templates in the manner of several families, and short ways to play an episode."""

import functools
import json
import tempfile
from pathlib import Path

from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers

from jaxrl.data.encoder import PromptEncoder
from jaxrl.data.rows import Row
from jaxrl.data.turns import Turn
from jaxrl.envs.config import EnvironmentConfig
from jaxrl.envs.factory import EnvFactory
from jaxrl.weights.saved_model import SavedModel
from tests import tiny

START, END, OTHER_END = "<|im_start|>", "<|im_end|>", "<|endoftext|>"
_SPECIAL = [START, END, OTHER_END, "<|user|>", "<|assistant|>", "<|observation|>", "<|python_tag|>"]
_SPECIAL += ["<tool_call>", "</tool_call>", "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"]
_MERGES = [("h", "e"), ("l", "l"), ("he", "ll"), ("hell", "o")]
_FOLDERS = tempfile.TemporaryDirectory()
WAIT = 60
ROW = Row("Begin.", {"answer": "42"}, "train.jsonl, line 7")

_TOOLS = (
    "{% if tools %}<|im_start|>system\n{% for tool in tools %}{{ tool | tojson }}{% endfor %}<|im_end|>\n{% endif %}"
)
_HEADER = "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
PLAIN = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content | trim }}<|im_end|>\n{% endfor %}" + _HEADER
# Like Qwen3, it drops the thinking of replies before the user's last message.
HERMES = (
    _TOOLS + "{% for m in messages %}{% set is_old = messages[loop.index:] | selectattr('role', 'eq', 'user') | list %}"
    "{% if m.role == 'tool' %}<|im_start|>user\n<tool_response>{{ m.content }}</tool_response>{% else %}"
    "<|im_start|>{{ m.role }}\n"
    "{{ (m.content.split('</think>')[-1] if is_old and m.role == 'assistant' else m.content) | trim }}{% endif %}"
    "{% for call in m.tool_calls %}<tool_call>\n{{ call.function | tojson }}\n</tool_call>{% endfor %}"
    "<|im_end|>\n{% endfor %}" + _HEADER
)
LLAMA = (
    _TOOLS + "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.tool_calls %}"
    '{"name": "{{ m.tool_calls[0].function.name }}", "parameters": {{ m.tool_calls[0].function.arguments | tojson }}}'
    "{% elif m.role == 'tool' %}{{ m.content | tojson }}{% else %}{{ m.content | trim }}{% endif %}"
    "<|im_end|>\n{% endfor %}" + _HEADER
)
# A turn has no end of its own: the model stops by writing the next speaker's marker.
GLM = (
    _TOOLS + "{% for m in messages %}<|{{ 'observation' if m.role == 'tool' else m.role }}|>\n{{ m.content | trim }}"
    "{% for call in m.tool_calls %}<tool_call>{{ call.function.name }}\n"
    "{% for k, v in call.function.arguments.items() %}"
    "<arg_key>{{ k }}</arg_key><arg_value>{{ v }}</arg_value>{% endfor %}</tool_call>{% endfor %}{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)

# The arguments of `encoder_of` that give a tokenizer a family's own markers.
HARMONY_TOKENS = {
    "special": ("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>", "<|call|>", "<|return|>"),
    "stops": ("<|call|>", "<|return|>"),
}
GEMMA_TOKENS = {
    "special": (
        *("<|turn>", "<turn|>", "<|channel>", "<channel|>", "<|think|>", '<|"|>'),
        *("<|tool_call>", "<tool_call|>", "<|tool_response>", "<tool_response|>"),
    ),
    "stops": ("<turn|>", "<|tool_response>"),
}
MISTRAL_TOKENS = {"special": ("[THINK]", "[/THINK]", "[TOOL_CALLS]", "[ARGS]")}


@functools.cache
def encoder_of(*how, **more):
    return PromptEncoder(SavedModel.open(folder_of(*how, **more), weights=False), None)


def folder_of(template=PLAIN, special=(), spaces_first=False, stops=()):
    """With `spaces_first`, the tokenizer puts a space before a text, as SentencePiece does."""
    folder = Path(tempfile.mkdtemp(dir=_FOLDERS.name))
    pieces = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, _MERGES), "\u2581", "\n"]
    tokenizer = Tokenizer(models.BPE({piece: id_ for id_, piece in enumerate(pieces)}, _MERGES))
    tokenizer.pre_tokenizer, tokenizer.decoder = (
        (pre_tokenizers.Metaspace(prepend_scheme="first"), decoders.Metaspace(prepend_scheme="first"))
        if spaces_first
        else (pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel())
    )
    tokenizer.add_special_tokens([*_SPECIAL, *special])
    tokenizer.add_tokens([AddedToken(token, special=False) for token in ("<think>", "</think>", "<User>")])
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": END, "chat_template": template}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    stop_ids = [tokenizer.token_to_id(token) for token in (END, OTHER_END, "<|user|>", "<|observation|>", *stops)]
    (folder / "config.json").write_text(json.dumps(tiny.CONFIG | {"vocab_size": 512, "eos_token_id": stop_ids}))
    return folder


def ids_of(text, encoder=None):
    return (encoder or encoder_of()).tokenise(text, "a test", templated=True)[0]


def spelt_out(text):
    """A token for each character, which is not how the tokenizer would cut it."""
    return [id_ for character in text for id_ in ids_of(character)]


def make(template=PLAIN, encoder=None, max_new_tokens=16, **config):
    return EnvFactory(EnvironmentConfig(**config), encoder or encoder_of(template), {}, max_new_tokens)


def say(agent_loop, text, end=END, encoder=None):
    return agent_loop.reply(Turn([], ids_of(text + end, encoder), is_cut=not end)).result(WAIT)


def play(environments, *replies, row=ROW, seed=0):
    with environments.started([row], [seed]) as (agent_loop,):
        for reply in replies:
            say(agent_loop, reply)
    return agent_loop


def observed(agent_loop):
    return [message["content"] for message in agent_loop.messages if message["role"] != "assistant"]


class Scripted:
    """Shows the given observations in turn, and then ends. Its score is the number of steps."""

    def __init__(self, observations=("one", "two")):
        self.observations, self.steps = observations, 0

    def reset(self):
        return None

    def step(self, action):
        self.steps += 1
        return [*self.observations, None][self.steps - 1], self.steps > len(self.observations)

    def score(self):
        return self.steps


def scripted(*observations, **config):
    return make(name=Scripted, options={"observations": list(observations)}, **config)
