"""Shows a job's data for `--dry-run`: what the model will read, what is dropped, and how rules score it."""

import collections
import itertools
import math
import re
import textwrap
from typing import Any

import numpy as np

from jaxrl.data.pairs import PairExample
from jaxrl.data.prompts import PromptBatch
from jaxrl.data.readers.preferences import SIDES
from jaxrl.data.rows import sample_evenly
from jaxrl.data.sft import SFTExample
from jaxrl.job.job import Job
from jaxrl.reporting import console

_PROMPTS_SHOWN = 4
_DROPPED_SHOWN = 3
_REFERENCES_SCORED = 500
# For each source, the places of its rows among those that were kept.
_Members = dict[str, list[int]]


def show_data(job: Job) -> None:
    length_sample = job.stream.length_sample
    total = len(job.stream.rows)
    eval_sets = job.eval_sets or job.loss_sets
    sets = {"train": length_sample} | {f"eval {name}": prompts for name, prompts in eval_sets.items()}
    members = {name: _by_source(prompts) for name, prompts in sets.items()}
    for indices in list(filter(None, members["train"].values()))[:_PROMPTS_SHOWN]:
        first = length_sample.rows[indices[0]]
        for title, ids in _texts(job, first.place, length_sample.ids[indices[0]]).items():
            _show_prompt(job, title, ids)
        if job.config.algorithm.teaches_itself:
            _show_prompt(job, f"{first.place}, with its hint", job.hinted_ids(first))
    sample_size = len(length_sample.ids) + length_sample.dropped + length_sample.skipped
    remark = f" The figures for them are from an even sample of {sample_size:,}." if sample_size < total else ""
    console.print_message(f"{total:,} rows to train on.{remark}")
    table = [line for name, prompts in sets.items() for line in _lengths(name, prompts, members[name])]
    console.show_table(["set", "source", "rows", "dropped", "tokens: min", "median", "95%", "max"], table)
    for prompts in sets.values():
        for row in prompts.too_long[:_DROPPED_SHOWN]:
            console.print_message(f"Dropped, with {row.tokens:,} tokens: {row.place}")
    for name, prompts in sets.items():
        if prompts.skipped:
            console.print_message(f"Skipped as unreadable: {prompts.skipped:,} row(s) of {name}.")
    if job.config.algorithm.is_supervised:  # Only its evaluations are scored.
        del sets["train"]
    if not job.config.algorithm.learns_pairs:
        _show_references(job, sets, members)
    console.print_message("")


def _by_source(prompts: PromptBatch[Any]) -> _Members:
    members = collections.defaultdict(list)
    for index, row in enumerate(prompts.rows):
        members[row.source].append(index)
    return {source: members[source] for source in sorted({*members, *(row.source for row in prompts.too_long)})}


def _texts(job: Job, place: str, encoded: list[int] | SFTExample) -> dict[str, list[int]]:
    """Returns the ids of each text that a row gives the model, by a title."""
    if not isinstance(encoded, PairExample):
        return {place: encoded.context + encoded.rest if isinstance(encoded, SFTExample) else encoded}
    # A reward model's last token only marks where the score is read.
    end = -1 if job.config.algorithm.trains_reward_model else None
    return {f"{place}, {name}": encoded.context + side[:end] for name, side in zip(SIDES, encoded.sides, strict=True)}


def _show_prompt(job: Job, place: str, ids: list[int]) -> None:
    text = job.encoder.decode_raw(ids)
    repeats = {id_ for id_, after in itertools.pairwise(ids) if id_ == after}
    # An image is one placeholder, hundreds of times over.
    for token, id_ in job.encoder.special_tokens.items():
        if id_ in repeats:
            text = re.sub(rf"({re.escape(token)}){{2,}}", lambda run: f"{run[1]}*{len(run[0]) // len(run[1])}", text)
    console.print_message(f"{place}, as the model reads it:")
    console.print_message(textwrap.indent(text, "  | ", lambda _: True).removesuffix("\n") + "\n")


def _lengths(name: str, prompts: PromptBatch[Any], members: _Members) -> list[list[str]]:
    """Returns a table row of lengths for each source. They include dropped rows, to help in choosing the limit."""
    table = []
    for source, indices in members.items():
        dropped = [row.tokens for row in prompts.too_long if row.source == source]
        lengths = [len(prompts.ids[index]) for index in indices] + dropped
        quantiles = np.quantile(lengths, [0, 0.5, 0.95, 1], method="nearest")
        table.append([name, source, *(f"{number:,}" for number in (len(lengths), len(dropped), *quantiles))])
    return table


def _show_references(job: Job, sets: dict[str, PromptBatch[Any]], members: dict[str, _Members]) -> None:
    table = []
    for name, prompts in sets.items():
        for source, indices in members[name].items():
            rows = [prompts.rows[index] for index in sample_evenly(indices, _REFERENCES_SCORED)]
            scores = job.reward_manager.score_references(rows).items()
            table += [[name, source, rule, f"{score:.3f}"] for rule, score in scores if not math.isnan(score)]
    if table:
        console.print_message(
            "The rules' mean scores for the reference answers. Below 1, a right answer may go unrewarded."
        )
        console.show_table(["set", "source", "rule", "score"], table)
