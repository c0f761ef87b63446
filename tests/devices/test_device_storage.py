"""``DeviceStorage``. The oracle is a host table, which must give the same for the same calls and seed."""

import collections
import copy
import functools
import gc
import multiprocessing
import pickle
import random
import threading
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest
import torch
from tensordict import TensorClass, TensorDict, TensorDictBase, is_tensorclass, lazy_stack

import rlrs
from rlrs import data
from rlrs.collectors import Collector, MultiSyncCollector
from rlrs.data import DeviceStorage, LazyTensorStorage, ReplayBuffer, TensorDictReplayBuffer
from rlrs.data.replay_buffers._device.columns import Columns
from tests.devices.device import CPU, DEVICE, assert_on, copies, syncs
from tests.devices.worlds import Fleet, MaskedFleet, actor, assert_matches

CAPACITY = 40
Pair = collections.namedtuple("Pair", "first second")


class Step(TensorClass):
    x: torch.Tensor
    y: torch.Tensor


SAMPLERS = {
    "uniform": data.RandomSampler,
    "epochs": data.SamplerWithoutReplacement,
    "prioritized": lambda: data.PrioritizedSampler(CAPACITY, 0.7, 0.5),
    "slices": lambda: data.SliceSampler(slice_len=3),
    "short slices": lambda: data.SliceSampler(slice_len=6, strict_length=False),
    "padded slices": lambda: data.SliceSampler(slice_len=6, strict_length=False, pad_output=True),
    "slices by time": lambda: data.SliceSampler(num_slices=4, output_layout="batch_time"),
    "slices across": lambda: data.SliceSampler(slice_len=4, across_episodes=True),
    "prioritized slices": lambda: data.PrioritizedSliceSampler(CAPACITY, 0.7, 0.5, slice_len=3),
    "slices in epochs": lambda: data.SliceSamplerWithoutReplacement(slice_len=3),
}
STEPS = {"n_step": 3, "gamma": 0.5, "frame_stack": {"pixels": 3, "observation": 2}}


def moved(value):
    if isinstance(value, (torch.Tensor, TensorDictBase)) or is_tensorclass(value):
        return value.to(DEVICE)
    if isinstance(value, dict):
        return type(value)((key, moved(each)) for key, each in value.items())
    if isinstance(value, (list, tuple)):
        return getattr(value, "_make", type(value))(map(moved, value))
    return value


def assert_same(ours, theirs):
    assert type(ours) is type(theirs)
    if isinstance(ours, torch.Tensor):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        assert torch.equal(*(x.cpu().flatten().clone().view(torch.uint8) for x in (ours, theirs)))
    elif isinstance(ours, (dict, TensorDictBase)) or is_tensorclass(ours):
        assert set(ours.keys()) == set(theirs.keys())
        if not isinstance(ours, dict):
            assert (ours.batch_size, ours.names) == (theirs.batch_size, theirs.names)
        for key in ours.keys():  # noqa: SIM118
            assert_same(ours.get(key), theirs.get(key))
    elif isinstance(ours, (list, tuple)):
        for one, other in zip(ours, theirs, strict=True):
            assert_same(one, other)
    else:
        assert ours == theirs


def buffer(storage, sampler="uniform", kind=TensorDictReplayBuffer, **options):
    generator = torch.Generator().manual_seed(0)
    return kind(storage=storage, sampler=SAMPLERS[sampler], batch_size=12, generator=generator, **options)


class Twins:
    """A buffer on the device, and one on the host."""

    def __init__(self, *arguments, ndim=1, **options):
        self.ours = buffer(DeviceStorage(CAPACITY, DEVICE, ndim=ndim), *arguments, **options)
        self.theirs = buffer(LazyTensorStorage(CAPACITY, ndim=ndim), *arguments, **options)

    def __call__(self, call, *given, move=moved):
        """Returns what both return, or the type of what both raise."""
        try:
            expected = call(self.theirs, *given)
        except (ValueError, IndexError, KeyError, data.NothingToSampleError) as error:
            with pytest.raises(type(error)):
                call(self.ours, *move(given))
            return type(error)
        assert_same(call(self.ours, *move(given)), expected)
        return expected

    def assert_alike(self):
        self(lambda rb: (len(rb), rb.write_count, rb.stats()["samples_returned"], rb.keys(), rb[:]))
        self(lambda rb: getattr(rb.sampler, "priorities", None))


