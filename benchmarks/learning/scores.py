"""Scores a saved model on the test rows, with transformers alone, whichever trainer made it."""

import copy
import functools
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.learning.task import MAX_NEW_TOKENS, MODEL, names_the_topic, read_rows

_BATCH = 32


def accuracy(path: Path) -> float:
    """Returns the share of test prompts whose greedy answer is right."""
    model = AutoModelForCausalLM.from_pretrained(path, dtype="float32")
    tokenizer = AutoTokenizer.from_pretrained(MODEL, padding_side="left")
    rows = read_rows("test", "grpo")
    texts = []
    for first in range(0, len(rows), _BATCH):
        prompts = [row["prompt"] for row in rows[first : first + _BATCH]]
        inputs = tokenizer.apply_chat_template(prompts, add_generation_prompt=True, padding=True, return_tensors="pt")
        ids = model.generate(**inputs, max_new_tokens=MAX_NEW_TOKENS, do_sample=False)
        texts += tokenizer.batch_decode(ids[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
    replies = [[{"role": "assistant", "content": text}] for text in texts]
    return float(np.mean(names_the_topic(replies, [row["answer"] for row in rows])))


@functools.cache
@torch.no_grad()
def log_odds(path: Path | str) -> np.ndarray:
    """Returns, for each test pair, the log-prob of its chosen reply less that of its rejected one."""
    model = AutoModelForCausalLM.from_pretrained(path, dtype="float32")
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    odds = []
    for row in read_rows("test", "dpo"):
        prompt = tokenizer.apply_chat_template(row["prompt"], add_generation_prompt=True)["input_ids"]
        cache = model.model(torch.tensor([prompt[:-1]]), use_cache=True).past_key_values
        totals = []
        for side in ("chosen", "rejected"):
            reply = [*tokenizer.encode(row[side][0]["content"]), tokenizer.eos_token_id]
            logits = model(torch.tensor([[prompt[-1], *reply[:-1]]]), past_key_values=copy.deepcopy(cache)).logits
            totals.append(-torch.nn.functional.cross_entropy(logits[0], torch.tensor(reply), reduction="sum").item())
        odds.append(totals[0] - totals[1])
    return np.array(odds)


def ranked_right(path: Path) -> float:
    """Returns the share of test pairs in which DPO's implicit reward is higher for the chosen reply."""
    return float(np.mean(log_odds(path) > log_odds(MODEL)))


TEST_SCORES = {"grpo": accuracy, "dpo": ranked_right}
