import copy
import os
import signal
import time

import pytest
import torch
import torchrl.data
from hypothesis import given, settings
from hypothesis import strategies as st
from tensordict import TensorDict

import rlrs
from rlrs.data import (
    LazyMemmapStorage,
    LazyTensorStorage,
    ListStorage,
    PrioritizedSampler,
    SamplerWithoutReplacement,
    SliceSampler,
    TensorDictMaxValueWriter,
    TensorDictReplayBuffer,
)
from tests.data.replay.rows import Child
from tests.data.replay.test_updates import KINDS, faults


def scored(scores):
    scores = torch.as_tensor(scores, dtype=torch.float32)
    wide = {
        "pixels": (scores[:, None].expand(-1, 700) % 256).byte(),
        "latent": scores[:, None].expand(-1, 200),
    }
    return TensorDict({"score": scores, **wide}, [len(scores)])


def best(storage, **options):
    return TensorDictReplayBuffer(
        storage=storage, writer=TensorDictMaxValueWriter("score", track_generations=True), **options
    )


def scores(rb):
    stored = rb[:]
    assert (stored["latent"] == stored["score"][:, None]).all()
    return sorted(stored["score"].tolist())


@pytest.mark.parametrize("reduction", ["sum", "mean", "max", "min", "median"])
def test_it_keeps_the_rows_and_slots_that_torchrl_keeps(reduction):
    torch.manual_seed(0)
    both = [
        data.TensorDictReplayBuffer(
            storage=data.LazyTensorStorage(7), writer=data.TensorDictMaxValueWriter(reduction=reduction)
        )
        for data in (rlrs.data, torchrl.data)
    ]
    for size in (3, 12, 1, 30, 5):
        batch = TensorDict({("next", "reward"): torch.randn(size, 4, 1)}, [size])
        assert both[0].extend(batch.clone()).equal(both[1].extend(batch.clone()))
        row = TensorDict({("next", "reward"): torch.randn(4, 1)})
        assert both[0].add(row.clone()) == both[1].add(row.clone())
        assert both[0]["next", "reward"].equal(both[1]["next", "reward"])
        assert both[0].write_count == both[1].write_count


OPERATIONS = st.tuples(
    st.sampled_from(["extend"] * 4 + ["other", "rescore", "empty", "checkpoint"]),
    st.lists(st.integers(-20, 20), min_size=1, max_size=8),
)


@settings(max_examples=50, deadline=None, derandomize=True)
@given(
    st.integers(1, 9), st.sampled_from([LazyTensorStorage, ListStorage]), st.lists(OPERATIONS, max_size=15)
)
def test_it_behaves_like_a_sorted_list(capacity, storage, operations):
    make = lambda: best(storage(capacity), sampler=PrioritizedSampler(capacity, 1, 1))  # noqa: E731
    rb, model, old = make(), [], None
    for name, values in operations:
        if name in ("extend", "other"):
            (rb if name == "extend" else TensorDictReplayBuffer(storage=rb.storage)).extend(scored(values))
            model = sorted(model + values)[-capacity:]
        elif name == "rescore" and model:
            model.remove(rb[slot := values[0] % len(model)]["score"])
            rb.set_at_("score", values[-1], slot).set_at_("latent", values[-1], slot)
            model = sorted([*model, values[-1]])
        elif name == "empty":
            rb.empty()
            model = []
        elif name == "checkpoint":
            state, rb = rb.state_dict(), rb if values[0] % 2 else make()
            rb.load_state_dict(state)
        assert len(rb) == len(model)
        assert not faults(rb)
        if model:
            assert scores(rb) == model
            if old is not None and name != "rescore":
                found = rb.update_if_present(
                    index=old["index"], generation=old["index_generation"], patch=old.select("latent")
                )
                assert (
                    rb[old["index"][found.updated]]["score"].equal(old["score"][found.updated])
                    if found.updated_count
                    else True
                )
            old = rb.sample(12)
        else:
            old = None


def test_a_replaced_row_takes_no_update_of_the_one_before():
    rb = best(LazyTensorStorage(2), sampler=PrioritizedSampler(2, 1, 1))
    rb.extend(scored([1, 2]), priority=[3, 3])
    batch = rb.sample(20)
    assert rb.extend(scored([0, 5]), priority=[9, 4]).tolist() == [-1, 0]
    rb.update_tensordict_priority(batch.set("td_error", torch.ones(20)))
    assert rb.sampler.priorities.tolist() == [4, 1]