class Play:
    """The steps of one environment, in episodes of 4 to 8."""

    def __init__(self, seed=0, ids=True):
        self.random, self.ids = torch.Generator().manual_seed(seed), ids
        self.seen, self.count = torch.randn(1, 3, generator=self.random), 0

    def __call__(self, rows):
        seen = torch.cat([self.seen, torch.randn(rows, 3, generator=self.random)])
        count, pixels = self.count + torch.arange(rows), (seen * 20 + 128).byte().repeat(1, 3)
        self.seen, self.count = seen[-1:], self.count + rows
        done = ((count % 12 == 3) | (count % 12 == 11))[:, None]
        after = {"observation": seen[1:], "pixels": pixels[1:], "reward": count[:, None] / 4, "done": done}
        entries = {"observation": seen[:-1], "pixels": pixels[:-1], "count": count, "next": after}
        ids = {"collector": {"traj_ids": count // 12 * 2 + (count % 12 > 3)}} if self.ids else {}
        return TensorDict(entries | ids, [rows])


def filled(sampler="uniform", rows=CAPACITY + 7, **options):
    twins = Twins(sampler, **options)
    twins(ReplayBuffer.extend, Play()(rows))
    return twins


@pytest.mark.parametrize(
    ("sampler", "options"),
    [(name, {}) for name in SAMPLERS]
    + [(name, STEPS) for name in ("uniform", "prioritized", "slices by time")]
    + [("epochs", {"n_step": 2, "gamma": 1}), ("uniform", {"frame_stack": {"pixels": 1}})]
    + [(name, {"kind": ReplayBuffer}) for name in ("prioritized", "padded slices", "slices across")],
)
def test_any_calls_give_what_a_host_table_gives(sampler, options):
    twins, play, choose = Twins(sampler, **options), Play(), random.Random(sampler + str(list(options)))
    drawn = []

    def write():
        move, rows = choose.choice([moved, tuple]), choose.choice([1, 7, 23, 2 * CAPACITY + 3])
        if rows == 1:
            twins(ReplayBuffer.add, play(1)[0], move=move)
        else:
            twins(ReplayBuffer.extend, play(rows), move=move)

    def sample():
        if isinstance(result := twins(ReplayBuffer.sample, None, True), tuple):
            drawn.append(result[1])

    def prioritize():
        if drawn and "index_generation" in (info := choose.choice(drawn)):
            priority = (info["index"] % 5 + choose.random()).float()
            update = lambda rb, i, p, g: rb.update_priority(i, p, generation=g)  # noqa: E731
            twins(update, info["index"], priority, info["index_generation"])

    def assign():
        slots = torch.tensor([choose.randrange(CAPACITY) for _ in range(3)] * 2)
        twins(ReplayBuffer.__setitem__, slots, Play(1)(6))

    def reload():
        ours, theirs = twins.ours.state_dict(), twins.theirs.state_dict()
        twins.ours.load_state_dict(theirs)
        twins.theirs.load_state_dict(ours)

    calls = [write, sample] * 4 + [prioritize, prioritize, assign, reload]
    for call in [sample, *choose.sample(calls, len(calls)), lambda: twins(ReplayBuffer.empty), write, sample]:
        call()
    twins(ReplayBuffer.extend, play(30))
    twins.assert_alike()
    assert isinstance(twins(ReplayBuffer.sample), TensorDict)
    assert_on(twins.ours.sample(return_info=True))


def test_a_large_uniform_draw_is_the_host_tables():
    assert len(filled()(ReplayBuffer.sample, 5000)["count"].unique()) == CAPACITY


def test_steps_that_do_not_follow_each_other_are_not_linked():
    twins = Twins("slices")
    for seed, move in enumerate([moved, tuple, moved]):
        play = Play(seed, ids=False)
        twins(ReplayBuffer.extend, play(6), move=move)
        twins(ReplayBuffer.extend, play(3))
    batch = twins(ReplayBuffer.sample, 600).view(-1, 3)
    assert (batch["count"].diff() == 1).all()
    assert [5, 6, 7] in batch["count"].tolist()


def test_environments_and_times():
    twins, plays = Twins("slices", ndim=2), [Play(seed, ids=False) for seed in range(2)]
    for _ in range(3):
        twins(ReplayBuffer.extend, torch.stack([play(8) for play in plays]).refine_names(None, "time"))
    twins(ReplayBuffer.add, torch.cat([play(1) for play in plays]))
    assert len(twins(ReplayBuffer.sample)) == 12
    assert twins(lambda rb: rb[1, :5])["count"].tolist() == [20, 21, 22, 23, 24]


def structures():
    x, y = torch.arange(12.0).view(6, 2), torch.arange(6)
    rows = TensorDict(x=x, inner=TensorDict(z=x, batch_size=[6, 2], names=[None, "agent"]), batch_size=[6])
    rare = (torch.uint16, torch.uint64, torch.bfloat16, torch.complex64, torch.float8_e4m3fn)
    return {
        "tensor": x,
        "strided": x.T.contiguous().T,
        "pytree": {"a": (x, [y, None]), 3: collections.OrderedDict(b=Pair(x, y)), "none": x[:, :0], "e": {}},
        "tensordict": rows,
        "tensorclass": Step(x=x, y=y, batch_size=[6]),
        "lazy stack": lazy_stack(list(rows.unbind(0))),
        "list": [{"x": x[row], "n": row, "r": row / 3, "b": row > 2} for row in range(6)],
        "arrays": {"x": x.numpy()[::-1], "y": y.numpy().astype(">i4")},
        "rare types": [tuple(x[row].to(dtype) for dtype in rare) for row in range(6)],
    }


@pytest.mark.parametrize("name", structures())
def test_rows_keep_their_structure(name):
    twins, rows = Twins(kind=ReplayBuffer), structures()[name]
    for move in (moved, tuple):
        assert isinstance(twins(ReplayBuffer.extend, rows, move=move), torch.Tensor)
    twins(ReplayBuffer.__setitem__, 0, twins.theirs[1])
    twins(ReplayBuffer.add, twins.theirs[0])
    twins(lambda rb: (rb.sample(), rb[-1], rb[[[0, 1], [1, 1]]], rb[1:1]))
    twins.assert_alike()
    assert_on(twins.ours.sample())
    again = buffer(DeviceStorage(CAPACITY, DEVICE), kind=ReplayBuffer)
    again.load_state_dict(twins.ours.state_dict())
    assert_same(again[:], twins.theirs[:])


DTYPES = [torch.bool, torch.uint8, torch.int8, torch.int64, torch.uint64, torch.float16, torch.float32]
DTYPES += [torch.float64, torch.complex64]
VALUES = {
    torch.bool: [True],
    torch.uint8: [1, 200],
    torch.int8: [1, -1],
    torch.int64: [1, -128, 2049, 70_000, -(2**63), 2**63 - 1],
    torch.uint64: [1, 2**63, 2**64 - 1],
    torch.float16: [1.0, 0.5, float("inf")],
    torch.float32: [255.0, 0.1, 2.0**63],
    torch.float64: [-1.0, 0.1, 1e300, float("nan")],
    torch.complex64: [1 + 0j, 0.1 + 1j],
}


@pytest.mark.parametrize("held", DTYPES)
def test_another_dtype_is_taken_only_where_the_host_table_takes_it(held):
    twins = Twins(kind=ReplayBuffer)
    twins(ReplayBuffer.add, torch.zeros(2, dtype=held))
    given = [torch.tensor([0, x], dtype=dtype) for dtype, values in VALUES.items() for x in values]
    outcomes = [twins(ReplayBuffer.add, row) for row in given]
    assert ValueError in outcomes
    torch.testing.assert_close(twins.ours[:].cpu(), twins.theirs[:], rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda rows: rows.exclude("count"), '"count": this storage has that field, and the row lacks it'),
        (lambda rows: rows.set("more", rows["count"]), '"more": this storage has no such field'),
        (
            lambda rows: rows.set(("next", "reward"), rows["count"]),
            r"got shape \[4\], but this storage holds",
        ),
        (lambda rows: rows.set("count", rows["count"] / 2), "got float32 0.5, which this storage's int64"),
        (lambda rows: rows.set("td_error", -rows["count"]), "priorit"),
        (lambda rows: rows.set_non_tensor("count", "text"), "only tensors, arrays and numbers"),
        (lambda rows: rows.to_dict() | {"count": rows["count"][:1]}, r"shape \[1\], in a batch of \[4\]"),
        (lambda rows: rows.to_dict() | {"more": None}, "the row has None there"),
        (lambda rows: rows[0], "For a single row, use add"),
        (lambda rows: [rows[0], rows[1].exclude("count")], "the row lacks it"),
    ],
)
def test_a_refused_write_changes_nothing(spoil, message):
    twins = filled("prioritized")
    with pytest.raises(ValueError, match=message):
        twins.ours.extend(spoil(Play(1)(4).to(DEVICE)))
    twins.assert_alike()


