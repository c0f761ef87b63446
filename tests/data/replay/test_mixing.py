"""Ensembles and offline-to-online buffers: their batches, and where updates go."""

import copy
import itertools
import os
import pickle
import signal
import threading

import numpy as np
import pytest
import torch
from tensordict import LazyStackedTensorDict, TensorDict, lazy_stack, tensorclass

import rlrs
import rlrs.data
from rlrs.collectors import Collector, MultiSyncCollector
from rlrs.data import (
    DamagedTableError,
    LazyMemmapStorage,
    LazyTensorStorage,
    ListStorage,
    NothingToSampleError,
    OfflineToOnlineReplayBuffer,
    RateLimiter,
    ReplayBuffer,
    ReplayBufferEnsemble,
    SamplerWithoutReplacement,
    SliceSampler,
    TensorDictPrioritizedReplayBuffer,
    TensorDictReplayBuffer,
    prefill_replay_buffer,
)
from rlrs.envs import GymEnv
from tests.data.replay.rows import Child, buffer, episode, in_child, numbered, prioritized

IDS, SLOTS = ("index", "buffer_ids"), ("index", "index")


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def holding(rb, number, rows=10, **extra):
    """Row ``x`` is in slot ``x % 100`` of member ``x // 100``."""
    rb.extend(numbered(100 * number, 100 * number + rows, **extra))
    return rb


def members(*makers):
    return [holding(make(), number) for number, make in enumerate(makers)]


def stepping(name, **kwargs):
    rb = buffer(40, **kwargs)
    for each in (name, name + 1):
        rb.extend(episode(each, 0, 10, 10))
    return rb


def assert_true_to_index(batch):
    assert torch.equal(batch["x"], 100 * batch[IDS] + batch[SLOTS])
    assert (batch["next", "y"] == batch["x"][..., None]).all()


def shapes(batch):
    return batch.shape, {key: (value.shape, value.dtype) for key, value in batch.items(True, True)}


@pytest.mark.parametrize("kind", ["ReplayBuffer", "TensorDictReplayBuffer"])
@pytest.mark.parametrize(
    "options", [{}, {"sample_from_all": True}, {"p": [1, 3], "num_buffer_sampled": 4}, {"p": "sampleable"}]
)
def test_batches_have_torchrls_keys_and_shapes(kind, options):
    def drawn(data):
        own = members(*[lambda: getattr(data, kind)(storage=data.LazyTensorStorage(10))] * 2)
        rb = data.ReplayBufferEnsemble(*own, batch_size=8, **options)
        batch, info = rb.sample(return_info=True)
        assert_true_to_index(batch)
        assert rb[1] is own[1]
        assert rb[:] is rb
        return len(rb), len(rb[:1]), shapes(batch), shapes(info), shapes(rb[:, 2:5]), shapes(rb[1, :3])

    assert drawn(rlrs.data) == drawn(pytest.importorskip("torchrl.data"))


def test_an_ensemble_is_built_from_parts_as_in_torchrl():
    def drawn(data):
        rb = data.ReplayBufferEnsemble(
            storages=data.StorageEnsemble(data.LazyTensorStorage(10), data.LazyTensorStorage(10)),
            samplers=data.SamplerEnsemble(data.RandomSampler(), data.RandomSampler(), p=[0.0, 2.0]),
            writers=data.WriterEnsemble(data.RoundRobinWriter(), data.RoundRobinWriter()),
        )
        holding(rb[1], 1)
        assert_true_to_index(batch := rb.sample(6))
        return shapes(batch), rb.sampler.p.tolist(), len(rb.storage), len(rb.storage[1]), len(rb.writer)

    assert drawn(rlrs.data) == drawn(pytest.importorskip("torchrl.data"))


