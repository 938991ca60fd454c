"""Plays an agent's episodes over the real endpoint, with replies that a test dictates in the sampler's place."""

import numpy as np

from jaxrl.data.turns import Turn
from jaxrl.envs.config import EnvironmentConfig
from jaxrl.rollout.config import RolloutConfig
from jaxrl.serving.agents.factory import AgentFactory
from tests.envs import chat
from tests.envs.chat import END, ROW, WAIT


def make(agent, template=chat.HERMES, **config):
    settings = EnvironmentConfig(agent=agent, **config)
    return AgentFactory(settings, chat.encoder_of(template), {}, RolloutConfig(max_new_tokens=16), "tiny")


def turn_of(context, text, end=END):
    """The text has a token for each character, so that tokenising it again would give other ids."""
    ids = chat.spelt_out(text) + (chat.ids_of(end) if end else [])
    return Turn(context, ids, np.full(len(ids), -0.5), is_cut=not end)


def play(factory, *replies, row=ROW):
    """Returns the episode and its turns. A reply is a text, or a text and what ends it."""
    turns = []
    with factory.started([row], [5]) as (episode,):
        context = episode.opening
        for reply in replies:
            turns.append(turn_of(context, *([reply] if isinstance(reply, str) else reply)))
            context = episode.reply(turns[-1]).result(WAIT)
        assert context is None
    return episode, turns


def extends(turn, earlier):
    return turn.context[: len(earlier.context) + len(earlier.ids)] == earlier.context + earlier.ids