def test_a_refused_first_write_fixes_no_fields():
    rb = buffer(DeviceStorage(CAPACITY, DEVICE), "prioritized", ReplayBuffer)
    with pytest.raises(ValueError, match="priorit"):
        rb.extend(torch.ones(3, 2, device=DEVICE), priority=-1.0)
    rb.extend(torch.ones(3, 5, device=DEVICE))
    assert rb[:].shape == (3, 5)


def test_an_interrupt_between_the_slots_and_the_rows_leaves_whole_rows(monkeypatch):
    twins, rows, append = filled(), Play(1)(9), Columns.append

    def interrupted(*_):
        monkeypatch.setattr(Columns, "append", append)
        raise KeyboardInterrupt

    monkeypatch.setattr(Columns, "append", interrupted)
    with pytest.raises(KeyboardInterrupt):
        twins.ours.extend(rows)
    twins.theirs.extend(rows)
    twins.assert_alike()


def test_batches_and_rows_share_no_memory_and_no_graph():
    rb, rows = ReplayBuffer(storage=DeviceStorage(4, DEVICE)), torch.ones(4, 2, device=DEVICE)
    with torch.inference_mode():
        rb.extend(rows)
    rb.extend(rows.requires_grad_() * 2)
    batches = [rb.sample(4), rb[:], rb[0]]
    rb[:].zero_()
    assert rb[:].tolist() == [[2, 2]] * 4
    rb.extend(rows * 3)
    assert all((batch == 2).all() and not batch.requires_grad for batch in batches)


