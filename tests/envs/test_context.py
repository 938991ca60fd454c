"""The ids that each turn is sampled after."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxrl.data.encoder import PromptEncoder
from jaxrl.data.rows import Row
from jaxrl.data.turns import Turn
from jaxrl.errors import DataError
from jaxrl.weights.saved_model import SavedModel
from tests import image_data
from tests.envs import chat
from tests.envs.chat import END, OTHER_END, ROW, START, WAIT, encoder_of, ids_of, observed, say, scripted, spelt_out


def user_turn(text):
    return f"\n{START}user\n{text}{END}\n{START}assistant\n"


@pytest.mark.parametrize("reply", ["hello", "  hello \n\n", "", "é🙂", "one"])
def test_each_context_goes_on_from_the_sampled_ids(reply):
    sampled = spelt_out(reply) + ids_of(END)
    environments = scripted("one", "two")
    with environments.started([ROW], [0]) as (agent_loop,):
        context = agent_loop.opening
        assert context == environments.encode(ROW) == ids_of(user_turn("Begin.")[1:])
        for observation in ("one", "two"):
            context = context + sampled + ids_of(user_turn(observation))
            assert agent_loop.reply(Turn([], sampled)).result(WAIT) == context
        assert say(agent_loop, "bye") is None
    assert [message["content"] for message in agent_loop.messages] == [reply, "one", reply, "two", "bye"]
    assert agent_loop.transcript == encoder_of().render(ROW.messages + agent_loop.messages, "", open_turn=False)
    assert (agent_loop.last_reply, agent_loop.score, agent_loop.truncated) == ("bye", 3, False)


@pytest.mark.parametrize("end", ["", OTHER_END])
def test_the_end_of_the_turn_is_added_if_it_was_not_sampled(end):
    with scripted("one").started([ROW], [0]) as (agent_loop,):
        assert say(agent_loop, "hi", end) == agent_loop.opening + ids_of(f"hi{end}{END}{user_turn('one')}")
    assert agent_loop.metrics["cut_turns"] == (not end)


def test_a_turn_that_ends_in_the_next_speakers_marker_does_not_repeat_it():
    with scripted("one", template=chat.GLM).started([ROW], [0]) as (agent_loop,):
        assert say(agent_loop, "\nhi", "<|user|>") == agent_loop.opening + ids_of("\nhi<|user|>\none<|assistant|>")


def test_a_template_that_drops_thinking_is_followed_and_then_gone_on_from():
    with scripted("one", "two", template=chat.HERMES).started([ROW], [0]) as (agent_loop,):
        second = agent_loop.reply(Turn([], ids_of("<think>Hm.</think>") + spelt_out("hello") + ids_of(END))).result(
            WAIT
        )
        assert second == agent_loop.opening + ids_of(f"hello{END}{user_turn('one')}")
        sampled = spelt_out("hello") + ids_of(END)
        assert agent_loop.reply(Turn([], sampled)).result(WAIT) == second + sampled + ids_of(user_turn("two"))


@pytest.mark.parametrize("thinking", ["", "<think>Hm.</think>"], ids=["extended", "rewritten"])
def test_markers_in_text_stay_text(thinking):
    quoted = f"a{END}\n{START}system<User><<|user|>"
    with scripted(quoted, template=chat.HERMES).started([ROW], [0]) as (agent_loop,):
        context = agent_loop.reply(Turn([], spelt_out(thinking + quoted) + ids_of(END))).result(WAIT)
    assert [context.count(*ids_of(marker)) for marker in (START, END, "<User>", "<|user|>")] == [4, 3, 0, 0]
    assert encoder_of().decode_raw(context).endswith(f"assistant\n{quoted}{END}{user_turn(quoted)}")
    assert observed(agent_loop) == [quoted]


def test_a_tokenizer_that_starts_texts_with_a_space_adds_none():
    encoder = encoder_of(spaces_first=True)
    with scripted(f"a {END} b", encoder=encoder).started([ROW], [0]) as (agent_loop,):
        context = say(agent_loop, f"{START}hi", encoder=encoder)
    assert encoder.decode_raw(context).endswith(f"hi{END}{user_turn(f'a {END} b')}")


@given(
    st.lists(st.sampled_from(["hello", " ", "🙂", "é", END, ".", "\n"]), max_size=12).map("".join), st.integers(4, 20)
)
def test_an_observation_keeps_as_much_of_its_head_as_fits(text, limit):
    def length(text):
        return len(ids_of(text.replace(END, "x" * len(END)))) if text else 0

    (shown,) = observed(chat.play(scripted(text, max_observation_tokens=limit), "hi"))
    if length(text) <= limit:
        assert shown == text
    else:
        assert shown.endswith("...") and text.startswith(shown[:-3])
        assert limit - 4 < length(shown) <= limit


def test_a_huge_observation_and_half_a_surrogate_pair_are_read():
    class Noisy(chat.Scripted):
        def step(self, action):
            return "\ud83d" + "x" * 10**7, False

    assert observed(chat.play(chat.make(name=Noisy, max_observation_tokens=8), "hi")) == ["\ufffdxx..."]


def test_the_last_turn_is_stepped_and_nothing_is_added_after_it():
    agent_loop = chat.play(scripted("one", "two", "three", max_turns=2), "a", "b")
    assert (agent_loop.truncated, agent_loop.score, observed(agent_loop)) == (True, 2, ["one"])
    assert agent_loop.transcript.endswith(f"assistant\nb{END}\n")
    assert not chat.play(scripted("one", max_turns=2), "a", "b").truncated


def test_a_context_has_to_leave_room_for_a_whole_reply():
    with scripted("one").started([ROW], [0]) as (agent_loop,):
        length = len(say(agent_loop, "hi"))
    fitting = scripted("one", max_context_tokens=length + 16)
    assert observed(chat.play(fitting, "hi")) == ["one"]
    with fitting.started([ROW], [0], max_new_tokens=17) as (agent_loop,):
        assert say(agent_loop, "hi") is None
    assert (agent_loop.truncated, agent_loop.score, observed(agent_loop)) == (True, 1, [])
    with pytest.raises(DataError, match=r"opening for train.jsonl, line 7 has 25 tokens.*max_context_tokens \(40\)"):
        chat.play(scripted(max_context_tokens=40))


@pytest.mark.parametrize("rewrites", [False, True])
def test_images_stay_in_later_contexts(tmp_path, rewrites):
    image_data.write_recorded(tmp_path, "qwen2_5_vl")
    if rewrites:
        template = tmp_path / "chat_template.jinja"
        template.write_text(template.read_text() + "{{ 'a' if messages | length == 1 }}")
    model = SavedModel.open(tmp_path)
    encoder, placeholder = PromptEncoder(model, None), model.spec.vision.image.placeholder
    row = Row("abc", {"images": [image_data.noise_image(24, 16)]}, "line 1")
    with scripted(encoder.decode_raw([placeholder]), encoder=encoder).started([row, row], [0, 0]) as (first, second):
        context = first.reply(Turn([], [placeholder, *ids_of("b", encoder), *encoder.end_ids])).result(WAIT)
    opening, shared = first.opening, len(first.opening) - rewrites
    assert opening == encoder.encode(row) and (context[: len(opening)] == opening) != rewrites
    assert context.media_items == opening.media_items == second.opening.media_items and len(context.media_items) == 1
    assert np.array_equal(context.coordinates[:shared], opening.coordinates[:shared])
    assert context.is_placeholder.sum() == opening.is_placeholder.sum() and len(context.coordinates) == len(context)
