"""A table in host memory, with rows that come from a device and batches that go to it."""

import collections
import io

import pytest
import torch
from tensordict import NonTensorData, TensorClass, TensorDict, lazy_stack

from rlrs import _transfer
from rlrs.data import (
    HERReplayBuffer,
    LazyMemmapStorage,
    LazyStackStorage,
    LazyTensorStorage,
    ListStorage,
    PrioritizedSampler,
    PrioritizedSliceSampler,
    RandomSampler,
    ReplayBuffer,
    ReplayBufferEnsemble,
    SamplerWithoutReplacement,
    SliceSampler,
    TensorDictReplayBuffer,
)
from tests.devices.device import CPU, DEVICE, IS_CUDA, assert_on, copies, syncs, tensors_of

ROWS = 48
Pair = collections.namedtuple("Pair", "first second")


class Step(TensorClass):
    x: torch.Tensor
    label: str


def steps():
    """Episodes of 8, with entries of every width, so that most are at odd offsets once they are joined."""
    count, seeded = torch.arange(ROWS), torch.Generator().manual_seed(0)
    seen = torch.randn(ROWS + 1, 3, generator=seeded)
    done = (count % 8 == 7)[:, None]
    after = {"observation": seen[1:], "reward": count[:, None] / 4, "done": done, "terminated": done.clone()}
    entries = {
        "pixels": torch.randint(256, (ROWS, 5), dtype=torch.uint8, generator=seeded),
        "observation": seen[:-1],
        "half": count.bfloat16(),
        "wide": count.double() / 3,
        "nothing": torch.zeros(ROWS, 0),
        "next": after,
        "collector": {"traj_ids": count // 8},
    }
    return TensorDict(entries, [ROWS])


def assert_same(ours, theirs):
    pairs = list(zip(tensors_of(ours), tensors_of(theirs), strict=True))
    assert pairs
    for one, other in pairs:
        torch.testing.assert_close(one.cpu(), other.cpu(), rtol=0, atol=0)


KINDS = {
    "uniform": lambda: {"sampler": RandomSampler()},
    "epochs": lambda: {"sampler": SamplerWithoutReplacement()},
    "priorities": lambda: {"sampler": PrioritizedSampler(ROWS, 0.7, 0.5)},
    "slices": lambda: {"sampler": SliceSampler(slice_len=3, traj_key=("collector", "traj_ids"))},
    "prioritized slices": lambda: {"sampler": PrioritizedSliceSampler(ROWS, 0.7, 0.5, slice_len=3)},
    "across episodes": lambda: {"sampler": SliceSampler(slice_len=3, across_episodes=True)},
    "n-step": lambda: {"n_step": 3, "gamma": 0.9},
    "stacks": lambda: {"frame_stack": {"observation": 2}, "store_once": ["observation"]},
    "compressed": lambda: {"compress": ["pixels"]},
    "consuming": lambda: {"consume_after_n_samples": 2},
    "prefetch": lambda: {"prefetch": 2},
}


def buffer(kind, device, cls=TensorDictReplayBuffer, storage=LazyTensorStorage):
    seeded = torch.Generator().manual_seed(1)
    rb = cls(storage=storage(ROWS, device=device), batch_size=9, generator=seeded, **KINDS[kind]())
    rb.extend(steps().to(device))
    return rb


@pytest.mark.parametrize("cls", [TensorDictReplayBuffer, ReplayBuffer])
@pytest.mark.parametrize("kind", KINDS)
def test_batches_and_their_info_arrive_on_the_device_and_equal_the_hosts(kind, cls):
    ours, theirs = (buffer(kind, device, cls) for device in (DEVICE, CPU))
    drawn = [ours.sample(return_info=True) for _ in range(4)]
    assert_on(drawn)
    assert drawn[0][0].device == drawn[0][0]["next"].device == DEVICE
    assert_same(drawn, [theirs.sample(return_info=True) for _ in range(4)])


@pytest.mark.parametrize("storage", [LazyTensorStorage, LazyMemmapStorage, LazyStackStorage])
@pytest.mark.parametrize("kind", ["uniform", "priorities", "slices"])
def test_a_batch_is_one_copy_and_no_wait(kind, storage):
    rb = buffer(kind, DEVICE, storage=storage)
    with copies() as crossed, syncs() as waits:
        drawn = rb.sample(return_info=True)
    assert (crossed, waits) == ({"to device": 1}, [])
    assert_on(drawn)


WRITES = {
    "batch": lambda rb, rows: rb.extend(rows),
    "unlabelled": lambda rb, rows: rb.extend(rows.clear_device_()),
    "row": lambda rb, rows: rb.add(rows[0]),
    "list": lambda rb, rows: rb.extend(list(rows[:3].unbind(0))),
    "lazy stack": lambda rb, rows: rb.extend(lazy_stack(rows[:3].unbind(0))),
    "strided": lambda rb, rows: rb.extend(rows[::2]),
    "with a graph": lambda rb, rows: rb.extend(rows.set("wide", rows["wide"].clone().requires_grad_() * 1)),
    "with priorities": lambda rb, rows: rb.extend(rows, priority=rows["wide"] + 1),
    "assignment": lambda rb, rows: rb.__setitem__(slice(5), rows[7:12]),
    "update": lambda rb, rows: rb.update_(rows.select("wide", "half") + 1),
}


@pytest.mark.parametrize("way", WRITES)
def test_rows_on_the_device_are_written_with_one_copy_back(way):
    ours, theirs, rows = buffer("priorities", DEVICE), buffer("priorities", CPU), steps().to(DEVICE)
    with copies() as crossed:
        WRITES[way](ours, rows)
    WRITES[way](theirs, steps())
    assert crossed == {"to host": 1}
    assert_same([ours[:], ours.sample()], [theirs[:], theirs.sample()])


def test_priorities_go_back_in_one_copy():
    ours, theirs = (buffer("priorities", device) for device in (DEVICE, CPU))
    batch, expected = (rb.sample().set("td_error", rb[:9]["wide"] + 2) for rb in (ours, theirs))
    with copies() as crossed:
        ours.update_tensordict_priority(batch)
    theirs.update_tensordict_priority(expected)
    assert crossed == {"to host": 1}
    assert_same(ours.sample(), theirs.sample())


def test_what_a_batch_gave_can_be_sent_back():
    def program(device):
        rb = buffer("prioritized slices", device)
        batch = rb.sample()
        rb.update_slice_priority(batch, batch["wide"].view(3, 3))
        given = {"index": batch["index"], "generation": batch["index_generation"]}
        rb.update_if_present(**given, patch={"wide": batch["wide"] + 1})
        rb.set_at_("half", batch["half"] * 2, batch["index"])
        batch = rb.sample()
        rb[batch["index"]] = batch.set("pixels", batch["pixels"] // 2)
        return rb[:], rb[batch["index"]], rb["wide"], rb.sample()

    assert_on(found := program(DEVICE))
    assert_same(found, program(CPU))


@pytest.mark.parametrize("cls", [TensorDictReplayBuffer, ReplayBuffer])
@pytest.mark.parametrize("kind", ["uniform", "epochs", "priorities", "slices", "n-step"])
def test_out_on_the_device_is_filled_in_place_with_one_copy(kind, cls):
    ours, theirs = (buffer(kind, device, cls) for device in (DEVICE, CPU))
    out, expected = ours.sample(), theirs.sample()
    pixels, kept = out["pixels"], out.get("index", out["wide"].clone())
    before = kept.clone()
    assert ours.sample(out=out) is out
    theirs.sample(out=expected)
    for _ in range(4):  # The last of an epoch is short.
        with copies() as crossed, syncs() as waits:
            drawn = ours.sample(out=out, return_info=True)
        assert_on(drawn)
        assert_same(drawn, theirs.sample(out=expected, return_info=True))
        assert waits == []
        assert crossed == {"to device": 1} or (kind, cls) == ("slices", ReplayBuffer)
    assert out["pixels"] is pixels
    assert_same([pixels, kept], [expected["pixels"], before])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda out: out.set("wide", out["wide"].float()), "wide"),
        (lambda out: out.set("observation", out["next", "observation"]), "share memory"),
        (lambda out: out.set("pixels", out["pixels"].T.contiguous().T), "not contiguous"),
        (lambda out: out.clear_device_().set("wide", out["wide"].cpu()), "different devices"),
    ],
)
def test_a_refused_out_on_the_device_costs_no_batch(change, message):
    ours = buffer("epochs", DEVICE)
    with pytest.raises(ValueError, match=message):
        ours.sample(out=change(ours.sample()))
    assert sum(len(ours.sample()) for _ in range(5)) == ROWS - 9