def test_rows_are_born_with_their_priorities():
    twins, play = Twins("prioritized"), Play()
    twins(ReplayBuffer.extend, play(5).set("td_error", torch.arange(5.0)))
    twins(ReplayBuffer.extend, play(5))
    twins(ReplayBuffer.extend, [play(1)[0].set("td_error", torch.tensor(9.0)), play(1)[0]])
    twins(lambda rb, rows, priority: rb.extend(rows, priority=priority), play(2), torch.tensor([0.5, 0.25]))
    twins.assert_alike()
    assert twins.ours.sampler.priorities.tolist() == [0, 1, 2, 3, 4, 4, 4, 4, 4, 4, 9, 4, 0.5, 0.25]


@pytest.mark.parametrize("sampler", ["prioritized", "prioritized slices"])
def test_changes_for_rows_that_have_gone_are_dropped(sampler):
    twins = filled(sampler)
    batch = twins(ReplayBuffer.sample, 30)
    twins(ReplayBuffer.extend, Play(1)(15))
    twins(TensorDictReplayBuffer.update_tensordict_priority, batch.copy().set("td_error", batch["count"] / 2))
    twins(ReplayBuffer.__setitem__, batch["index"], batch.set("count", torch.arange(30)))
    twins.assert_alike()

    def update(rb, index, generation, values, version):
        versions = {"version_key": "count", "version": version}
        patch = {("next", "reward"): values}
        done = rb.update_if_present(index=index, generation=generation, patch=patch, **versions)
        return done.updated, done.version_rejected

    given = batch["index"], batch["index_generation"], torch.arange(30.0), torch.arange(30) * 7 % 30
    updated, rejected = twins(update, *given)
    assert set((updated + 2 * rejected).tolist()) == {0, 1, 2}
    twins(lambda rb: rb.set_at_("observation", 7.0, [3, 1]) is rb)
    assert twins(lambda rb: rb.set_("count", 0.5) is rb) is ValueError
    twins.assert_alike()


