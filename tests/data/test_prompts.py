import pytest

from jaxrl.data.encoder import PromptEncoder
from jaxrl.data.prompts import PromptStream, TokenLimit, encode_all, usual_longest
from jaxrl.data.rows import Row
from jaxrl.errors import ConfigError, DataError, ModelError
from jaxrl.weights.saved_model import SavedModel
from tests import tiny
from tests.tiny import ASSISTANT, BOS, END, EOS, USER

A, B = tiny.WORDS.index("a"), tiny.WORDS.index("b")
MESSAGES = [{"role": "user", "content": "a b"}]


def encoder(folder, chat_template=None):
    return PromptEncoder(SavedModel.open(folder), chat_template)


def row(prompt):
    return Row(prompt, {}, "line 9")


@pytest.mark.parametrize("prompt", ["a b", MESSAGES])
def test_the_template_gives_one_bos_and_opens_the_assistants_turn(tiny_model, prompt):
    assert encoder(tiny_model).encode(row(prompt)) == [BOS, USER, A, B, END, ASSISTANT]


def test_plain_text_gets_what_its_tokenizer_gives_it(tiny_model, tmp_path):
    bare = tiny.write_model(tmp_path, template=None)
    assert encoder(tiny_model, False).encode(row("a b")) == encoder(bare).encode(row("a b")) == [BOS, A, B]
    assert encoder(tiny_model, False).encode(row("<bos><user>a")) == [BOS, USER, A]
    with pytest.raises(ConfigError, match="has no chat template"):
        encoder(bare, True)
    with pytest.raises(DataError, match=r"line 9 holds chat messages.*the model has none"):
        encoder(bare).check(row(MESSAGES))


def test_text_is_not_wrapped_twice(tiny_model, tmp_path):
    with pytest.raises(DataError, match=r"line 9.*'<user>'.*chat_template: false"):
        encoder(tiny_model).check(row("<user>a"))
    in_words = encoder(tiny.write_model(tmp_path, template="Question: {{ messages[0].content }} Answer:"))
    in_words.check(row("End with Answer: and a number."))
    with pytest.raises(DataError, match="chat_template: false"):
        in_words.check(row("Question: a Answer:"))


def test_a_template_that_refuses_a_row_names_it(tiny_model):
    with pytest.raises(DataError, match=r"line 9.*No such role"):
        encoder(tiny_model).encode(row([{"role": "narrator", "content": "a"}]))


def test_a_role_that_the_template_would_leave_out_is_refused(tmp_path):
    template = "{% for m in messages if m.role in ('user', 'critic') %}<user>{{ m.content }}{% endfor %}"
    choosy = encoder(tiny.write_model(tmp_path, template=template))
    choosy.check(row([{"role": "critic", "content": "a b"}]))
    with pytest.raises(DataError, match=r"line 9 has the role 'usr'.*Did you mean user"):
        choosy.check(row([{"role": "usr", "content": "a b"}]))


def test_parts_that_are_all_text_are_sent_as_text(tiny_model):
    parts = [{"type": "text", "text": "a "}, {"type": "text", "text": "b"}]
    assert encoder(tiny_model).encode(row([{"role": "user", "content": parts}])) == [BOS, USER, A, B, END, ASSISTANT]


def test_the_template_gets_the_system_prompt_and_its_own_variables(tmp_path):
    template = "{% for m in messages %}{{ m.role[0] }} {{ m.content }} {% endfor %}{% if not think %}<end>{% endif %}"
    model = SavedModel.open(tiny.write_model(tmp_path, template=template))

    def spelt(prompt, **variables):
        encoder = PromptEncoder(model, None, template_kwargs=variables)
        return encoder.decode_raw(encoder.encode(Row(prompt, {}, "line 9", system_prompt="b")))

    assert spelt("a", think=True) == "s b u a"
    assert spelt([{"role": "system", "content": "c"}, *MESSAGES], think=False) == "s c u a b <end>"
    with pytest.raises(ConfigError, match=r"chat_template_kwargs\.thnk cannot apply"):
        spelt("a", thnk=True)
    with pytest.raises(DataError, match="line 9 is given a system_prompt"):
        PromptEncoder(model, False).check(Row("a", {}, "line 9", system_prompt="b"))


def test_one_long_prompt_does_not_set_the_usual_width():
    assert usual_longest([*range(10, 30)] * 5 + [900], count=8) == 29


def test_a_tokenizer_larger_than_its_model_is_refused(tmp_path):
    with pytest.raises(ModelError, match="token id 31"):
        encoder(tiny.write_model(tmp_path, vocab_size=16)).encode(row("z"))


def test_stop_ids_come_from_all_three_files(tmp_path):
    folder = tiny.write_model(tmp_path, eos_token_id=[A])
    tiny.edit_json(folder / "generation_config.json", eos_token_id=END)
    assert encoder(folder).stop_ids == {A, END, EOS}
    assert encoder(folder).decode([[B, USER, B, A], [B, B]]) == ["b b", "b b"]
    tiny.edit_json(folder / "generation_config.json", eos_token_id="<end>")
    with pytest.raises(ModelError, match=r"generation_config\.json: eos_token_id"):
        encoder(folder)


def test_the_stream_reshuffles_each_pass_and_restarts_anywhere(tiny_model):
    rows = [Row("a", {"id": index}, "") for index in range(10)]

    def ids(seed, *requests):
        stream = PromptStream(rows, encoder(tiny_model).encode, TokenLimit(9), seed=seed)
        return [row.columns["id"] for request in requests for row in stream.take(*request)[0].rows]

    whole = ids(0, (0, 20))
    assert sorted(whole[:10]) == sorted(whole[10:]) == list(range(10))
    assert whole[:10] != whole[10:]
    assert whole != ids(1, (0, 20))
    assert ids(0, (0, 7), (7, 7), (3, 9)) == whole[:14] + whole[3:12]


def test_rows_that_cannot_be_encoded_are_counted_apart_from_long_ones():
    rows, encode = [row("a"), row("skip"), row("long")], lambda row: None if row.prompt == "skip" else row.prompt
    listed = encode_all(rows, encode, TokenLimit(1))
    streamed, position = PromptStream(rows, encode, TokenLimit(1), seed=0).take(0, 10)
    assert (listed.rows, listed.dropped, listed.skipped) == (rows[:1], 1, 1)
    assert {streamed.skipped, streamed.dropped} <= {9, 10}
    assert position == 10 + streamed.skipped + streamed.dropped


def test_long_prompts_are_dropped_and_counted_on_both_paths(tiny_model):
    rows, encode = [row("a"), row("a b"), row("a b a")], encoder(tiny_model).encode
    listed = encode_all(rows, encode, TokenLimit(6))
    streamed, position = PromptStream(rows, encode, TokenLimit(6), seed=0).take(0, 21)
    assert (listed.rows, listed.dropped) == (rows[:2], 1)
    assert streamed.longest == 6
    assert streamed.dropped == position - 21 in (10, 11)
    with pytest.raises(DataError, match=r"data.max_prompt_tokens \(4\); the shortest has 5"):
        encode_all(rows, encode, TokenLimit(4))
