import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxrl.data.packing import PackShape, PromptGroup, micro_batches, plain_completion

LENGTHS = st.lists(st.tuples(st.integers(1, 8), st.lists(st.integers(1, 10), max_size=6)), max_size=6)


@given(LENGTHS, st.integers(0, 3), st.integers(20, 60), st.integers(1, 3), st.integers(1, 9), st.integers(1, 2))
def test_every_episode_can_be_read_back_once_with_its_own_context(lengths, shared, tokens, packs, places, more):
    ids, numbers = iter(range(1, 10_000)), iter(range(100))
    groups = [
        PromptGroup(
            [*range(-shared, 0), *(next(ids) for _ in range(prompt))], {next(numbers): pool[n] for n in completions}
        )
        for prompt, completions in lengths
        # Completions of one length are equal.
        for pool in [{n: plain_completion([next(ids) for _ in range(n)]) for n in completions}]
    ]
    shapes = [PackShape(tokens, packs, places, 11, 10), PackShape(tokens // 2, more * packs, places, 11, 10)]
    shapes.append(PackShape(2 * tokens, packs, places, 11, 10))
    found = []
    for batch in micro_batches(groups, shapes):
        for pack, place in np.argwhere(batch.episode >= 0):
            targets = batch.first_target[pack, place] + np.arange(batch.length[pack, place])
            last = batch.target_source[pack, targets[-1]]
            prefix = batch.prefix_start[pack, last] + np.arange(batch.prefix_length[pack, last])
            context = np.r_[: batch.shared_length[pack], prefix, batch.segment_start[pack, last] : last + 1]
            assert batch.positions[pack, context].tolist() == list(range(len(context)))
            assert batch.target_source[pack, targets].tolist() == context[-len(targets) :].tolist()
            episode = batch.ids[pack, context].tolist(), batch.target_ids[pack, targets].tolist()
            found.append((batch.episode[pack, place], *episode))
        for pack in batch.ids:
            assert len(set(pack[pack != 0])) == np.count_nonzero(pack), "a pack repeats nothing"
    want = [(n, [*it.prompt, *one.inputs], [*one.targets]) for it in groups for n, (one,) in it.completions.items()]
    assert sorted(found) == want


def groups_of(lengths):
    numbers = iter(range(10_000))
    return [
        PromptGroup([1 + group] * 8, {(n := next(numbers)): plain_completion([n] * length) for length in its_lengths})
        for group, its_lengths in enumerate(lengths)
    ]


def test_only_the_rows_that_need_a_long_pack_cause_one():
    groups = groups_of([[500, 10, 10, 10], *[[20] * 8] * 30])
    batches = list(micro_batches(groups, [PackShape(512, 1, 64, 8, 505), PackShape(128, 4, 64, 8, 505)]))
    assert [batch.shape.tokens for batch in batches] == [512] + [128] * (len(batches) - 1)
    assert np.mean([batch.owner >= 0 for batch in batches[1:-1]]) > 0.85


@pytest.mark.parametrize(
    ("lengths", "pack_lengths"),
    [
        ([[9]] * 3, [64]),
        ([[9]] * 5, [128]),
        ([[9]] * 9, [128, 64]),
        ([[9]] * 13, [256]),
        ([[9]] * 25, [256, 128, 64]),
        ([[65]] * 2, [256]),
    ],
    ids=["a quarter", "a half", "just over a half", "over three quarters", "the rest of a longer step", "long rows"],
)
def test_two_smaller_packs_take_the_place_of_one_with_much_padding(lengths, pack_lengths):
    ladder = [PackShape(tokens, 1, 64, 8, 65) for tokens in (256, 128, 64)]
    batches = list(micro_batches(groups_of(lengths), ladder))
    assert [batch.shape.tokens for batch in batches] == pack_lengths
    episodes = np.concatenate([batch.episode[batch.episode >= 0] for batch in batches])
    assert sorted(episodes) == list(range(len(lengths)))


def test_a_host_lays_out_its_own_packs_alone_and_knows_where_every_episode_is():
    groups, shapes = groups_of([[9, 30, 4], [20, 20], [5], [31, 2, 2]]), [PackShape(48, 4, 3, 8, 32)]
    for whole, own in zip(micro_batches(groups, shapes), micro_batches(groups, shapes, lambda _: {2, 3}), strict=True):
        np.testing.assert_array_equal(own.episode, whole.episode)
        jax.tree.map(lambda got, want: np.testing.assert_array_equal(got[2:], want[2:]), own, whole)
        assert whole.ids[:2].any()
        assert not own.ids[:2].any()