@pytest.mark.parametrize("prefetch", [None, 2])
def test_an_epoch_has_each_row_once(prefetch):
    double = lambda batch: batch.set("twice", batch["count"] * 2)  # noqa: E731
    batches = filled("epochs", prefetch=prefetch, transform=double)(list)
    assert sorted(torch.cat(batches)["twice"].tolist()) == list(range(14, 94, 2))


@pytest.mark.parametrize("sampler", ["uniform", "epochs", "prioritized", "slices by time"])
def test_sampling_into_an_earlier_batch(sampler):
    twins = filled(sampler)
    out, _ = twins.ours.sample(), twins.theirs.sample()
    memory = out["observation"].data_ptr()
    for _ in range(3):
        assert_same(batch := twins.ours.sample(out=out), twins.theirs.sample())
        assert batch["observation"].data_ptr() == memory


def test_a_refused_out_is_unchanged_and_costs_no_rows():
    rb = filled("epochs").ours
    first = rb.sample()
    for out in (
        first.cpu(),
        first.exclude("count"),
        first[:5],
        first.copy().set("count", first["pixels"] + 0),
    ):
        before = out.clone()
        with pytest.raises(ValueError, match="out"):
            rb.sample(out=out)
        assert_same(out, before)
    assert len(torch.cat([first, *rb])["count"].cpu().unique()) == CAPACITY


@pytest.mark.parametrize("sampler", ["uniform", "epochs", "prioritized"])
def test_writes_and_draws_never_make_the_host_wait(sampler):
    rb, rows = filled(sampler).ours, Play()(25).to(DEVICE)
    row, on_host = rows[0], rows.cpu()
    with copies() as written, syncs() as waits:
        rb.extend(rows), rb.extend(rows), rb.add(row)
    with copies() as drawn, syncs() as more:
        rb.sample(return_info=True)
    with copies() as sent, syncs() as yet_more:
        rb.extend(on_host)
    assert (waits + more + yet_more, written, drawn, sent) == ([], {}, {"to device": 1}, {"to device": 1})


def test_links_and_priorities_cost_one_copy_to_the_host_for_each_call():
    rb, rows = filled("prioritized slices", **STEPS).ours, Play()(25).to(DEVICE)
    rb.extend(rows.set("td_error", rows["count"] / 2))
    with copies() as written:
        rb.extend(rows)
    with copies() as drawn, syncs() as waits:
        batch = rb.sample()
    with copies() as updated:
        rb.update_tensordict_priority(batch.set("td_error", batch["count"] / 2))
    assert (written, drawn, waits, updated) == ({"to host": 1}, {"to device": 1}, [], {"to host": 1})


