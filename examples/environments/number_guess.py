"""An environment for OpenEnv. `configs/openenv.yaml` trains on it, and `make_app` serves it."""

import random
import re

from openenv.core.env_server import Action, Environment, Observation, State, create_fastapi_app


class GuessAction(Action):
    text: str


class HintObservation(Observation):
    hint: str


class NumberGuess(Environment):
    SUPPORTS_CONCURRENT_SESSIONS = True

    def reset(self, seed=None, episode_id=None, **kwargs) -> HintObservation:
        self._number = random.Random(seed).randint(1, 9)
        self._state = State(episode_id=episode_id)
        return HintObservation(hint="Guess my number, from 1 to 9. Reply with one digit.")

    def step(self, action: GuessAction, timeout_s=None, **kwargs) -> HintObservation:
        self._state.step_count += 1
        digit = re.search(r"\d", action.text)
        if not digit:
            return HintObservation(hint="Reply with one digit.")
        guess = int(digit[0])
        if guess == self._number:
            return HintObservation(hint="Right.", reward=1.0, done=True)
        return HintObservation(hint="Higher." if guess < self._number else "Lower.")

    @property
    def state(self) -> State:
        return self._state


def make_app():
    return create_fastapi_app(NumberGuess, GuessAction, HintObservation, max_concurrent_envs=256)