@pytest.mark.parametrize(
    ("p", "wanted"), [(None, [1, 1, 1]), ([3, 0, 1], [3, 0, 1]), ("sampleable", [10, 2, 8])]
)
def test_each_line_is_from_a_member_chosen_by_p(p, wanted):
    own = [holding(buffer(), number, rows) for number, rows in enumerate([10, 2, 8])]
    rb = ReplayBufferEnsemble(*own, p=p, num_buffer_sampled=20, generator=torch.Generator().manual_seed(0))
    batches = torch.stack([rb.sample(40) for _ in range(200)])
    assert_true_to_index(batches)
    ids, wanted = batches[IDS], torch.tensor(wanted) / sum(wanted)
    assert (ids[..., 0] == ids[..., 1]).all()
    assert torch.allclose(ids.flatten().bincount(minlength=3) / ids.numel(), wanted, atol=0.03)
    assert torch.allclose(ids[:, 0, 0].bincount(minlength=3) / 200, wanted, atol=0.1)


HANDLED = {
    "as drawn": lambda batch: batch,
    "flat": lambda batch: batch.reshape(-1),
    "shuffled": lambda batch: batch.reshape(-1)[torch.randperm(batch.numel())].reshape(4, 3, -1),
    "sliced": lambda batch: batch[1:, ::2],
    "transposed": lambda batch: batch.transpose(0, 1),
    "one row": lambda batch: batch[2, 0],
    "lazy": lambda batch: lazy_stack(list(batch.unbind(1))),
    "copied": lambda batch: pickle.loads(pickle.dumps(batch.to("cpu"))),
    "dicts": lambda batch: batch.numpy(),
}


@pytest.mark.parametrize("handle", HANDLED.values(), ids=HANDLED)
def test_priorities_reach_their_own_rows_unless_those_have_gone(handle):
    own = members(prioritized, buffer, prioritized)
    rb = ReplayBufferEnsemble(*own, sample_from_all=True)
    batch = rb.sample(24)
    assert (batch["priority_weight"][1] == 1).all()
    own[0].extend(numbered(0, 5))
    batch["td_error"] = batch["x"] + 2.0
    batch = handle(batch)
    rb.update_tensordict_priority(batch)
    sent = set(np.ravel(batch["x"]).tolist()) - set(range(5))
    for number in (0, 2):
        wanted = [x + 2 if x in sent else 1 for x in range(100 * number, 100 * number + 10)]
        assert own[number].sampler.priorities.tolist() == pytest.approx(wanted)


def test_a_bad_update_changes_no_member():
    own = members(prioritized, prioritized)
    rb = ReplayBufferEnsemble(*own, sample_from_all=True)
    batch, info = rb.sample(8, return_info=True)
    for bad in (float("nan"), -1.0, float("inf")):
        with pytest.raises(ValueError, match="member 1"):
            rb.update_priority(info["index"], torch.tensor([[5.0], [bad]]).expand(2, 4))
    with pytest.raises(ValueError, match=r"shape \[4, 2\]"):
        rb.update_priority(info["index"], torch.ones(4, 2))
    with pytest.raises(TypeError, match="buffer_ids"):
        rb.update_priority(batch[SLOTS], 5.0)
    with pytest.raises(ValueError, match="from 0 to 1"):
        rb.update_priority({"index": [0, 1], "buffer_ids": [0, 2]}, 5.0)
    with pytest.raises(KeyError, match="td_error"):
        rb.update_tensordict_priority(batch)
    assert all(each.sampler.priorities.tolist() == pytest.approx([1] * 10) for each in own)


def test_subclasses_hear_of_draws_and_priorities_and_stale_ones_are_still_dropped():
    class Clipping(TensorDictPrioritizedReplayBuffer):
        def sample(self, *args, **kwargs):
            batch, info = super().sample(*args, **kwargs)
            return batch.set("seen", batch["x"]), info

        def update_priority(self, index, priority):
            super().update_priority(index, priority.clamp(max=3))

    member = holding(Clipping(alpha=1, beta=1, storage=LazyTensorStorage(10)), 0)
    rb = ReplayBufferEnsemble(member)
    batch = rb.sample(200)
    member.extend(numbered(0, 5))
    rb.update_tensordict_priority(batch.set("td_error", batch["seen"] + 0.0))
    assert member.sampler.priorities.tolist() == pytest.approx([1] * 5 + [3] * 5)


