import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from jaxrl.data.packing import Group, PackShape, micro_batches, plain_completion

LENGTHS = st.lists(st.tuples(st.integers(1, 8), st.lists(st.integers(1, 10), max_size=6)), max_size=6)


@given(LENGTHS, st.integers(0, 3), st.integers(20, 60), st.integers(1, 3), st.integers(1, 9))
def test_every_episode_can_be_read_back_once_with_its_own_context(lengths, shared, tokens, packs, places):
    ids, numbers = iter(range(1, 10_000)), iter(range(100))
    groups = [
        Group([*range(-shared, 0), *(next(ids) for _ in range(prompt))], {next(numbers): pool[n] for n in completions})
        for prompt, completions in lengths
        # Completions of one length are equal.
        for pool in [{n: plain_completion([next(ids) for _ in range(n)]) for n in completions}]
    ]
    shapes = [PackShape(size, packs, places, 11, 10) for size in (tokens, tokens // 2)]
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
