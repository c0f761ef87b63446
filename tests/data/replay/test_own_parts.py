"""A user's storages, writers and samplers are called, and lose nothing that a buffer promises."""

import copy
import multiprocessing
import pickle
import runpy
from collections import Counter
from pathlib import Path

import hypothesis.strategies as st
import pytest
import torch
from hypothesis import given, settings
from scipy.stats import chisquare
from tensordict import TensorDict

import rlrs
from rlrs import data
from rlrs.data import (
    LazyTensorStorage,
    ListStorage,
    PrioritizedSampler,
    RateLimitedReplayBuffer,
    ReplayBuffer,
    RoundRobinWriter,
    Sampler,
    SamplerWithoutReplacement,
    SliceSampler,
    TensorDictPrioritizedReplayBuffer,
    TensorDictReplayBuffer,
    Writer,
)
from tests.data.replay.rows import Child, buffer, episode, in_child, numbered


def dict_storage(base):
    class DictStorage(base):
        def __init__(self, max_size):
            super().__init__(max_size)
            self.rows = {}

        def set(self, cursor, data, *, set_cursor=True):
            pairs = [(cursor, data)] if isinstance(cursor, int) else zip(cursor.tolist(), data, strict=True)
            self.rows.update((slot, copy.deepcopy(row)) for slot, row in pairs)

        def get(self, index):
            return (
                self.rows[index] if isinstance(index, int) else [self.rows[slot] for slot in index.tolist()]
            )

        def __len__(self):
            return len(self.rows)

        def _empty(self):
            self.rows = {}

        def state_dict(self):
            return {"rows": {slot: row.to_dict() for slot, row in self.rows.items()}}

        def load_state_dict(self, state_dict):
            self.rows = {slot: TensorDict(row) for slot, row in state_dict["rows"].items()}

    return DictStorage


class DictStorage(dict_storage(data.Storage)):
    pass