def test_rows_with_dimensions_of_their_own_get_one_priority():
    own = [prioritized(1, reduction="mean"), ReplayBuffer(storage=LazyTensorStorage(1))]
    for rb in own:
        rb.extend(TensorDict(x=torch.arange(3.0)[None], batch_size=[1, 3]))
    rb = ReplayBufferEnsemble(*own, sample_from_all=True)
    batch = rb.sample(4)
    assert batch.shape == batch[IDS].shape == batch["priority_weight"].shape == (2, 2, 3)
    rb.update_tensordict_priority(batch.set("td_error", batch["x"] * 2))
    assert own[0].sampler.priorities.tolist() == pytest.approx([2])


def test_one_step_rows_beside_n_step_ones_say_so_whichever_is_drawn():
    own = stepping(0, n_step=3, gamma=1.0), stepping(2)
    for p in ([1, 1], [0, 1]):
        batch = ReplayBufferEnsemble(*own, p=p, num_buffer_sampled=50).sample(100)
        wanted = torch.where(batch["name"] < 2, (10 - batch["t"]).clamp(max=3), 1)[..., None]
        assert torch.equal(batch["steps_to_next_obs"], wanted)
        assert torch.equal(batch["next", "obs"] - batch["obs"], wanted.float())
    with pytest.raises(ValueError, match=r"gamma.*1.0 in member 0, 0.5 in member 1"):
        ReplayBufferEnsemble(own[0], stepping(2, n_step=2, gamma=0.5))