@pytest.mark.parametrize(
    ("sampler", "copies_back"), [("prioritized", 0), ("slices", 1), ("slices across", 1)]
)
def test_a_collector_fills_it_and_no_row_crosses(sampler, copies_back):
    twins = Twins(sampler, ndim=2)
    ours, theirs = (
        Collector(
            MaskedFleet(device, allow_done_after_reset=True),
            actor(device),
            frames_per_batch=12,
            replay_buffer=rb,
        )
        for device, rb in ((DEVICE, twins.ours), (None, twins.theirs))
    )
    ours.next(), theirs.next()
    with copies() as crossed, syncs() as waits:
        for _ in range(3):
            ours.next(), theirs.next()
    assert (crossed["to host"], crossed["to device"], len(waits)) == (3 * copies_back, 0, 3 * copies_back)
    assert_matches(twins.ours.sample(60), twins.theirs.sample(60))


@pytest.mark.parametrize("sampler", ["epochs", "prioritized slices"])
def test_a_checkpoint_goes_on_as_the_host_tables_does(sampler, tmp_path):
    twins, again = filled(sampler), Twins(sampler)
    twins(ReplayBuffer.sample)
    twins.ours.dumps(tmp_path / "device")
    twins.theirs.dumps(tmp_path / "host")
    again.ours.loads(tmp_path / "host")
    again.theirs.loads(tmp_path / "device")
    assert_same(again(ReplayBuffer.sample), twins(ReplayBuffer.sample))
    again(ReplayBuffer.extend, Play(1)(9))
    again.assert_alike()
    with pytest.warns(UserWarning, match="is a checkpoint"):
        assert_same(rlrs.open(tmp_path / "device")[:], twins.theirs[:])


def test_it_loads_what_a_larger_host_table_loads():
    compressed = buffer(LazyTensorStorage(25), "prioritized", compress=["pixels"])
    compressed.extend(Play()(32), priority=torch.arange(32.0))
    compressed.sampler.alpha, twins = 0.25, filled("prioritized")
    twins(ReplayBuffer.load_state_dict, compressed.state_dict(), move=tuple)
    assert twins(lambda rb: (len(rb), rb.sampler.alpha)) == (25, 0.25)
    twins(ReplayBuffer.sample)
    twins.assert_alike()
    twins(ReplayBuffer.load_state_dict, Twins("prioritized").ours.state_dict(), move=tuple)
    assert twins(len) == 0


def test_rows_without_links_get_them_from_a_load():
    plain, twins = filled(rows=30).ours, Twins("slices")
    with pytest.raises(ValueError, match="without links"):
        buffer(plain.storage, "slices")
    twins(ReplayBuffer.load_state_dict, plain.state_dict(), move=tuple)
    assert len(twins(ReplayBuffer.sample)) == 12


def test_a_refused_load_changes_nothing(monkeypatch):
    twins, other = filled("prioritized"), buffer(LazyTensorStorage(100))
    other.extend(Play(1)(10).exclude("count"))
    with pytest.raises(ValueError, match="The checkpoint's rows have"):
        twins.ours.load_state_dict(other.state_dict())
    other.extend(Play(1)(90).exclude("count"))
    with pytest.raises(ValueError, match="holds only 40"):
        twins.ours.load_state_dict(other.state_dict())
    state, put = filled(rows=9).theirs.state_dict(), Columns.put

    def failing(*arguments):
        put(*arguments)
        raise torch.OutOfMemoryError

    monkeypatch.setattr(Columns, "put", failing)
    with pytest.raises(torch.OutOfMemoryError):
        twins.ours.load_state_dict(state)
    twins.assert_alike()


def test_a_deep_copy_has_its_own_rows():
    twins = filled("epochs")
    twins(ReplayBuffer.sample)
    first, twins.ours = twins.ours, copy.deepcopy(twins.ours)
    first.extend(Play(1)(CAPACITY))
    assert len(twins(list)) == 3
    twins.assert_alike()


def test_threads_see_whole_rows():
    rb = TensorDictReplayBuffer(storage=DeviceStorage(16, DEVICE), batch_size=8, prefetch=2)

    def write(numbers):
        for number in numbers:
            slots = torch.arange(16, device=DEVICE)
            rb.extend({"slot": slots, "a": slots * 0 + number, "b": slots * 0.0 + number})

    write([0])
    threads = [threading.Thread(target=write, args=[range(start, 40, 2)]) for start in range(2)]
    for thread in threads:
        thread.start()
    batches = [rb.sample() for _ in range(40)]
    for thread in threads:
        thread.join()
    assert rb.write_count == 41 * 16
    assert all((x["a"] == x["b"]).all() and (x["slot"] == x["index"]).all() for x in batches)