class Doubling(LazyTensorStorage):
    """Stores twice ``x``, which it halves again."""

    def set(self, cursor, data, *, set_cursor=True):
        super().set(cursor, data.clone().set("x", 2 * data["x"]))

    def get(self, index):
        rows = super().get(index)
        return rows.set("x", rows["x"] // 2)


class Counting(LazyTensorStorage):
    def __len__(self):
        return super().__len__()


class Hashing(Writer):
    """Once the storage is full, row ``x`` goes to slot ``7 x``. Multiples of five are then left out."""

    def add(self, data):
        storage, x = self._storage, int(data["x"])
        if len(storage) == storage.max_size and x % 5 == 0:
            return None
        slot = len(storage) if len(storage) < storage.max_size else 7 * x % storage.max_size
        storage.set(slot, data)
        return slot

    def extend(self, data):
        return torch.tensor([-1 if (slot := self.add(row)) is None else slot for row in data])


class Even(RoundRobinWriter):
    def extend(self, data):
        return super().extend(data[data["x"] % 2 == 0])


STORAGES = [LazyTensorStorage, ListStorage, DictStorage, dict_storage(ListStorage), Doubling, Counting]


def prioritized(storage, **kwargs):
    return TensorDictPrioritizedReplayBuffer(alpha=1.0, beta=1.0, eps=0.0, storage=storage, **kwargs)


@pytest.mark.parametrize("writer", [RoundRobinWriter, Hashing])
@pytest.mark.parametrize("storage", STORAGES)
@settings(max_examples=12, deadline=None, derandomize=True, database=None)
@given(st.lists(st.tuples(st.sampled_from(["add", "extend", "keyed", "draw", "update"]), st.integers(1, 7))))
def test_any_storage_and_writer_follow_a_plain_list(storage, writer, steps):
    rb, size = prioritized(storage(6), writer=writer()), 6
    rows, priorities, batch, start, stored = {}, {}, None, 0, 0
    for action, count in [("extend", 2), *steps, ("draw", 7), ("extend", 5), ("update", 3)]:
        if action == "draw":
            batch = rb.sample(20)
            assert batch["x"].tolist() == [rows[slot] for slot in batch["index"].tolist()]
            weights = [min(priorities.values()) / priorities[slot] for slot in batch["index"].tolist()]
            assert batch["priority_weight"].tolist() == pytest.approx(weights)
        elif action == "update" and batch is not None:
            rb.update_tensordict_priority(batch.set("td_error", batch["x"] + 0.5 * count))
            priorities |= {slot: x + 0.5 * count for slot, x in rows.items() if x in batch["x"]}
        elif action != "update":
            new = numbered(start, start := start + (1 if action == "add" else count))
            given = new["x"] + 1.0
            if action == "add":
                slots = [rb.add(new.set("td_error", torch.zeros(1))[0], priority=given[0])]
            elif action == "keyed":
                slots = rb.extend(new.set("td_error", given)).tolist()
            else:
                slots = rb.extend(new.set("td_error", 0 * given), priority=given).tolist()
            for x, slot in zip(new["x"].tolist(), slots, strict=True):
                if writer is Hashing and len(rows) == size and x % 5 == 0:
                    assert slot in (None, -1)
                    continue
                assert slot == (7 * x if writer is Hashing and len(rows) == size else stored) % size
                rows[slot], priorities[slot], stored = x, x + 1.0, stored + 1
        assert (len(rb), rb.write_count) == (len(rows), stored)
        assert rb["x"].tolist() == [rows[slot] for slot in sorted(rows)]
        assert rb.sampler.priorities.tolist() == [priorities[slot] for slot in sorted(rows)]


def test_a_storage_is_called_as_torchrl_calls_it():
    torchrl = pytest.importorskip("torchrl.data")
    calls = []
    for library in (torchrl, data):

        class Noting(dict_storage(library.Storage)):
            def set(self, cursor, data, **options):
                calls.append((type(cursor), torch.as_tensor(cursor).tolist(), data["x"].tolist()))
                super().set(cursor, data)

        rb = library.ReplayBuffer(storage=Noting(5), collate_fn=torch.stack)
        assert rb.add(numbered(0, 1)[0]) == 0
        assert [rb.extend(numbered(at, at + 3)).tolist() for at in (1, 4)] == [[1, 2, 3], [4, 0, 1]]
        rb[2] = numbered(9, 10)[0]
        assert set(rb.sample(100)["x"].tolist()) == {5, 6, 9, 3, 4}
    assert calls[:4] == calls[4:]


def test_a_storage_that_is_full_from_the_start_is_drawn_once_an_epoch():
    class Squares(data.Storage):
        def __len__(self):
            return self.max_size

        def get(self, index):
            return index**2

    rb = ReplayBuffer(storage=Squares(10), sampler=SamplerWithoutReplacement(), batch_size=4)
    for _ in range(2):
        assert torch.cat(list(rb)).sort().values.tolist() == [n * n for n in range(10)]
    assert (rb[-1], rb[1:3].tolist(), rb[[[1], [2]]].tolist()) == (81, [1, 4], [[1], [4]])
    with pytest.raises(NotImplementedError, match="Squares does not define set"):
        rb.extend(torch.arange(2))
    assert rb.write_count == 10


def test_a_list_of_rows_is_collated_as_a_list_storage_would():
    rows = [{"tokens": torch.arange(n), "text": "a" * n} for n in (1, 2, 3)]
    batches = []
    for storage in (DictStorage, ListStorage):
        rb = ReplayBuffer(storage=storage(3), sampler=SamplerWithoutReplacement(shuffle=False))
        rb.extend(rows)
        batches.append(rb.sample(3, layout="padded", padding_value=-1))
    assert repr(batches[0]) == repr(batches[1])


def test_the_buffers_keys_never_reach_a_storages_own_rows():
    rb = prioritized(DictStorage(4))
    rb.extend(numbered(0, 2))
    rb.extend(rb.sample(2))
    assert rb[0]["index"] == 0
    assert all(set(row.keys()) == {"x", "next"} for row in rb.storage.rows.values())


def test_a_subclass_of_a_storage_keeps_slices_and_n_step():
    batches, options = [], {"n_step": 3, "gamma": 0.5, "batch_size": 8}
    for storage in (Doubling, LazyTensorStorage):
        rb = TensorDictReplayBuffer(storage=storage(24), sampler=SliceSampler(slice_len=4), **options)
        for start in range(0, 20, 2):
            steps = torch.cat([episode(name, start, start + 2) for name in range(2)])
            rb.extend(steps.set("x", steps["t"]), stream=steps["name"])
        torch.manual_seed(0)
        batches.append(rb.sample(out=rb.sample()))
        assert torch.equal(rb.storage.view("x"), rb["t"] * (2 if storage is Doubling else 1))
    assert (batches[0] == batches[1]).all()


def test_a_subclass_of_a_storage_gets_the_rows_that_were_drawn_though_a_writer_has_come_since():
    class Late(LazyTensorStorage):
        def get(self, index):
            in_child(lambda: len(rb.extend(numbered(10, 14))))
            return super().get(index)

    rb = prioritized(Late(4))
    rb.extend(numbered(0, 4))
    batch = rb.sample(20)
    assert torch.equal(batch["x"], batch["index"])


def test_subclasses_that_call_super_share_the_table_between_writers():
    rb = TensorDictReplayBuffer(storage=Doubling(1000), writer=Even())

    def write(first):
        for start in range(first, first + 400, 4):
            rb.extend(numbered(start, start + 4))

    for child in [Child(write, first) for first in (0, 400, 800)]:
        child.result()
    assert sorted(rb["x"].tolist()) == list(range(0, 1200, 2))


def test_a_round_robin_writer_that_is_overtaken_still_appends():
    class Overtaken(LazyTensorStorage):
        def set(self, cursor, data):
            if data["x"][0] == 0:
                in_child(lambda: len(rb.extend(numbered(10, 12))))
            for slot, row in zip(cursor.tolist(), data, strict=True):
                super().set(slot, row)

    rb = TensorDictReplayBuffer(storage=Overtaken(10))
    assert rb.extend(numbered(0, 3)).tolist() == [2, 3, 4]
    assert rb["x"].tolist() == [10, 11, 0, 1, 2]


def test_priorities_for_rows_that_a_writer_does_not_account_for_are_an_error():
    rb = prioritized(LazyTensorStorage(10), writer=Even())
    rb.extend(numbered(0, 4, td_error=torch.arange(4.0) + 1))
    rb.extend(numbered(4, 8, td_error=torch.zeros(4)), priority=7)
    assert rb.sampler.priorities.tolist() == [1, 3, 7, 7]
    with pytest.raises(ValueError, match="2 slots for 4 rows"):
        rb.extend(numbered(8, 12, td_error=torch.zeros(4)), priority=torch.arange(4.0))


@pytest.mark.parametrize("storage", [DictStorage, Doubling])
def test_a_bad_priority_is_refused_before_the_storage_is_called(storage):
    rb = prioritized(storage(4))
    for rows, options in [(numbered(0, 2), {"priority": -1}), (numbered(0, 2, td_error=-torch.ones(2)), {})]:
        with pytest.raises(ValueError, match="not negative"):
            rb.extend(rows, **options)
    assert len(rb.storage) == 0


def test_a_sampler_of_ones_own_hears_only_of_rows_that_are_still_there():
    class Listening(Sampler):
        def sample(self, storage, batch_size):
            return torch.arange(batch_size), {}

        def update_priority(self, index, priority, *, storage=None):
            self.heard = index.tolist(), priority.tolist()

    rb = buffer(4, sampler=Listening())
    rb.extend(numbered(0, 4))
    batch = rb.sample(4).set("td_error", torch.arange(4.0)[:, None])
    rb.extend(numbered(4, 5))
    rb.update_tensordict_priority(batch)
    assert rb.sampler.heard == ([1, 2, 3], [[1], [2], [3]])


def test_a_samplers_own_default_priority_and_readiness_count():
    class Wary(PrioritizedSampler):
        default_priority = 0.25

        def can_sample(self, storage, batch_size):
            return len(storage) >= 3

    rb = buffer(4, sampler=Wary(4, 1.0, 1.0))
    rb.extend(numbered(0, 2))
    assert not rb.can_sample(1)
    rb.extend(numbered(2, 3), priority=2)
    assert rb.can_sample(1)
    assert rb.sampler.priorities.tolist() == [0.25, 0.25, 2]


def test_a_buffers_own_update_priority_is_called_and_stale_rows_are_still_dropped():
    class Clipping(TensorDictPrioritizedReplayBuffer):
        def update_priority(self, index, priority):
            super().update_priority(index, priority.clamp(max=5))

    rb = Clipping(alpha=1.0, beta=1.0, storage=LazyTensorStorage(2))
    rb.extend(numbered(0, 2))
    batch = rb.sample(50).set("td_error", torch.full([50], 9.0))
    rb.extend(numbered(2, 3), priority=1)
    rb.update_tensordict_priority(batch)
    assert rb.sampler.priorities.tolist() == [1, 5]


class Tagged(LazyTensorStorage):
    tag = 0

    def state_dict(self):
        return super().state_dict() | {"tag": self.tag}

    def load_state_dict(self, state_dict):
        super().load_state_dict(state_dict)
        self.tag = state_dict["tag"]


@pytest.mark.parametrize("how", ["dumps", "state_dict", "pickle", "deepcopy"])
@pytest.mark.parametrize("storage", [DictStorage, Doubling, Counting, Tagged])
def test_a_checkpoint_goes_on_where_it_was(storage, how, tmp_path):
    rb, restored = prioritized(storage(4)), prioritized(storage(4))
    rb.storage.tag = 3
    rb.extend(numbered(0, 6), priority=torch.arange(6.0) + 1)
    if how == "dumps":
        rb.dumps(tmp_path), rb.dumps(tmp_path)
        assert len(list(tmp_path.glob("storage-*"))) == (storage is not Doubling)
        restored.loads(tmp_path)
    elif how == "state_dict":
        restored.load_state_dict(rb.state_dict())
    else:
        restored = copy.deepcopy(rb) if how == "deepcopy" else pickle.loads(pickle.dumps(rb))
    assert restored.add(numbered(6, 7)[0], priority=7) == 2
    assert (restored["x"].tolist(), rb["x"].tolist()) == ([4, 5, 6, 3], [4, 5, 2, 3])
    assert restored.sampler.priorities.tolist() == [5, 6, 7, 4]
    assert storage is not Tagged or restored.storage.tag == 3
    restored.empty()
    assert (len(restored), len(restored.storage), restored.add(numbered(0, 1)[0])) == (0, 0, 0)


def test_a_checkpoint_of_one_kind_of_storage_is_not_taken_for_the_other(tmp_path):
    own, ours = TensorDictReplayBuffer(storage=DictStorage(4)), buffer(4)
    own.extend(numbered(0, 2)), ours.extend(numbered(2, 5))
    for source, target in [(own, ours), (ours, own)]:
        with pytest.raises(ValueError, match="unlike this buffer's"):
            target.load_state_dict(source.state_dict())
    assert (len(own), len(ours)) == (2, 3)
    own.dumps(tmp_path)
    with pytest.raises(ValueError, match="storage of the user's own"):
        rlrs.open(tmp_path)


def test_a_storages_own_state_dict_holds_its_rows():
    first, second = LazyTensorStorage(4), LazyTensorStorage(4)
    ReplayBuffer(storage=first).extend(torch.arange(6))
    second.load_state_dict(first.state_dict())
    assert second[:].tolist() == [4, 5, 2, 3]


@pytest.mark.parametrize(
    "options",
    [{"sampler": SliceSampler(slice_len=2)}, {"n_step": 2, "gamma": 0.5}, {"frame_stack": {"obs": 2}}],
)
def test_what_needs_links_is_refused_where_there_can_be_none(options):
    with pytest.raises(ValueError, match="needs rows in a table"):
        ReplayBuffer(storage=DictStorage(4), **options)
    with pytest.raises(ValueError, match="RoundRobinWriter"):
        ReplayBuffer(storage=LazyTensorStorage(4), writer=Hashing(), **options)


def test_a_round_robin_writer_may_not_put_a_new_step_among_linked_ones():
    class Stray(RoundRobinWriter):
        def add(self, data):
            self._storage.set(0, data)

    rb = buffer(8, writer=Stray(), sampler=SliceSampler(slice_len=2))
    rb.extend(episode(0, 0, 4))
    with pytest.raises(ValueError, match="RoundRobinWriter"):
        rb.add(episode(1, 0, 1)[0])
    assert rb["name"].tolist() == [0] * 4


@pytest.mark.parametrize("parts", [(DictStorage, RoundRobinWriter), (LazyTensorStorage, Hashing)])
def test_rows_that_one_process_keeps_or_places_are_refused_to_others(parts):
    rb = ReplayBuffer(storage=parts[0](4), writer=parts[1]())
    rb.extend(numbered(0, 2))
    for use in (lambda: rb.extend(numbered(2, 3)), lambda: rb.sample(1)):
        with pytest.raises(AssertionError, match="lives in one process"):
            in_child(use)
    with pytest.raises(RuntimeError, match="lives in one process"):
        multiprocessing.get_context("spawn").Process(target=len, args=(rb,)).start()
    with pytest.raises(RuntimeError, match="lives in one process"):
        multiprocessing.Pipe()[0].send(rb)


def test_a_rate_limit_counts_the_rows_that_a_writer_has_placed():
    rb = RateLimitedReplayBuffer(samples_per_insert=2, storage=DictStorage(3), writer=Hashing())
    rb.extend(numbered(0, 7))
    assert len(rb.sample(12)) == 12
    assert not rb.can_sample(1)


def test_a_storage_that_changes_its_rows_and_asks_again_gets_them_as_they_were():
    class Shifted(LazyTensorStorage):
        def get(self, index):
            rows = super().get(index)
            rows["x"] += 100
            return rows.set("raw", super().get(index)["x"])

    rb = ReplayBuffer(storage=Shifted(4))
    rb.extend(numbered(0, 4))
    batch, info = rb.sample(8, return_info=True)
    assert batch["raw"].tolist() == (batch["x"] - 100).tolist() == info["index"].tolist()


def test_a_storage_that_reorders_the_slots_is_obeyed():
    class Backwards(LazyTensorStorage):
        def set(self, cursor, data, *, set_cursor=True):
            super().set(cursor.flip(0) if len(self) else cursor, data)

    rb = ReplayBuffer(storage=Backwards(4))
    rb.extend(torch.arange(4)), rb.extend(torch.arange(4, 7))
    assert rb[:].tolist() == [6, 5, 4, 3]


def test_a_round_robin_writer_that_moves_its_cursor_is_refused():
    class Rewinding(RoundRobinWriter):
        def extend(self, data):
            self._cursor = 0
            return super().extend(data)

    with pytest.raises(NotImplementedError, match="_cursor"):
        ReplayBuffer(storage=LazyTensorStorage(4), writer=Rewinding()).extend(torch.arange(2))


def test_a_slot_that_a_sampler_puts_in_place_of_a_drawn_one_takes_its_priority():
    class WithLast(PrioritizedSampler):
        def sample(self, storage, batch_size):
            index, info = super().sample(storage, batch_size)
            return index.fill_(3), info

    rb = TensorDictReplayBuffer(storage=LazyTensorStorage(4), sampler=WithLast(4, 1.0, 1.0, eps=0.0))
    rb.extend(numbered(0, 5))
    rb.update_priority([0, 1, 2, 3], [1.0, 0.0, 0.0, 0.0])
    rb.update_tensordict_priority(rb.sample(1).set("td_error", torch.tensor([7.0])))
    assert rb.sampler.priorities.tolist() == [1, 0, 0, 7]


@pytest.mark.parametrize("writer", [RoundRobinWriter, Even])
def test_a_sampler_is_told_the_priorities_that_rows_carry(writer):
    class Clipping(PrioritizedSampler):
        def update_priority(self, index, priority, *, storage=None):
            super().update_priority(index, priority.clamp(max=2), storage=storage)

    rb = TensorDictReplayBuffer(storage=LazyTensorStorage(8), sampler=Clipping(8, 1, 1), writer=writer())
    rows = numbered(0, 5).set("td_error", torch.arange(5.0))
    rb.extend(rows[:4]), rb.add(rows[4])
    assert rb.sampler.priorities.tolist() == rb["x"].clamp(max=2).tolist()


@pytest.mark.parametrize("storage", [LazyTensorStorage, ListStorage, data.LazyStackStorage])
@pytest.mark.parametrize("options", [{}, {"pad_output": True}, {"output_layout": "batch_time"}])
def test_a_slice_sampler_that_calls_super_gives_the_batches_of_its_parent(storage, options):
    class Passing(data.SliceSamplerWithoutReplacement):
        def sample(self, storage, batch_size):
            return super().sample(storage, batch_size)

    batches = []
    for cls in (Passing, data.SliceSamplerWithoutReplacement):
        sampler = cls(slice_len=3, strict_length=False, shuffle=False, **options)
        rb = TensorDictReplayBuffer(storage=storage(20), sampler=sampler)
        for name, length in enumerate([3, 2]):
            rows = episode(name, 0, length, 9).set("is_init", torch.zeros(length, 1, dtype=torch.bool))
            rb.extend(rows), rb.end_episode()
        batches.append(rb.sample(6))
    ours, expected = batches
    assert (ours.shape, ours.names) == (expected.shape, expected.names)
    assert set(ours.keys(True, True)) == set(expected.keys(True, True))
    assert (ours == expected).all()


def test_the_parts_can_be_replaced():
    rb = prioritized(LazyTensorStorage(4))
    rb.extend(numbered(0, 3), priority=9)
    old = rb.set_storage(DictStorage(6))
    assert type(rb.set_writer(Even())) is data.TensorDictRoundRobinWriter
    rb.extend(numbered(10, 14))
    assert (old["x"].tolist(), rb["x"].tolist(), rb.sampler.priorities.tolist()) == (
        [0, 1, 2],
        [10, 12],
        [1, 1],
    )
    with pytest.raises(ValueError, match="already writes another storage"):
        buffer(writer=rb.writer)


def test_the_example_keeps_an_even_sample_in_half_precision(tmp_path):
    torch.manual_seed(0)
    example = runpy.run_path(str(Path(__file__).parents[3] / "examples" / "own_storage.py"))
    rb = example["main"](size=100, frames=1000)
    assert chisquare(list(Counter(rb["collector", "traj_ids"].tolist()).values()), [20] * 5).pvalue > 0.01
    assert (rb.storage.rows["observation"].dtype, rb.sample()["observation"].dtype) == (
        torch.half,
        torch.float,
    )
    rb.dumps(tmp_path)
    restored = example["make_buffer"](100)
    restored.loads(tmp_path)
    assert restored.writer.offered == 1000
    assert (restored[:] == rb[:]).all()
    assert torch.equal(restored.sampler.priorities, rb.sampler.priorities)
