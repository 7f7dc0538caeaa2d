from itertools import islice

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from unite.data.frames import hold_out
from unite.data.sampling.batches import TrainingBatches, common_sizes, validation_batches
from unite.data.synthetic.rooms import Rooms


@given(n=st.integers(1, 30), per_slot=st.integers(1, 4), slots=st.integers(1, 3))
def test_each_epoch_shows_every_image_in_full_batches_whatever_the_slots(n, per_slot, slots):
    def keys(batches):
        return [key for batch in islice(batches, 2 * len(batches)) for key in batch]

    shared = TrainingBatches(n, per_slot * slots, seed=1, slots=slots)
    assert keys(shared) == keys(TrainingBatches(n, per_slot * slots, seed=1))
    assert set(keys(shared)) == {(epoch, index) for epoch in (0, 1) for index in range(n)}
    assert {len(batch) for batch in islice(shared, 2 * len(shared))} == {per_slot}


def test_the_order_changes_with_epoch_and_seed():
    epochs = [b for seed in (0, 1) for b in islice(TrainingBatches(20, 20, seed), 2)]
    assert len({tuple(index for _, index in batch) for batch in epochs}) == 4


@given(n=st.integers(1, 30), per_slot=st.integers(1, 4), slots=st.integers(1, 5))
def test_validation_counts_every_image_once_and_gives_every_slot_a_batch(n, per_slot, slots):
    batches = validation_batches(n, per_slot, slots)
    assert [index for batch in batches for _, index in batch] == list(range(n))
    assert len(batches) >= slots


def test_a_hold_out_is_apart_from_the_rest():
    rest, held = (
        {part.name(i) for i in range(len(part))}
        for part in hold_out(Rooms("train", 50, (8, 8)), 0.2)
    )
    assert (len(rest), len(held), len(rest | held)) == (40, 10, 50)


@given(
    n=st.integers(2, 60),
    per_slot=st.integers(1, 4),
    slots=st.integers(1, 2),
    share=st.floats(0, 1),
    seed=st.integers(0, 99),
)
def test_a_batch_has_one_size_and_always_the_rarer_task(n, per_slot, slots, share, seed):
    rng, batch = np.random.default_rng(seed), 2 * per_slot * slots
    labelled = np.stack([np.ones(n, bool), rng.random(n) < share], 1)
    labelled[0, 1], sizes = True, common_sizes(rng.choice([100, 104, 180], (n, 2)))
    batches = TrainingBatches(n, batch, seed, slots, sizes, labelled)
    keys = np.array(list(batches.of_epoch(3))).reshape(batches.steps_per_epoch, batch, 4)
    assert (keys[..., 2:] == keys[:, :1, 2:]).all()
    assert labelled[keys[..., 1], 1].any(1).all()
    repeats = keys[..., 0] != 3
    assert repeats.sum(1).max() <= 1
    assert len(np.unique(keys[..., 1])) >= n - repeats.sum()
    assert (sizes[keys[..., 1]] == keys[..., 2:])[~repeats].all()


def test_labels_that_suffice_are_spread_with_no_repeat():
    labelled = np.stack([np.arange(64) < 8, np.arange(64) >= 4], 1)
    batches = list(TrainingBatches(64, 8, 0, labelled=labelled).of_epoch(0))
    assert all(labelled[[index for _, index in keys]].any(0).all() for keys in batches)
    assert sorted(key for keys in batches for key in keys) == [(0, index) for index in range(64)]