def test_the_callers_own_entries_in_out_stay():
    rb = buffer("priorities", DEVICE)
    out = rb.sample().set("td_error", torch.full([9], 7.0, device=DEVICE))
    assert rb.sample(out=out)["td_error"].tolist() == [7] * 9


def test_any_name_of_the_host_is_the_host():
    rb = buffer("uniform", "cpu:0")
    assert rb.sample(out=(out := rb.sample())) is out


def test_an_assigned_row_keeps_its_types():
    rb = ReplayBuffer(storage=ListStorage(2))
    rb.add(0)
    rb[0] = [torch.Size([1, 2]), torch.ones(1, device=DEVICE)]
    assert type(rb[0][0]) is torch.Size


def test_delivered_entries_are_ordinary_tensors():
    batch, weight = buffer("uniform", DEVICE).sample(), torch.ones(3, device=DEVICE, requires_grad=True)
    total = (batch["observation"] * weight).sum()
    batch["next", "reward"].mul_(2)
    total.backward()
    torch.save(batch.to_dict(), io.BytesIO())
    assert all(each.untyped_storage().nbytes() == each.nbytes for each in tensors_of(batch))


def test_rows_of_any_structure_cross_both_ways():
    def rows(device):
        x = torch.arange(4.0).to(device)
        step = Step(x=x + 1, label="a", batch_size=[])
        text = TensorDict(x=x[:3], text=NonTensorData("b"))
        ordered = collections.OrderedDict(b=x.long(), a=[x.bool(), None])
        z = (x * 1j).conj() if IS_CUDA else x  # The simulated device has no lazy conjugates.
        return [{"pair": Pair(x, 3), "step": step, "text": text, "ordered": ordered, "z": z}]

    rb = ReplayBuffer(storage=ListStorage(4, device=DEVICE))
    given = rows(DEVICE)
    with copies() as crossed:
        rb.extend(given)
        (row,) = rb.sample(1)
    assert crossed == {"to host": 1, "to device": 1}
    assert_on(row)
    assert_same(
        [each.resolve_conj() for each in tensors_of(row)], [each.resolve_conj() for each in tensors_of(given)]
    )
    assert (row["pair"].second, row["step"].label, row["text"]["text"]) == (3, "a", "b")
    assert list(row["ordered"]) == ["b", "a"]