@pytest.mark.parametrize("layout", ["flat", "batch_time"])
@pytest.mark.parametrize("size", [{"slice_len": 4}, {"num_slices": 2}])
def test_slices_stay_whole(layout, size):
    own = [stepping(name, sampler=SliceSampler(**size, output_layout=layout)) for name in (0, 2)]
    batch = ReplayBufferEnsemble(*own, num_buffer_sampled=6).sample(48)
    assert batch.shape == ((6, 8) if layout == "flat" else (6, 2, 4))
    assert (batch["obs"].reshape(-1, 4).diff() == 1).all()
    assert torch.equal(batch["name"] // 2, batch[IDS])


@pytest.mark.parametrize("left_out", [[], [("next", "terminated")]])
def test_single_rows_beside_slices_get_the_end_flags_that_the_sampler_makes(left_out):
    rows = episode(0, 0, 4, 4, truncated=True).exclude(*left_out)
    sampler = lambda: SliceSampler(slice_len=4)  # noqa: E731
    own = [
        buffer(sampler=sampler()),
        ReplayBuffer(storage=LazyTensorStorage(10), sampler=sampler()),
        buffer(sampler=SamplerWithoutReplacement(shuffle=False)),
    ]
    for rb in own:
        rb.extend(rows)
    rb = ReplayBufferEnsemble(*own, sample_from_all=True)
    assert rb.wait_until_sampleable(12, timeout=0)
    after = rb.sample(12)["next"]
    assert (after[0].exclude("terminated") == after[1].exclude("terminated")).all()
    # A loss takes "done" for a "terminated" that is missing.
    assert after["terminated"][1:, :, 0].tolist() == [[False] * 3 + [bool(left_out)]] * 2
    assert after["truncated"][2, :, 0].tolist() == [False] * 3 + [not left_out]


def test_objects_come_as_lists_and_lazy_rows_mix_with_fixed_ones():
    words = [ReplayBuffer(), ReplayBuffer()]
    words[0].add("a"), words[1].add("b")
    rb = ReplayBufferEnsemble(*words, sample_from_all=True)
    assert (rb.sample(2), rb.sample(4)) == ([["a"], ["b"]], [["a", "a"], ["b", "b"]])
    own = members(lambda: TensorDictReplayBuffer(storage=rlrs.data.LazyStackStorage(10)), buffer)
    assert_true_to_index(ReplayBufferEnsemble(*own, sample_from_all=True).sample(4))


def test_slices_of_plain_buffers_are_flagged_and_rows_beside_padded_ones_are_real():
    short = ReplayBuffer(
        storage=LazyTensorStorage(10), sampler=SliceSampler(slice_len=4, strict_length=False, pad_output=True)
    )
    short.extend(episode(5, 0, 3))
    short.end_episode()
    rb = ReplayBufferEnsemble(short, stepping(0, sampler=SliceSampler(slice_len=4)), sample_from_all=True)
    batch = rb.sample(8)
    assert batch["collector", "mask"].tolist() == [[True, True, True, False], [True] * 4]
    assert batch["next", "done"][:, 2:, 0].tolist() == [[True, False], [False, True]]
    with pytest.raises(ValueError, match="member 0 may be short"):
        ReplayBufferEnsemble(buffer(sampler=SliceSampler(slice_len=4, strict_length=False)))


@pytest.mark.parametrize(
    ("other", "message"),
    [
        ({"a": torch.zeros(10, 2, dtype=torch.float64)}, "'a'.*float32 in member 0, but torch.float64"),
        ({"a": torch.zeros(10, 3)}, r"'a'.*\[2\] in member 0, but \[3\] in member 1"),
        ({"a": {"b": torch.zeros(10)}}, "'a'.*Tensor in member 0, but TensorDict"),
        ({}, r"member 1 lacks \['a'\]"),
    ],
)
def test_an_entry_that_does_not_fit_is_named_and_can_be_left_out(other, message):
    own = holding(buffer(), 0, a=torch.zeros(10, 2)), holding(buffer(), 1, **other)
    with pytest.raises((TypeError, ValueError), match=message):
        ReplayBufferEnsemble(*own, sample_from_all=True).sample(4)
    batch = ReplayBufferEnsemble(*own, sample_from_all=True, exclude_keys="a").sample(4)
    assert_true_to_index(batch)
    assert "a" not in batch


def test_transforms_apply_to_each_member_and_then_to_the_whole():
    wide = holding(
        buffer(transform=lambda rows: rows.set("a", rows["a"].float()).reshape(2, -1)),
        0,
        a=torch.ones(10).double(),
    )
    plain = ReplayBuffer(storage=LazyTensorStorage(10), transform=lambda rows: rows.reshape(2, -1))
    rb = ReplayBufferEnsemble(wide, holding(plain, 1, a=torch.ones(10)), num_buffer_sampled=8)
    batch = rb.append_transform(lambda whole: whole.set("a", whole["a"] * whole.numel())).sample(48)
    assert batch.shape == (8, 2, 3)
    assert (batch["a"] == 48).all()
    assert_true_to_index(batch)
    assert (rb[[1, 0]].sample(48)["a"] == 48).all()


def test_heterogeneous_members_give_a_lazy_stack_or_are_padded_together():
    def varied(lengths):
        rb = TensorDictPrioritizedReplayBuffer(alpha=1, beta=1, storage=ListStorage(10))
        rb.extend([TensorDict(tokens=torch.full([n], n), text=str(n)) for n in lengths])
        return rb

    rb = ReplayBufferEnsemble(varied([1, 2]), varied([5]), num_buffer_sampled=20)
    batch = rb.sample(40)
    assert isinstance(batch, LazyStackedTensorDict)
    assert batch.shape == (20, 2)
    for row in itertools.chain.from_iterable(batch):
        n = [[1, 2], [5]][row[IDS]][row[SLOTS]]
        assert (row["tokens"].tolist(), row["text"]) == ([n] * n, str(n))
    batch = rb.sample(40, layout="padded")
    lengths = batch["masks", "tokens"].sum(-1)
    assert batch["tokens"].shape == (20, 2, 5)
    assert torch.equal(batch["tokens"].sum(-1), lengths**2)
    assert batch["text"] == [[str(n) for n in line] for line in lengths.tolist()]
    rb.update_tensordict_priority(batch.set("td_error", lengths))
    assert [rb[at].sampler.priorities.tolist() for at in (0, 1)] == [
        pytest.approx([1, 2]),
        pytest.approx([5]),
    ]


@tensorclass
class Row:
    x: torch.Tensor


@pytest.mark.parametrize("output", ["torch", "numpy"])
@pytest.mark.parametrize(
    ("wrap", "unwrap"),
    [
        (lambda x: x, lambda batch: batch),
        (lambda x: (x, {"b": -x}), lambda batch: -batch[1]["b"]),
        (lambda x: {"x": x}, lambda batch: batch["x"]),
        (lambda x: Row(x, batch_size=[10]), lambda batch: batch["x"] if type(batch) is dict else batch.x),
    ],
)
def test_rows_of_any_structure_mix(wrap, unwrap, output):
    own = [
        rlrs.data.PrioritizedReplayBuffer(alpha=1, beta=1, storage=LazyTensorStorage(10), output=output)
        for _ in "ab"
    ]
    for number, rb in enumerate(own):
        rb.extend(wrap(torch.arange(10) + 100 * number))
    rb = ReplayBufferEnsemble(*own, num_buffer_sampled=100)
    batch, info = rb.sample(600, return_info=True)
    x, index = unwrap(batch), info["index"]
    assert x.shape == (100, 6)
    assert (x == 100 * index["buffer_ids"] + index["index"]).all()
    assert isinstance(x, np.ndarray if output == "numpy" else torch.Tensor)
    rb.update_priority(index, x, generation=info["index_generation"])
    assert own[1].sampler.priorities.tolist() == pytest.approx(list(range(100, 110)))


def test_collate_fn_gets_the_lines_and_out_is_filled():
    own = members(buffer, buffer)
    lines, info = ReplayBufferEnsemble(*own, collate_fn=list, num_buffer_sampled=9).sample(18, True)
    assert torch.equal(torch.stack(lines)["x"], 100 * info[IDS] + info[SLOTS])
    rb = ReplayBufferEnsemble(*own, batch_size=100)
    out = rb.sample().zero_()
    assert rb.sample(out=out) is out
    assert out["x"].any()
    assert_true_to_index(out)


def test_an_epoch_goes_on_into_the_next_and_loses_no_row_to_an_empty_member():
    first, second = (buffer(sampler=SamplerWithoutReplacement()) for _ in "ab")
    rb = ReplayBufferEnsemble(holding(first, 0), second, sample_from_all=True, batch_size=8)
    for _ in range(3):
        assert not rb.can_sample()
        with pytest.raises(NothingToSampleError, match="member 1"):
            rb.sample()
    holding(second, 1)
    seen = torch.cat(list(itertools.islice(rb, 5)), 1)["x"].reshape(4, 10).sort().values % 100
    assert (seen == torch.arange(10)).all()


def test_waits_are_for_every_member_that_can_be_chosen():
    own = holding(buffer(), 0), buffer()
    assert ReplayBufferEnsemble(*own, p=[1, 0]).can_sample(2)
    assert (ReplayBufferEnsemble(*own, p="sampleable").sample(20)[IDS] == 0).all()
    rb = ReplayBufferEnsemble(*own, sample_from_all=True, batch_size=4)
    assert not rb.wait_until_sampleable(timeout=0)
    with pytest.raises(TimeoutError):
        rb.sample(wait=True, timeout=0.01)
    writer = Child(lambda: len(holding(own[1], 1)))
    assert_true_to_index(rb.sample(wait=True, timeout=60))
    assert writer.result() == 10


def test_a_members_rate_limit_holds_and_heeds_the_callers_timeout():
    limited = holding(buffer(rate_limiter=RateLimiter(1, min_size=4)), 1)
    rb = ReplayBufferEnsemble(holding(buffer(), 0), limited, sample_from_all=True, batch_size=8)
    rb.sample(), rb.sample()
    with pytest.raises(TimeoutError):
        rb.sample(timeout=0.01)
    (cancelled := threading.Event()).set()
    with pytest.raises(RuntimeError, match="cancelled"):
        rb.sample(cancel_event=cancelled)
    with pytest.raises(ValueError, match="prefetch would draw ahead from member 0"):
        ReplayBufferEnsemble(limited, prefetch=2, batch_size=4)


@pytest.mark.parametrize("prefetch", [None, 2])
def test_one_generator_decides_every_draw_and_children_draw_differently(prefetch):
    def build():
        generator = torch.Generator().manual_seed(3)
        own = members(buffer, prioritized)
        return ReplayBufferEnsemble(*own, generator=generator, batch_size=40, prefetch=prefetch)

    def draws(rb):
        return [rb.sample()["x"].tolist() for _ in range(4)]

    before = torch.get_rng_state()
    assert draws(build()) == draws(build())
    assert torch.equal(before, torch.get_rng_state())
    draws(rb := build())
    assert draws(copy.deepcopy(rb)) == draws(pickle.loads(pickle.dumps(rb))) == draws(rb)
    assert in_child(draws, rb) != in_child(draws, rb)
    twins = ReplayBufferEnsemble(*members(buffer, buffer), sample_from_all=True).sample(80)[SLOTS]
    assert not torch.equal(twins[0], twins[1])


def _write_and_prioritize(rb):
    rb.extend(numbered(100, 110))
    batch = rb.sample(400)
    rb.update_tensordict_priority(batch.set("td_error", batch["x"] + 1.0))


def test_another_process_shares_an_opened_dataset_and_the_online_rows(tmp_path):
    storage = LazyMemmapStorage(10, scratch_dir=tmp_path)
    holding(TensorDictPrioritizedReplayBuffer(alpha=1, beta=1, storage=storage), 0)
    rb = OfflineToOnlineReplayBuffer(rlrs.open(tmp_path), online_buffer=prioritized())
    in_child(_write_and_prioritize, rb)
    assert rb.offline_buffer.sampler.priorities.tolist() == pytest.approx(list(range(1, 11)))
    assert rb.online_buffer.sampler.priorities.tolist() == pytest.approx(list(range(101, 111)))


@pytest.mark.parametrize("routing", [{"routing_dim": -1}, {"routing_key": ("next", "who")}])
def test_writes_are_routed_as_in_torchrl(routing):
    def written(data):
        writer = lambda: data.TensorDictRoundRobinWriter(track_generations=True)  # noqa: E731
        own = [data.TensorDictReplayBuffer(storage=data.LazyTensorStorage(5), writer=writer()) for _ in "abc"]
        rb, rows = data.ReplayBufferEnsemble(*own, **routing), numbered(0, 12).reshape(4, 3)
        rows["next", "who"] = rows["x"][..., None] // 5
        where = [rb.extend(rows[:2]), rb.extend(rows[2:])]
        places = [each[key].tolist() for each in where for key in ("buffer_ids", "index", "index_generation")]
        rb.sample(6)
        # TorchRL's ensemble counts no rows as returned.
        stats = {key: value for key, value in rb.stats().items() if key not in ("bytes", "samples_returned")}
        return places, [each[:]["x"].tolist() for each in own], rb.write_count, stats

    assert written(rlrs.data) == written(pytest.importorskip("torchrl.data"))


def test_routed_steps_keep_their_episodes_and_bad_routes_write_nothing():
    own = [buffer(40, sampler=SliceSampler(slice_len=3)) for _ in "ab"]
    rb = ReplayBufferEnsemble(*own, routing_key="name")
    for t in range(6):
        rb.extend(torch.cat([episode(1, t, t + 1), episode(0, t, t + 1)]), stream=0)
        if t == 2:
            rb.end_streams()
    assert set(rb.sample(600)["t"].reshape(-1, 3)[:, 0].tolist()) == {0, 3}
    with pytest.raises(ValueError, match="'name' must be from 0 to 1"):
        rb.extend(torch.cat([episode(0, 6, 7), episode(2, 0, 1)]))
    with pytest.raises(ValueError, match="reward"):
        rb.extend(torch.cat([episode(0, 6, 7), episode(1, 6, 7)]).exclude(("next", "reward")))
    with pytest.raises(RuntimeError, match="routing_key"):
        ReplayBufferEnsemble(*own).extend(episode(0, 6, 7))
    assert rb.write_count == 12
    assert rb.add(episode(1, 6, 7)[0]).to_dict() == {"buffer_ids": 1, "index": 6}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"p": [1]}, "2 finite weights"),
        ({"p": [1, -1]}, "none negative"),
        ({"p": [1, float("nan")]}, "finite"),
        ({"p": "uniform"}, "sampleable"),
        ({"p": [1, 1], "sample_from_all": True}, "takes no p"),
        ({"batch_size": 7}, "multiple of num_buffer_sampled"),
        ({"n_step": 3}, "no n_step"),
        ({"routing_key": "a", "routing_dim": 0}, "not both"),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises((TypeError, ValueError, RuntimeError), match=message):
        ReplayBufferEnsemble(buffer(), buffer(), **options)


