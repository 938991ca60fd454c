"""A generative judge on the run's own devices. It runs through the sampler."""

import datetime

import jax
from jax.sharding import Mesh

from jaxrl.data.rows import Row
from jaxrl.data.vision.media import Shown, pictures_in
from jaxrl.data.vision.pictures import Picture
from jaxrl.rewards.judge import Judge, Question, Reply
from jaxrl.rewards.responses import Responses
from jaxrl.rewards.reward import Batch
from jaxrl.rollout.sampler import sample
from jaxrl.rollout.sampling import Sampling
from jaxrl.rollout.served import Served
from jaxrl.rollout.stops import Stops
from jaxrl.sharding.devices import on_device
from jaxrl.training.policy import Policy
from jaxrl.training.reward_models.grader import Grader


class LocalJudge(Judge):
    def __init__(self, grader: Grader, mesh: Mesh, date: datetime.date):
        super().__init__(grader.config, grader.key, grader.run.data.answer_column)
        self._grader, self._mesh, self._encoder = grader, mesh, grader.encoder(None, date)
        self.special_tokens, self.sees = self._encoder.special_tokens, self._encoder.sees

    def load(self, reserved: int) -> None:
        self._params, self._reserved = self._grader.read(self._mesh), reserved
        model, kernel = self._grader.checked()
        self._step = Policy(Served(model), Sampling(temperature=0), kernel).decode_step

    def score(self, batch: Batch) -> list[float | None]:
        if not (questions := self.questions(batch)):
            return self.verdicts(batch, {})
        prompts, stops = self._encode(questions), Stops(self._encoder.stop_ids)
        sizes = self._grader.sampler_sizes(max(map(len, prompts)), self._mesh, self._reserved)
        params, key = on_device(self._params), jax.random.key(0)
        rollout = sample(self._step, sizes, self._mesh, params, prompts, key=key, stops=stops, keep_features=True)
        rows, ids = [Row(it.text, {}, row.place) for it, row in questions.items()], rollout.completions
        texts = Responses(self._encoder)(rows, self._encoder.decode(ids), ids)
        replies = [Reply(text, not is_cut) for text, is_cut in zip(texts, rollout.truncated, strict=True)]
        return self.verdicts(batch, dict(zip(questions, replies, strict=True)))

    def _encode(self, questions: dict[Question, Row]) -> list[list[int]]:
        """The questions about a row share its pictures, so that the tower reads each once."""
        pictures, prompts = {0: list[Picture]()}, []
        for (text, pictured_row), row in questions.items():
            media = pictures_in(row) if pictured_row else []
            if pictured_row not in pictures:
                alone = Shown("", {}, row.place, turns=[{"role": "user", "content": media}])
                pictures[pictured_row] = self._encoder.illustrate(alone)[1]
            asked = Shown(text, {}, row.place, turns=[{"role": "user", "content": [*media, text]}])
            prompts.append(self._encoder.encode_around(asked, pictures[pictured_row]))
        return prompts