@pytest.mark.cuda
def test_a_draw_comes_after_a_write_on_another_stream():
    rb, (writing, drawing) = (
        ReplayBuffer(storage=DeviceStorage(8, DEVICE)),
        (torch.cuda.Stream() for _ in "ab"),
    )
    rb.extend(torch.zeros(8, device=DEVICE))
    with torch.cuda.stream(writing):
        torch.cuda._sleep(10**8)
        rb.extend(torch.ones(8, device=DEVICE))
    with torch.cuda.stream(drawing):
        assert rb.sample(4).tolist() == [1] * 4


@pytest.mark.cuda
def test_slots_in_flight_are_not_overwritten_by_later_draws():
    twins = filled()
    torch.cuda._sleep(10**8)
    batches = [twins.ours.sample() for _ in range(20)]
    assert_same(batches, [twins.theirs.sample() for _ in range(20)])


class Counting(data.RandomSampler):
    def extend(self, index):
        self.last = index


@pytest.mark.parametrize(
    ("options", "name"),
    [
        ({"store_once": ["observation"]}, "store_once"),
        ({"compress": True}, "compress"),
        ({"consume_after_n_samples": 1}, "consume_after_n_samples"),
        ({"sampler": data.QueueSampler}, "QueueSampler"),
        ({"sampler": data.StalenessAwareSampler}, "StalenessAwareSampler"),
        ({"sampler": Counting}, "methods of your own"),
        ({"writer": functools.partial(data.TensorDictMaxValueWriter, rank_key="count")}, "MaxValueWriter"),
    ],
)
def test_what_it_lacks_is_refused_by_name(options, name):
    with pytest.raises(NotImplementedError, match=f"{name}.* DeviceStorage .*LazyTensorStorage"):
        TensorDictReplayBuffer(storage=DeviceStorage(8, DEVICE), **options)


@pytest.mark.parametrize("device", [None, "auto", "meta"])
def test_it_needs_a_device_with_memory(device):
    with pytest.raises(ValueError, match="device must be"):
        DeviceStorage(8, device)


@pytest.mark.parametrize("send", [pickle.dumps, ForkingPickler.dumps])
def test_it_cannot_be_sent_to_another_process(send):
    rb = filled("epochs").ours
    for each in (rb, rb.storage):
        with pytest.raises(RuntimeError, match=r"one process.*LazyTensorStorage"):
            send(each)


def test_a_collectors_workers_cannot_have_it():
    with pytest.raises(RuntimeError, match="one process"):
        MultiSyncCollector([Fleet], actor(), frames_per_batch=12, replay_buffer=filled().ours)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_can_change_nothing():
    twins, context = filled("prioritized"), multiprocessing.get_context("fork")
    rb, rows, refusals = twins.ours, Play()(2), context.Value("i", 0)

    def child():
        gc.disable()  # CUDA's garbage cannot be freed here.
        for call in (rb.sample, rb.empty, lambda: rb.extend(rows), lambda: rb.update_priority([0], [5.0])):
            with pytest.raises(RuntimeError, match="one process"):
                call()
            refusals.value += 1

    process = context.Process(target=child)
    process.start()
    process.join()
    assert refusals.value == 4
    twins.assert_alike()


def test_the_cpu_is_a_device_too():
    rb = ReplayBuffer(storage=DeviceStorage(4, "cpu"))
    rb.extend({"x": np.arange(3), "y": torch.ones(3, 2, device=DEVICE)})
    assert_on(rb.sample(2, return_info=True), CPU)
    assert rb.stats()["device_bytes"] == 4 * (8 + 2 * 4)
    assert "'y': float32[2]" in repr(rb)