def contents(rb):
    return [rb[at][:]["x"].tolist() if len(rb[at]) else [] for at in range(len(rb))]


@pytest.mark.parametrize("on_disk", [False, True])
def test_a_checkpoint_goes_on_with_the_same_batches(on_disk, tmp_path):
    def build(seed, **options):
        own = prioritized(), buffer(sampler=SamplerWithoutReplacement())
        return ReplayBufferEnsemble(*own, generator=torch.Generator().manual_seed(seed), **options)

    rb, restored = build(0, p=[1, 2], batch_size=6), build(1)
    holding(rb[0], 0, td_error=torch.rand(10)), holding(rb[1], 1), rb.sample()
    if on_disk:
        rb.dumps(tmp_path), rb.dumps(tmp_path), restored.loads(tmp_path)
        assert len(list(tmp_path.iterdir())) == 2
    else:
        restored.load_state_dict(rb.state_dict())
    for _ in range(8):
        assert (rb.sample() == restored.sample()).all()


@pytest.mark.parametrize("fault", ["damage", "fields", "capacity", "members", "manifest"])
def test_a_checkpoint_that_one_member_cannot_take_changes_none(fault, tmp_path):
    ReplayBufferEnsemble(*members(buffer, buffer), p=[1, 3]).dumps(tmp_path)
    second = buffer(5 if fault == "capacity" else 10)
    holding(second, 7, 3, **({"a": torch.zeros(3)} if fault == "fields" else {}))
    rb = ReplayBufferEnsemble(buffer(), second, *[buffer()] * (fault == "members"))
    if fault in ("damage", "manifest"):
        file = max(tmp_path.glob("*/1/*" if fault == "damage" else "*.pt"), key=os.path.getsize)
        file.write_bytes(
            file.read_bytes().replace((105).to_bytes(8, "little"), b"a" * 8)[
                : None if fault == "damage" else 99
            ]
        )
    with pytest.raises(DamagedTableError if fault in ("damage", "manifest") else ValueError):
        rb.loads(tmp_path)
    assert contents(rb)[:2] == [[], [700, 701, 702]]
    assert rb.sampler.p is None
    rb[0].extend(torch.zeros(2))  # It has not even taken the checkpoint's fields.


