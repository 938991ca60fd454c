"""Scores completions with a sequence classifier, which runs as a critic does."""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from jax.sharding import Mesh

from jaxrl.data.batch import RolloutBatch
from jaxrl.data.encoder import PromptEncoder
from jaxrl.data.packing import shared_prefix
from jaxrl.data.pairs import scored_length
from jaxrl.data.replies.readers import THINK
from jaxrl.data.rows import Row
from jaxrl.data.vision.media import without_media
from jaxrl.data.vision.media_tokens import MediaItems, MultimodalIds
from jaxrl.errors import ModelError
from jaxrl.models.trainable import SplitParams
from jaxrl.rewards.alignment import last_whole_tokens, prefix_ends_in
from jaxrl.rewards.judge import as_plain_text
from jaxrl.rewards.reward import Reward, RewardBatch, RewardInput
from jaxrl.sharding.devices import on_device, oom_hint
from jaxrl.workers.policy import Critic
from jaxrl.workers.reward_models.spec import RewardModelSpec
from jaxrl.workers.runner import ModelRunner

_MARK = "\N{OBJECT REPLACEMENT CHARACTER}"


class _RewardModelInput(NamedTuple):
    ids: list[int]
    wanted: np.ndarray
    """The tokens at which the head is read, in order."""
    prompt_length: int


def _shared_prompt(group: Sequence[_RewardModelInput]) -> list[int]:
    shared = shared_prefix([[*member.ids[: member.prompt_length], 0] for member in group])
    ids = group[0].ids
    return ids.opening(len(shared)) if isinstance(ids, MultimodalIds) else shared


class RewardModel(Reward):
    """A sequence classifier of one label. It reads the row's conversation and the reply under its own template."""

    def __init__(self, spec: RewardModelSpec, mesh: Mesh, policy_encoder: PromptEncoder):
        super().__init__(spec.config, spec.key)
        self._spec = spec
        self._mesh = mesh
        self._policy_encoder = policy_encoder
        self._encoder = spec.encoder(False if spec.run.data.chat_template is False else None, policy_encoder.date)
        self._special_tokens = self._encoder.special_tokens
        self._padding = spec.saved.family.text_keys(spec.saved.config).get("pad_token_id")

    def check(self, row: Row) -> bool:
        if not self._encoder.is_templated and (row.system_prompt or not isinstance(row.prompt, str)):
            raise ModelError(
                f"{self.key}.path: {self.config.path} has no chat template for the messages of {row.place}."
            )
        return True

    def load(self, reserved: int) -> None:
        self._weights: SplitParams = self._spec.read(self._mesh)
        self._reserved = reserved
        model, kernel = self._spec.checked()
        self._critic = Critic(model, kernel)

    def score(self, batch: RewardBatch) -> list[Any]:
        by_row = itertools.groupby(batch.episodes, lambda episode: id(episode.row))
        outputs = self._head_outputs([self._encode_group(episodes) for _, episodes in by_row])
        return outputs if self.config.per_token else [values[-1] for values in outputs]

    def _encode_group(self, group: Iterable[RewardInput]) -> list[_RewardModelInput]:
        first, *others = group
        row, media = self._encoder.expand_media(first.row if self._encoder.is_multimodal else without_media(first.row))
        return [self._encode(episode, row, media) for episode in (first, *others)]

    def _encode(self, episode: RewardInput, row: Row, media: Sequence[MediaItems]) -> _RewardModelInput:
        # Without the tag that the prompt has opened, a thought that was cut off would pass for an answer.
        lacks_opening = episode.response.startswith(THINK) and not episode.text.lstrip().startswith(THINK)
        reply = (THINK if lacks_opening else "") + as_plain_text(episode.text, self._special_tokens)
        text = self._text(row, reply)
        closing = self._text(row, _MARK).rpartition(_MARK)[2]
        ids, ends = self._encoder.tokenise(text, row.place, templated=self._encoder.is_templated)
        ids = ids[: scored_length(ids, self._padding)]
        ends = ends[: len(ids)]
        ids, repeats = self._encoder.expand(ids, media, row.place)
        places = prefix_ends_in(text.removesuffix(closing), episode.text)
        characters = [0, *self._policy_encoder.token_ends(episode.ids)][:-1] if self.config.per_token else [0]
        earlier = last_whole_tokens(np.repeat(ends, repeats), places[np.minimum(characters, len(episode.text))])
        return _RewardModelInput(ids, np.append(earlier, len(ids) - 1), earlier[0] + 1)

    def _text(self, row: Row, reply: str) -> str:
        if not self._encoder.is_templated:
            self.check(row)
            return f"{row.prompt}{reply}"
        return self._encoder.render(
            [*row.messages, {"role": "assistant", "content": reply}], row.place, open_turn=False
        )

    def _head_outputs(self, groups: Sequence[Sequence[_RewardModelInput]]) -> list[np.ndarray]:
        """Returns the head's output at each input's `wanted` tokens.

        A group's prompt is computed once. A critic gives the value before each token, so one more token is added.
        """
        prompts = list(map(_shared_prompt, groups))
        rests = {
            (number, member): [*encoded.ids[len(prompts[number]) :], 0]
            for number, group in enumerate(groups)
            for member, encoded in enumerate(group)
        }
        sizes = self._spec.forward_sizes(
            max(map(len, prompts)), max(map(len, rests.values())), self._mesh, self._reserved, self._critic.kernel
        )
        lengths = np.zeros((len(groups), max(map(len, groups))), np.int32)
        tokens = np.zeros((*lengths.shape, sizes.shapes[0].completion_width), np.int32)
        for episode, rest in rests.items():
            tokens[episode][: len(rest)] = rest
            lengths[episode] = len(rest)
        completions = RolloutBatch(prompts, tokens.reshape(lengths.size, -1), lengths.ravel())
        with oom_hint(f"scoring with {self.title}", "use a smaller one, or more devices"):
            runner = ModelRunner(self._critic, sizes, self._mesh)
            wait_for_values = runner.compute_outputs(on_device(self._weights), completions)
            values = wait_for_values().reshape(tokens.shape)
        outputs = []
        for number, member in rests:
            places = groups[number][member].wanted - len(prompts[number]) + 1
            outputs.append(values[number, member][places])
        return outputs