def test_padded_rows_and_their_masks_arrive():
    rb = ReplayBuffer(storage=ListStorage(4, device=DEVICE), sampler=SamplerWithoutReplacement(shuffle=False))
    rb.extend([{"tokens": torch.arange(count).to(DEVICE)} for count in (1, 3)])
    values = rb.sample(2, layout="padded", padding_value=-1)
    assert_on(values)
    assert values["tokens"].tolist() == [[0, -1, -1], [0, 1, 2]]


def test_an_ensemble_delivers_and_takes_priorities_back():
    def program(device):
        torch.manual_seed(0)
        both = ReplayBufferEnsemble(*(buffer("priorities", device) for _ in range(2)), batch_size=8)
        batch = both.sample()
        both.update_tensordict_priority(batch.set("td_error", batch["wide"] + 1))
        return batch, both.sample(return_info=True)

    assert_on(found := program(DEVICE))
    assert_same(found, program(CPU))


def test_hindsight_rewards_are_computed_on_the_device():
    def program(device):
        def reward(batch):
            assert_on(batch, device)
            return (batch["next", "achieved_goal"] == batch["desired_goal"]).float()

        rows, seeded = steps(), torch.Generator().manual_seed(0)
        rows["achieved_goal"], rows["next", "achieved_goal"] = (
            rows["wide"][:, None],
            rows["wide"][:, None] + 1,
        )
        rows["desired_goal"] = torch.zeros_like(rows["achieved_goal"])
        rb = HERReplayBuffer(reward, storage=LazyTensorStorage(ROWS, device=device), generator=seeded)
        rb.extend(rows.to(device))
        return rb.sample(16)

    assert_on(found := program(DEVICE))
    assert_same(found, program(CPU))


def test_past_the_limit_tensors_go_one_by_one(monkeypatch):
    monkeypatch.setattr(_transfer, "MOST_JOINED", 16)
    assert_same(buffer("uniform", DEVICE).sample(), buffer("uniform", CPU).sample())


def numbered(device, **options):
    """Each row is 64 KB of its own slot number."""
    rb = TensorDictReplayBuffer(storage=LazyTensorStorage(64, device=device), batch_size=32, **options)
    rb.extend(TensorDict(x=torch.arange(64)[:, None].repeat(1, 8192), batch_size=[64]))
    return rb


def hold_up_the_stream():
    torch.cuda._sleep(200_000_000)


@pytest.mark.cuda
def test_the_copy_is_pinned_and_sampling_again_at_once_is_safe():
    rb = numbered("cuda")
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        rb.sample()
    assert [each.name for each in profile.events() if "HtoD" in each.name] == [
        "Memcpy HtoD (Pinned -> Device)"
    ]
    twin = numbered("cpu", generator=torch.Generator().manual_seed(0))
    rb.set_rng(torch.Generator().manual_seed(0))
    hold_up_the_stream()
    batches = [rb.sample() for _ in range(20)]
    assert_same(batches, [twin.sample() for _ in range(20)])


@pytest.mark.cuda
def test_a_pinned_out_is_not_overwritten_while_a_copy_reads_it():
    rb, side, sent = numbered("cpu", pin_memory=True), torch.cuda.Stream(), []
    out = rb.sample()
    assert out["x"].is_pinned()
    with torch.cuda.stream(side):
        hold_up_the_stream()
    for _ in range(4):
        with torch.cuda.stream(side):
            sent.append((out["x"].to(DEVICE, non_blocking=True), out["x"].clone()))
        rb.sample(out=out)
    torch.cuda.synchronize()
    assert all(torch.equal(there.cpu(), here) for there, here in sent)


@pytest.mark.cuda
def test_prefetching_follows_the_callers_stream():
    seen, first, second = set(), torch.cuda.Stream(), torch.cuda.Stream()

    def note(batch):
        seen.add(torch.cuda.current_stream())
        return batch

    rb = numbered("cuda", prefetch=2, transform=note)
    with torch.cuda.stream(first):
        rb.sample()
        assert seen == {first}
        hold_up_the_stream()
        for _ in range(3):
            rb.sample()
    with torch.cuda.stream(second):
        batch = rb.sample()
        found = batch["x"][:, 0].cpu(), batch["index"].cpu()
    torch.cuda.synchronize()
    assert_same(found, [batch["index"], batch["index"]])