@pytest.mark.parametrize("call", range(4))
def test_ctrl_c_in_a_load_leaves_all_old_or_all_new(call, tmp_path):
    calls = itertools.count()

    class Interrupted(TensorDictReplayBuffer):
        def loads(self, path):
            if next(calls) == call:
                raise KeyboardInterrupt
            super().loads(path)

    (saved := ReplayBufferEnsemble(*members(buffer, buffer))).dumps(tmp_path)
    rb = ReplayBufferEnsemble(*(Interrupted(storage=LazyTensorStorage(10)) for _ in "ab"))
    with pytest.raises(KeyboardInterrupt):
        rb.loads(tmp_path)
    assert contents(rb) == ([[], []] if call < 2 else contents(saved))


def test_a_kill_between_two_members_leaves_the_old_checkpoint(tmp_path):
    class Dying(TensorDictReplayBuffer):
        def dumps(self, path):
            os.kill(os.getpid(), signal.SIGKILL)

    (old := ReplayBufferEnsemble(*members(buffer, buffer))).dumps(tmp_path)
    new = ReplayBufferEnsemble(holding(buffer(), 5), Dying(storage=LazyTensorStorage(10)))
    (child := Child(new.dumps, tmp_path)).process.join()
    assert child.process.exitcode == -signal.SIGKILL
    assert len(list(tmp_path.iterdir())) == 3
    new.loads(tmp_path)
    assert contents(new) == contents(old)
    old.dumps(tmp_path)
    assert len(list(tmp_path.iterdir())) == 2


