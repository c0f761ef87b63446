import json
import os
import signal
import time

import numpy as np
import pytest
import torch
import torchrl.data
from tensordict import TensorDict

import rlrs
from rlrs.data import (
    LazyMemmapStorage,
    LazyStackStorage,
    LazyTensorStorage,
    ListStorage,
    SliceSampler,
    TensorDictReplayBuffer,
    TensorDictRoundRobinWriter,
)
from tests.data.replay.rows import FORK, Child, episode, prioritized

KINDS = {
    "memory": lambda capacity, path: {"storage": LazyTensorStorage(capacity)},
    "directory": lambda capacity, path: {"storage": LazyMemmapStorage(capacity, scratch_dir=path)},
    "heterogeneous": lambda capacity, path: {"storage": ListStorage(capacity, scratch_dir=path)},
    "compressed": lambda capacity, path: {
        "storage": LazyMemmapStorage(capacity, scratch_dir=path),
        "compress": ["pixels", "latent"],
    },
    "compressed-heterogeneous": lambda capacity, path: {
        "storage": ListStorage(capacity, scratch_dir=path),
        "compress": ["pixels"],
    },
}


def tracked(**options):
    return TensorDictReplayBuffer(writer=TensorDictRoundRobinWriter(track_generations=True), **options)


def rows(start, stop):
    ids = torch.arange(start, stop)
    pixels = (ids[:, None] + torch.arange(700)).to(torch.uint8)
    own = {"latent": torch.zeros(len(ids), 200), "version": torch.zeros(len(ids), 1, dtype=torch.int32)}
    return TensorDict({"id": ids, "pixels": pixels, "state": own}, [len(ids)]).rename_key_(
        ("state", "latent"), "latent"
    )


def faults(rb):
    return json.loads(rb.storage._table.verify())["faults"]


@pytest.fixture(params=KINDS)
def make(request, tmp_path):
    return lambda capacity: tracked(**KINDS[request.param](capacity, tmp_path))


def update(rb, batch, patch, **options):
    return rb.update_if_present(
        index=batch["index"], generation=batch["index_generation"], patch=patch, **options
    )


