"""Runs a generative judge on the run's own devices, through the engine."""

import datetime

import jax
from jax.sharding import Mesh

from jaxrl.data.rows import Row
from jaxrl.data.vision.media import DecodedRow, media_in
from jaxrl.data.vision.media_tokens import MediaItems
from jaxrl.rewards.judge import Judge, JudgeReply, JudgeRequest
from jaxrl.rewards.reward import RewardBatch
from jaxrl.rewards.think_tags import ThinkTagRestorer
from jaxrl.rollout.engine import Engine
from jaxrl.rollout.inference_model import InferenceModel
from jaxrl.rollout.sampling import SamplingParams
from jaxrl.rollout.stops import StopCriteria
from jaxrl.sharding.devices import on_device
from jaxrl.workers.policy import Policy
from jaxrl.workers.reward_models.spec import RewardModelSpec


class LocalJudge(Judge):
    def __init__(self, spec: RewardModelSpec, mesh: Mesh, date: datetime.date):
        super().__init__(spec.config, spec.key, spec.run.data.answer_column)
        self._spec = spec
        self._mesh = mesh
        self._encoder = spec.encoder(None, date)
        self.special_tokens = self._encoder.special_tokens
        self.is_multimodal = self._encoder.is_multimodal

    def load(self, reserved: int) -> None:
        self._params = self._spec.read(self._mesh)
        self._reserved = reserved
        model, kernel = self._spec.checked()
        self._step = Policy(InferenceModel(model), SamplingParams(temperature=0), kernel).decode_step

    def score(self, batch: RewardBatch) -> list[float | None]:
        questions = self.questions(batch)
        if not questions:
            return self.verdicts(batch, {})
        prompts = self._encode(questions)
        stops = StopCriteria(self._encoder.stop_ids)
        sizes = self._spec.engine_sizes(max(map(len, prompts)), self._mesh, self._reserved)
        params = on_device(self._params)
        key = jax.random.key(0)
        engine = Engine(self._step, params, self._mesh, stops, sizes, keep_features=True)
        rollout = engine.generate(prompts, key)
        rows = [Row(request.text, {}, row.place) for request, row in questions.items()]
        ids = rollout.completion_ids
        texts = ThinkTagRestorer(self._encoder)(rows, self._encoder.decode(ids), ids)
        replies = [JudgeReply(text, not is_cut) for text, is_cut in zip(texts, rollout.truncated, strict=True)]
        return self.verdicts(batch, dict(zip(questions, replies, strict=True)))

    def _encode(self, questions: dict[JudgeRequest, Row]) -> list[list[int]]:
        """Returns each question's ids. Those about one row share its media, so that the tower reads each once."""
        items_by_row = {0: list[MediaItems]()}
        prompts = []
        for (text, media_row), row in questions.items():
            media = media_in(row) if media_row else []
            if media_row not in items_by_row:
                media_only = DecodedRow("", {}, row.place, turns=[{"role": "user", "content": media}])
                items_by_row[media_row] = self._encoder.expand_media(media_only)[1]
            question = DecodedRow(text, {}, row.place, turns=[{"role": "user", "content": [*media, text]}])
            prompts.append(self._encoder.encode_with_media(question, items_by_row[media_row]))
        return prompts