@pytest.mark.parametrize("fraction", [0.01, 0.25, 0.5, 0.99])
def test_the_offline_share_is_torchrls(fraction):
    def shares(data):
        offline = holding(data.ReplayBuffer(storage=data.LazyTensorStorage(10)), 0)
        rb = data.OfflineToOnlineReplayBuffer(
            offline, online_capacity=8, offline_fraction=fraction, batch_size=10
        )
        found = [(rb.sample()["x"] // 100).tolist(), rb.extend(numbered(100, 106)).tolist(), len(rb)]
        for step in (0, 3, 7, 12):
            rb.anneal(step, 10)
            found += [
                rb.offline_fraction,
                (rb.sample()["x"] // 100).tolist(),
                (rb.sample(7)["x"] // 100).tolist(),
            ]
        return found

    assert shares(rlrs.data) == shares(pytest.importorskip("torchrl.data"))


def test_offline_to_online_takes_whole_slices_and_writes_only_online(tmp_path):
    def build():
        sliced = lambda: SliceSampler(slice_len=4)  # noqa: E731
        return OfflineToOnlineReplayBuffer(
            stepping(0, sampler=sliced()), online_buffer=buffer(sampler=sliced()), offline_fraction=0.3
        )

    rb = build()
    rb.extend(episode(2, 0, 3))
    assert (rb.sample(20)[IDS] == 0).all()
    rb.add(episode(2, 3, 4)[0])
    batch = rb.sample(20)
    assert batch[IDS].tolist() == [0] * 8 + [1] * 12
    assert (batch["obs"].reshape(5, 4).diff() == 1).all()
    rb.anneal(1, 2)
    rb.dumps(tmp_path)
    (restored := build()).loads(tmp_path)
    assert restored.sample(20)[IDS].tolist() == [0] * 4 + [1] * 16
    assert "offline=20 rows, online=4 rows, offline_fraction=0.15" in repr(restored)
    rb.empty()
    assert (len(rb), rb.write_count) == (20, 0)
    for name in range(4):
        rb.extend(episode(name, 0, 3, 3))
    with pytest.warns(UserWarning, match="all offline"):
        rb.sample(20)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_collector_writes_beside_a_dataset_that_lacks_its_ids(workers):
    make = lambda: GymEnv("Pendulum-v1")  # noqa: E731
    recorded = make().rollout(20).exclude("done", "terminated", "truncated")
    offline = buffer(20)
    offline.extend(recorded.set("episode", torch.zeros(20, dtype=torch.int64)))
    rb = OfflineToOnlineReplayBuffer(offline, online_buffer=buffer(100, n_step=2, gamma=0.9), batch_size=16)
    options = {"frames_per_batch": 10, "total_frames": 30, "replay_buffer": rb}
    collector = (
        MultiSyncCollector([make] * workers, None, **options)
        if workers
        else Collector(make(), None, **options)
    )
    assert list(collector) == [None] * 3
    collector.shutdown()
    batch = rb.sample()
    assert (len(rb), rb.write_count) == (50, 30)
    assert batch["steps_to_next_obs"].flatten().tolist() == [1] * 8 + [2] * 8
    assert torch.equal(batch["observation"][8:], rb.online_buffer[batch[SLOTS][8:]]["observation"])


def test_prefill_copies_each_row_once_and_keeps_episodes():
    dataset = buffer(25)
    for name in range(3):
        dataset.extend(episode(name, 0, 10, 10))
    rb = prefill_replay_buffer(buffer(40, sampler=SliceSampler(slice_len=10)), dataset, chunk_size=7)
    assert rb["obs"].flatten().tolist() == [1000 * (n // 10) + n % 10 for n in range(5, 30)]
    assert (rb.sample(100)["obs"].reshape(10, 10).diff() == 1).all()
    some = prefill_replay_buffer(buffer(40), dataset, n_samples=20)["obs"]
    assert len(some) == len(some.unique()) == 20
    assert torch.isin(some, rb["obs"]).all()
    assert len(prefill_replay_buffer(buffer(), buffer())) == 0


def test_prefill_finds_the_oldest_row_past_evictions_and_emptying():
    dataset = TensorDictReplayBuffer(storage=ListStorage(40, max_bytes=2000))
    dataset.add(TensorDict(x=torch.zeros(20).long()))
    dataset.empty(False)
    for x in range(43):
        dataset.add(TensorDict(x=torch.full([20], x)))
    assert prefill_replay_buffer(buffer(50), dataset)["x"][:, 0].tolist() == list(
        range(43 - len(dataset), 43)
    )