def test_an_update_reaches_the_rows_that_are_left_and_no_others(make):
    rb = make(8)
    rb.extend(rows(0, 8))
    batch = rb.sample(40)
    rb.extend(rows(8, 11))
    patch = {"latent": batch["id"][:, None].expand(-1, 200) + 0.5, "pixels": batch["pixels"] // 2}
    result = update(rb, batch, patch)
    assert result.updated.tolist() == (batch["id"] >= 3).tolist()
    assert (result.stale_count, result.version_rejected) == (int((batch["id"] < 3).sum()), None)
    expected = torch.cat([rows(8, 11), rows(3, 8)])
    for number in set(batch["id"].tolist()) - {0, 1, 2}:
        expected["latent"][number], expected["pixels"][number] = number + 0.5, expected["pixels"][number] // 2
    assert (rb[:].exclude("index") == expected).all()
    assert not faults(rb)
    rb.empty()
    rb.extend(rows(0, 8))
    assert update(rb, batch, patch).updated_count == 0


@pytest.mark.parametrize("newer", [False, True])
def test_versions_decide_as_in_torchrl(make, newer):
    writer = torchrl.data.TensorDictRoundRobinWriter(track_generations=True)
    both = (
        make(6),
        torchrl.data.TensorDictReplayBuffer(storage=torchrl.data.LazyTensorStorage(6), writer=writer),
    )
    torch.manual_seed(0)
    for rb in both:
        rb.extend(rows(0, 6))
    for turn in range(12):
        index, version = (
            torch.randint(6, (9,)),
            torch.randint(turn // 2, turn // 2 + 3, (9,), dtype=torch.int32),
        )
        given = {"index": index, "generation": both[0].writer.generations_of(index), "require_newer": newer}
        given |= {
            "patch": {"latent": torch.randn(9, 200)},
            "version_key": ("state", "version"),
            "version": version,
        }
        assert given["generation"].equal(writer.generations_of(index))
        for rb in both:
            rb.extend(rows(turn, turn + 1))
        ours, theirs = (rb.update_if_present(**given) for rb in both)
        assert ours.updated.equal(theirs.updated)
        assert ours.version_rejected.equal(theirs.version_rejected)
        assert (both[0][:].exclude("index") == both[1][:].exclude("index")).all()


@pytest.mark.parametrize(
    ("patch", "error", "words"),
    [
        ({"nothing": torch.ones(4)}, KeyError, "nothing"),
        ({"latent": torch.ones(4, 100)}, ValueError, "got shape .100."),
        ({"latent": torch.ones(3, 200)}, ValueError, "indices of shape .4."),
        ({"latent": torch.ones(200)}, ValueError, "indices of shape .4."),
        ({"id": torch.tensor([1, 2, 3, 4.5])}, ValueError, "4.5"),
        ({"id": ["a", "b", "c", "d"]}, ValueError, "Cannot update .id"),
        ({"state": {"version": torch.ones(4)}, ("state", "version"): torch.ones(4)}, ValueError, "twice"),
    ],
)
def test_a_bad_patch_changes_nothing(make, patch, error, words):
    rb = make(4)
    rb.extend(rows(0, 4))
    with pytest.raises(error, match=words):
        update(rb, rb.sample(4), {"pixels": torch.zeros(4, 700, dtype=torch.uint8)} | patch)
    assert (rb[:].exclude("index") == rows(0, 4)).all()


def test_a_patch_may_come_in_any_form(make):
    rb = make(6)
    rb.extend(rows(0, 6))
    values = torch.arange(1200.0).reshape(6, 200)
    for index, patch in [
        (np.arange(6), {"latent": values.double().numpy()}),
        (list(range(6)), TensorDict(latent=values.T.contiguous().T.requires_grad_(), batch_size=[6])),
        (
            torch.arange(6).reshape(2, 3).int(),
            TensorDict(latent=values.reshape(2, 3, 200), batch_size=[2, 3]),
        ),
        (range(6), {("latent",): list(values.long())}),
    ]:
        rb.set_("latent", 0)
        result = rb.update_if_present(index=index, generation=rb.writer.generations_of(index), patch=patch)
        assert result.shape == np.shape(index)
        assert rb["latent"].equal(values)
    assert rb.update_if_present(index=2, generation=0, patch={"id": 7, "latent": values[0]}).updated
    assert rb[2]["id"] == 7
    assert rb[2]["latent"].equal(values[0])


def test_entries_are_set_as_in_torchrl(make):
    both = make(6), torchrl.data.TensorDictReplayBuffer(storage=torchrl.data.LazyTensorStorage(6))
    for rb in both:
        rb.extend(rows(0, 5))
        assert rb.set_("id", torch.arange(5) * 2) is rb
        rb.set_at_("latent", 0.1, 1).set_at_("latent", torch.arange(200.0), slice(2, 4))
        rb.set_at_(("state", "version"), torch.tensor([[4], [5]], dtype=torch.int32), torch.tensor([4, 0]))
        rb.update_(
            TensorDict(pixels=rows(3, 8)["pixels"], id=torch.zeros(5).long(), batch_size=[5]),
            keys_to_update=["pixels"],
        )
    assert (both[0][:].exclude("index") == both[1][:].exclude("index")).all()
    both[0]["id"] = [9, 8, 7, 6, 5]
    assert both[0]["id"].tolist() == [9, 8, 7, 6, 5]
    with pytest.raises(KeyError):
        both[0].set_("nothing", torch.zeros(5))
    with pytest.raises(ValueError, match="got shape"):
        both[0].set_("id", torch.zeros(4))


def test_text_and_rows_of_their_own_length_are_updated():
    rb = tracked(storage=LazyStackStorage(4, max_bytes=1000))
    rb.extend([TensorDict(tokens=torch.arange(n), score=torch.zeros(n), text="x" * n) for n in (1, 2, 3)])
    patch = {"score": [torch.ones(3), torch.ones(1)], "text": ["", "longer"]}
    rb.update_if_present(index=[2, 0], generation=[0, 0], patch=patch)
    assert [(row["text"], row["score"].sum(), len(row["tokens"])) for row in rb[:]] == [
        ("longer", 1, 1),
        ("xx", 0, 2),
        ("", 3, 3),
    ]
    with pytest.raises(ValueError, match=r"got shape \[3\] for a row, which has \[2\]"):
        rb.update_if_present(index=[2, 1], generation=[0, 0], patch={"score": torch.zeros(2, 3)})
    assert rb[2]["score"].sum() == 3
    rb.set_at_("text", "y" * 750, 2)
    assert len(rb) < 3
    assert rb[2]["text"] == "y" * 750


def test_a_value_that_two_rows_share_is_not_updated():
    rb = tracked(storage=LazyTensorStorage(8), store_once=["obs"])
    rb.extend(episode(1, 0, 5, 5))
    for key in ("obs", ("next", "obs")):
        with pytest.raises(ValueError, match="store_once"):
            rb.set_(key, 0.0)
    assert rb.set_("t", 3)["t"].tolist() == [3] * 5


def test_an_update_keeps_priorities_and_does_not_hide_damage(tmp_path):
    rb = rlrs.data.TensorDictPrioritizedReplayBuffer(
        alpha=1, beta=1, storage=LazyMemmapStorage(4, scratch_dir=tmp_path)
    )
    rb.extend(rows(0, 4), priority=[1, 2, 3, 4])
    rb.storage.view("pixels")[1, 5] += 1
    rb.set_("latent", 1.0)
    assert rb.sampler.priorities.tolist() == [1, 2, 3, 4]
    assert faults(rb) == ["the row in slot 1 fails its checksum"]


def test_a_batch_that_is_written_back_plants_no_old_row(make):
    rb = make(8)
    rb.extend(rows(0, 8))
    batch = rb.sample(50)
    rb.extend(rows(8, 11))
    batch["latent"] += 1
    rb[batch["index"]] = batch
    assert rb["id"].tolist() == [8, 9, 10, 3, 4, 5, 6, 7]
    assert rb["latent"][:, 0].tolist() == [float(n > 2 and n in batch["id"]) for n in range(8)]


def test_without_generations_planting_old_rows_is_warned_of():
    rb = TensorDictReplayBuffer(storage=LazyTensorStorage(4))
    rb.extend(rows(0, 6))
    batch = rb.sample(30)
    rb[batch["index"]] = batch
    rb.extend(rows(6, 7))
    with pytest.warns(UserWarning, match="track_generations"):
        rb[batch["index"]] = batch


def test_a_prioritized_batch_needs_no_tracking_writer():
    rb = prioritized(4)
    rb.extend(rows(0, 4))
    batch = rb.sample(30)
    rb.extend(rows(4, 5))
    rb[batch["index"]] = batch
    assert rb["id"].tolist() == [4, 1, 2, 3]


@pytest.mark.parametrize("storage", [LazyTensorStorage, LazyStackStorage])
@pytest.mark.parametrize("tracks", [False, True])
@pytest.mark.parametrize(
    "slicing",
    [
        {},
        {"strict_length": False, "pad_output": True},
        {"strict_length": False, "output_layout": "batch_time"},
    ],
)
def test_the_flags_of_slices_are_not_written_back(storage, tracks, slicing):
    writer = TensorDictRoundRobinWriter(track_generations=tracks)
    rb = TensorDictReplayBuffer(
        storage=storage(20), sampler=SliceSampler(slice_len=3, **slicing), writer=writer
    )
    steps = torch.cat([episode(1, 0, 7, 7), episode(2, 0, 2, 2), episode(3, 0, 6)])
    steps["is_init"] = (steps["t"] == 0)[:, None]
    rb.extend(steps)
    torch.manual_seed(0)
    batch = rb.sample(60)
    batch["name"] = batch["name"] + 10
    rb[batch["index"]] = batch
    steps["name"][batch["index"].unique()] += 10
    stored = rb[:].exclude("index")
    assert set(stored.keys(True)) == set(steps.keys(True))
    assert (stored == steps).all()
    row = rb[3]
    row["next", "done"] = torch.tensor([True])
    rb[3] = row
    assert rb[3]["next", "done"]


SPELLINGS = {
    "dict": lambda batch: [(batch["index"], batch.to_dict())],
    "arrays": lambda batch: [(batch["index"].numpy(), batch.numpy())],
    "list": lambda batch: [(batch["index"], list(batch.unbind(0)))],
    "each": lambda batch: [(row["index"], row) for row in batch],
    "folded": lambda batch: [(batch["index"].reshape(-1, 3), batch.reshape(-1, 3))],
}


@pytest.mark.parametrize("storage", [LazyTensorStorage, ListStorage])
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_a_batch_in_any_form_stores_no_flag_padding_or_stale_row(storage, spelling):
    sampler = SliceSampler(slice_len=3, strict_length=False, pad_output=True)
    writer = TensorDictRoundRobinWriter(track_generations=True)
    rb = TensorDictReplayBuffer(storage=storage(9), sampler=sampler, writer=writer)
    rb.extend(torch.cat([episode(1, 0, 7, 7), episode(2, 0, 2, 2)]))
    torch.manual_seed(0)
    batch = rb.sample(60)
    rb.extend(episode(3, 0, 2))
    steps = rb[:].exclude("index")
    batch["name"] += torch.where(batch["collector", "mask"], 10, 99)
    for index, given in SPELLINGS[spelling](batch):
        rb[index] = given
    steps["name"][2:] += 10
    assert set(rb.keys()) == set(steps.keys(True, True))
    for key, values in steps.items(True, True):
        assert np.array_equal(np.stack([np.asarray(each) for each in rb[key]]), values), key


@pytest.mark.parametrize("storage", [LazyTensorStorage, LazyStackStorage])
def test_rows_that_were_read_by_index_keep_the_flags_that_the_user_raises(storage):
    sampler = SliceSampler(slice_len=3, strict_length=False, pad_output=True)
    rb = TensorDictReplayBuffer(storage=storage(9), sampler=sampler)
    rb.extend(episode(1, 0, 4).set(("collector", "mask"), torch.zeros(4, dtype=torch.bool)))
    some = rb[[1, 2]]
    some["next", "done"] = torch.ones(2, 1, dtype=torch.bool)
    rb[[1, 2]] = some
    assert rb["next", "done"].flatten().tolist() == [False, True, True, False]


def test_n_step_rewards_are_not_written_back():
    writer = TensorDictRoundRobinWriter(track_generations=True)
    rb = TensorDictReplayBuffer(storage=LazyTensorStorage(9), writer=writer, n_step=3, gamma=0.5)
    rb.extend(episode(1, 0, 9, 9))
    batch = rb.sample(8)
    for given in (batch.exclude("steps_to_next_obs"), batch.exclude("index_generation")):
        with pytest.raises(ValueError, match="n-step"):
            rb[batch["index"]] = given
    rb[[1, 2]] = rb[[1, 2]].clone()
    assert (rb["next", "reward"] == 1).all()


def test_nested_lists_and_a_lone_key_are_understood():
    rb = TensorDictReplayBuffer(storage=LazyTensorStorage(2))
    rb.extend(TensorDict({"xy": torch.zeros(2, 2), "id": torch.zeros(2)}, [2]))
    rb.update_if_present(index=[0, 1], generation=[0, 0], patch={"xy": [[0.1, 1], [2, 3]]})
    rb.update_({"xy": 9, "id": 5}, keys_to_update="id")
    assert rb["xy"].equal(torch.tensor([[0.1, 1], [2, 3]]))
    assert rb["id"].tolist() == [5, 5]


def keep_updating(rb, number, updates):
    for turn in range(10**9):
        batch = rb.sample(16)
        mark = batch["id"] * 1000 + (turn + number) % 997
        patch = {
            "latent": mark[:, None].expand(-1, 200).float(),
            "pixels": mark[:, None].expand(-1, 700) % 256,
        }
        updates.value += update(rb, batch, patch | {("state", "version"): mark}).updated_count


def test_rows_stay_whole_beside_updaters_that_are_stopped_and_killed(make):
    rb, updates, written = make(32), FORK.Value("q", 0, lock=False), 32
    rb.extend(rows(0, 32))
    for turn in range(4):
        children = [Child(keep_updating, rb, number, updates) for number in (0, 500)]
        before, deadline = updates.value, time.monotonic() + 60
        while updates.value < before + 300 and time.monotonic() < deadline:
            batch = rb.sample(64)
            mark, changed = batch["state", "version"], batch["state", "version"][:, 0] > 0
            assert (batch["latent"] == mark).all()
            assert (batch["pixels"] == mark % 256)[changed].all()
            assert (mark[:, 0] // 1000 == batch["id"])[changed].all()
            if updates.value > before + 150 and turn % 2:
                os.kill(children[0].process.pid, signal.SIGSTOP)
            rb.extend(rows(written % 9000, written % 9000 + 1))
            written += 1
        for child in children:
            child.kill()
        assert updates.value >= before + 300
        rb.extend(rows(0, 32))
        assert len(rb) == 32
        assert not faults(rb)