def test_an_epoch_has_each_kept_row_once():
    rb = best(LazyTensorStorage(6), sampler=SamplerWithoutReplacement(drop_last=True), batch_size=3)
    rb.extend(scored(range(50)))
    assert rb.can_sample()
    assert sorted(torch.cat(list(rb))["score"].tolist()) == list(range(44, 50))
    assert scores(copy.deepcopy(rb)) == list(range(44, 50))


def offer(rb, values):
    for part in values.split(7):
        rb.extend(scored(part))


@pytest.mark.parametrize("kind", KINDS)
def test_many_writers_keep_exactly_the_best(kind, tmp_path):
    rb = best(**KINDS[kind](50, tmp_path))
    # Rising values make nearly every row a replacement.
    children = [Child(offer, rb, torch.arange(number, 3000, 3)) for number in range(3)]
    for child in children:
        child.result()
    assert scores(rb) == list(range(2950, 3000))
    assert not faults(rb)
    if kind != "memory":
        again = rlrs.open(tmp_path)
        assert isinstance(again.writer, TensorDictMaxValueWriter)
        assert again.writer.tracks_generations
        assert again.add(scored([1])[0]) is None
        assert again.add(scored([5000])[0]) is not None
        assert scores(rb) == [*range(2951, 3000), 5000]


def test_slots_that_killed_and_stopped_writers_held_come_back(tmp_path):
    rb = best(LazyMemmapStorage(16, scratch_dir=tmp_path))
    for turn in range(1, 13):
        start, before = turn * 10**6, rb.write_count
        child = Child(offer, rb, torch.arange(start, start + 500_000))
        while rb.write_count < before + 20 * turn:
            time.sleep(1e-4)
        child.signal(signal.SIGSTOP if turn % 4 == 0 else signal.SIGKILL)
        rb.extend(scored(range(start + 600_000, start + 600_016)))
        assert scores(rb)[-15:] == list(range(start + 600_001, start + 600_016))
        child.kill()
        rb.extend(scored(range(start + 700_000, start + 700_016)))
        assert len(rb) == 16
        assert scores(rb)[0] == start + 700_000
        assert not faults(rb)


def test_what_has_no_meaning_is_refused():
    for storage, options, words in [
        (LazyTensorStorage(4), {"sampler": SliceSampler(slice_len=2)}, "slices"),
        (LazyTensorStorage(4), {"n_step": 2, "gamma": 0.9}, "n_step"),
        (LazyTensorStorage(4, ndim=2), {}, "ndim"),
        (ListStorage(4, max_bytes=1000), {}, "max_bytes"),
    ]:
        with pytest.raises(ValueError, match=f"TensorDictMaxValueWriter.*{words}"):
            best(storage, **options)
    rb, plain = best(LazyTensorStorage(4)), TensorDictReplayBuffer(storage=LazyTensorStorage(4))
    with pytest.raises(KeyError, match="score"):
        rb.extend(scored([1]).exclude("score"))
    with pytest.raises(ValueError, match="NaN"):
        rb.extend(scored([1, torch.nan]))
    assert len(rb) == 0
    plain.extend(scored([1]))
    with pytest.raises(ValueError, match="newest rows"):
        plain.set_writer(TensorDictMaxValueWriter("score"))
    with pytest.raises(ValueError, match="not ranked"):
        rb.load_state_dict(plain.state_dict())


@pytest.mark.parametrize(
    ("offset", "options"),
    [
        (128, {"writer": TensorDictMaxValueWriter("score")}),
        (456, {"sampler": rlrs.data.QueueSampler(group_key="score", group_size=1)}),
    ],
)
def test_a_count_in_the_header_that_hides_rows_is_a_fault(offset, options, tmp_path):
    rb = TensorDictReplayBuffer(storage=LazyMemmapStorage(12, scratch_dir=tmp_path), **copy.deepcopy(options))
    rb.extend(scored(range(12)))
    if offset == 128:
        rb.extend(scored(range(12, 24)))
    os.pwrite(rb.storage._table.fileno(), bytes([4]), offset)
    assert len(faults(rb)) == 8
