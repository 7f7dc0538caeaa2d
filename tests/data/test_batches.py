from itertools import islice

from hypothesis import given
from hypothesis import strategies as st

from unite.data.batches import TrainingBatches, validation_batches
from unite.data.frames import hold_out
from unite.data.rooms import Rooms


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
