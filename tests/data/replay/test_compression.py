import copy
import gc
import json
import os
import pickle
import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torchrl.data
from tensordict import TensorDict

import rlrs
from rlrs import data
from rlrs.cli import main
from rlrs.data import CompressedListStorage, DamagedTableError, LazyTensorStorage, ListStorage, ReplayBuffer
from tests.compatibility.numpy_reader import Reader
from tests.data.replay import damage
from tests.data.replay.kinds import KINDS
from tests.data.replay.rows import in_child

SIDE, EPISODE = 32, 61
RAW = SIDE * SIDE
STEPS = {"n_step": 3, "gamma": 0.9, "frame_stack": {"pixels": 4}}
BACKGROUNDS = np.random.default_rng(0).integers(0, 256, (64, SIDE * SIDE), np.uint8)


def frames(env, time):
    """A few moving pixels on a background of noise, which only a key frame can compress."""
    found = BACKGROUNDS[env].copy()
    found[np.arange(len(time))[:, None], (7 * time[:, None] + np.arange(3)) % RAW] = time[:, None] % 251
    return found.reshape(-1, SIDE, SIDE)


def steps(env, time):
    env, time = (np.array(each, np.int64).ravel() for each in np.broadcast_arrays(env, time))
    done, state = time % EPISODE == EPISODE - 1, lambda at: np.stack([env, at], 1).astype(np.float32)
    following = np.where(done, time + 500, time + 1)
    after = {"pixels": frames(env, following), "state": state(following), "done": done, "reward": time % 3.0}
    rows = {"env": env, "time": time, "pixels": frames(env, time), "state": state(time), "next": after}
    return TensorDict(rows | {"episode": env * 10**6 + time // EPISODE}, [len(time)])


def assert_whole(rows):
    assert (rows.exclude("index") == steps(rows["env"].numpy(), rows["time"].numpy())).all()


def summary(rb):
    return json.loads(rb.storage._table.summary())


def buffer(capacity=500, storage=LazyTensorStorage, **options):
    return data.TensorDictReplayBuffer(storage=storage(capacity), batch_size=32, **options)


def interleave(rb, times, envs=4):
    for time in times:
        rb.extend(steps(np.arange(envs), time))
    return rb


def same_batches(one, other):
    for seed in range(3):
        batches = [(torch.manual_seed(seed), rb.sample())[1] for rb in (one, other)]
        assert set(batches[0].keys(True)) == set(batches[1].keys(True))
        assert (batches[0] == batches[1]).all()


@pytest.mark.parametrize("once", [None, ["pixels"], ["pixels", "state"], ["state"]])
@pytest.mark.parametrize("compress", [["pixels"], [("next", "pixels")], True])
@pytest.mark.parametrize("sliced", [False, True])
def test_batches_are_those_of_a_buffer_without_compression(once, compress, sliced):
    def make(**options):
        sampler = data.PrioritizedSliceSampler(300, 0.7, 0.5, slice_len=8) if sliced else None
        rb = buffer(300, sampler=sampler, store_once=once, **STEPS, **options)
        rb.extend(steps(*np.meshgrid(np.arange(4), np.arange(100))))
        return interleave(rb, range(100, 130))

    packed, plain = make(compress=compress), make()
    same_batches(packed, plain)
    assert_whole(packed[:])
    assert (packed["next", "pixels"] == plain["next", "pixels"]).all()
    assert len(packed) == 300


def test_compressed_rewards_are_summed():
    rows = steps(0, np.arange(40))
    rows["next", "reward"] = torch.randn(40, 50)
    packed, plain = (buffer(n_step=3, gamma=0.5, compress=keys) for keys in (["reward"], None))
    packed.extend(rows), plain.extend(rows)
    assert any(field.get("packed") for field in summary(packed)["fields"])
    same_batches(packed, plain)


@pytest.mark.parametrize("storage", [LazyTensorStorage, ListStorage])
@pytest.mark.parametrize("capacity", [1, 7, 900])
def test_rows_outlive_the_rows_that_brought_their_key_frames(storage, capacity):
    rb, chance = buffer(capacity, storage, compress=["pixels"]), random.Random(0)
    clocks = np.zeros(64, int)
    for turn in range(150):
        # Most streams rest for so long that their key frames are swept away.
        envs = np.array(chance.sample(range(64), 12) if turn % 2 else [0, 1])
        rb.extend(steps(envs[:, None], clocks[envs, None] + np.arange(6)))
        clocks[envs] += 6
        if turn == 100:
            rb.empty()
        elif turn % 5 == 0:
            assert_whole(rb[:])
    assert json.loads(rb.storage._table.verify())["faults"] == []
    assert summary(rb)["arena_bytes"] <= 1.1 * summary(rb)["row_bytes"] + 8 * 2**16


@pytest.mark.parametrize("how", ["at once", "one by one", "interleaved", "no links", "threads", "processes"])
def test_neighbouring_frames_share_their_bytes_however_they_come(how):
    rb = buffer(1600, compress=["pixels"], **({} if how == "no links" else STEPS))
    write = lambda first: [rb.extend(steps(first + np.arange(8), time)) for time in range(100)]  # noqa: E731
    if how == "at once":
        rb.extend(steps(np.arange(16)[:, None], np.arange(100)))
    elif how == "one by one":
        for row in steps(0, np.arange(300)):
            rb.add(row)
    elif how == "threads":
        list(ThreadPoolExecutor(2).map(write, [0, 8]))
    elif how == "processes":
        assert [in_child(lambda first=first: len(write(first))) for first in (0, 8)] == [100, 100]
    else:
        interleave(rb, range(100), 16)
    assert_whole(rb[:])
    assert summary(rb)["row_bytes"] < 0.18 * RAW * len(rb)


@pytest.mark.parametrize("storage", [LazyTensorStorage, ListStorage])
def test_noise_costs_little_more_than_it_does_uncompressed(storage):
    rows = np.random.default_rng(0).integers(0, 256, (100, 150_000), np.uint8)
    rb = ReplayBuffer(storage=storage(100), compress=True, output="numpy")
    rb.extend(rows)
    assert np.array_equal(rb[:], rows)
    assert rows.nbytes < summary(rb)["row_bytes"] < 1.001 * rows.nbytes


def test_heterogeneous_rows_of_every_size_and_layout_are_those_of_a_plain_storage():
    def row(n):
        sizes = {"tokens": torch.arange(n * 37 % 90), "empty": torch.zeros(0), "n": torch.tensor(n)}
        return sizes | {"image": torch.full((1 + n % 3, 50), n / 3)}

    packed, plain = (
        ReplayBuffer(storage=ListStorage(20), compress=keys) for keys in (["tokens", "image"], None)
    )
    for rb in (packed, plain):
        rb.extend([row(n) for n in range(50)])
        rb[3] = row(77)
    for layout in ("padded", "jagged"):
        found, wanted = ((torch.manual_seed(0), rb.sample(16, layout=layout))[1] for rb in (packed, plain))
        for key in ("tokens", "image", "n"):
            assert all(map(torch.equal, found[key].unbind(), wanted[key].unbind()))
    assert summary(packed)["row_bytes"] < 0.6 * summary(plain)["row_bytes"]


def test_max_bytes_counts_compressed_bytes():
    rb = ReplayBuffer(storage=CompressedListStorage(10_000, max_bytes=20_000))
    rb.extend([{"n": n, "text": f"{n} " * 2000} for n in range(2000)])
    assert 19_000 < summary(rb)["row_bytes"] < 20_200
    count, noise = len(rb), np.random.default_rng(0).bytes(10_000)
    rb[1999] = {"n": 0, "text": noise}
    assert (rb[1999]["text"], rb[1998]["text"]) == (noise, "1998 " * 2000)
    assert 0.4 * count < len(rb) < 0.6 * count


def test_a_replaced_row_changes_no_other():
    rb = interleave(buffer(compress=["pixels"]), range(20))
    rb[0], rb[[5, 6]] = steps(9, 9)[0], steps(10, [3, 4])
    assert rb[[0, 5, 6]]["env"].tolist() == [9, 10, 10]
    assert_whole(rb[:])


@pytest.mark.parametrize("storage", [LazyTensorStorage, ListStorage])
def test_the_best_rows_keep_the_key_frames_of_rows_that_were_turned_away(storage):
    rb = buffer(20, storage, compress=["pixels"], writer=data.TensorDictMaxValueWriter(rank_key="score"))
    scores = torch.randperm(3200, generator=torch.Generator().manual_seed(0)).float()
    for time, some in enumerate(scores.split(64)):
        rb.extend(steps(np.arange(64), time).set("score", some))
    assert sorted(rb["score"].tolist()) == list(range(3180, 3200))
    assert_whole(rb[:].exclude("score"))
    assert_whole(copy.deepcopy(rb)[:].exclude("score"))


def test_a_value_that_is_stored_once_cannot_be_replaced():
    rb = interleave(buffer(compress=["pixels"], store_once=["pixels"]), range(20))
    rb[4] = rb[4].set("state", torch.ones(2))
    for key in ("pixels", ("next", "pixels")):
        with pytest.raises(ValueError, match="store_once"):
            rb[4] = rb[4].set(key, rb[4][key] + 1)
    assert rb[4]["state"].tolist() == [1, 1]


@pytest.mark.parametrize("once", [None, ["pixels"], ["pixels", "state"], "heterogeneous"])
@pytest.mark.parametrize("saved", [None, ["pixels"], [("next", "pixels")]])
def test_a_checkpoint_loads_whatever_is_compressed(tmp_path, once, saved):
    def make(compress, directory=None):
        if once == "heterogeneous":
            storage = ListStorage(300, scratch_dir=directory)
            return data.TensorDictReplayBuffer(storage=storage, batch_size=32, compress=compress)
        storage = data.LazyMemmapStorage(300, scratch_dir=directory)
        options = {"store_once": once, "compress": compress, **STEPS}
        return data.TensorDictReplayBuffer(storage=storage, batch_size=32, **options)

    rb = make(saved)
    rb.extend(steps(*np.meshgrid(np.arange(4), np.arange(110))))
    rb.dumps(tmp_path / "saved")
    with pytest.warns(UserWarning, match="checkpoint"):
        assert summary(rlrs.open(tmp_path / "saved"))["row_bytes"] == summary(rb)["row_bytes"]
    for name, compress in enumerate([None, ["pixels"], True]):
        loaded = make(compress, tmp_path / str(name))
        loaded.loads(tmp_path / "saved")
        same_batches(loaded, rb)
        assert json.loads(loaded.storage._table.verify())["faults"] == []
        if compress and once != "heterogeneous" and saved != [("next", "pixels")]:
            assert summary(loaded)["row_bytes"] < 0.2 * RAW * 300
        assert_whole(interleave(loaded, range(110, 115))[:])


def test_copies_and_other_handles_stay_compressed(tmp_path, capsys):
    storage = data.LazyMemmapStorage(200, scratch_dir=tmp_path)
    rb = interleave(data.TensorDictReplayBuffer(storage=storage, compress="pixels"), range(60))
    for other in (copy.deepcopy(rb), pickle.loads(pickle.dumps(rb)), rlrs.open(tmp_path)):
        assert_whole(interleave(other, range(60, 70))[:])
        assert summary(other)["row_bytes"] < 0.2 * RAW * 200
    assert (main(["verify", str(tmp_path)]), main(["inspect", str(tmp_path)])) == (0, 0)
    assert "'pixels': uint8 [32, 32], compressed" in capsys.readouterr().out


def test_a_batch_can_be_gathered_into_an_earlier_one():
    rb = interleave(buffer(compress=["pixels"]), range(30))
    batch = rb.sample()
    assert rb.sample(out=batch)["pixels"].data_ptr() == batch["pixels"].data_ptr()
    assert_whole(batch)


@pytest.mark.parametrize("storage", [data.LazyMemmapStorage, ListStorage])
def test_the_format_is_as_documented(tmp_path, storage):
    options = {"store_once": ["pixels", "state"]} if storage is data.LazyMemmapStorage else {}
    rb = ReplayBuffer(storage=storage(50, scratch_dir=tmp_path), compress=["pixels"], **options)
    reader = Reader(interleave(rb, range(70)).storage.scratch_dir / "table.rlrs")
    assert len(reader.slots()) == 50
    for slot in reader.slots():
        row = reader.row(slot)
        for key, value in rb[slot].items(True, True):
            path = (key,) if isinstance(key, str) else key
            found = row[path] if options else row[path[0]] if len(path) == 1 else row["next"][path[1]]
            assert np.array_equal(found, value)


@pytest.mark.parametrize("storage", [LazyTensorStorage, ListStorage])
def test_a_changed_byte_of_a_compressed_value_is_damage_even_in_memory(tmp_path, storage):
    rb = buffer(6, storage, compress=["pixels"])
    rb.extend(steps(0, np.arange(6)))
    file = rb.storage._table.fileno()
    (tmp_path / "copy").write_bytes(os.pread(file, os.fstat(file).st_size, 0))
    reader = Reader(tmp_path / "copy")
    layout, offsets = reader.layout, []
    for slot in range(6):
        start = reader.body + slot * layout["stride"] + layout["packed"]
        offsets += range(start, start + 32 * layout["packs"])
        position, length = reader.word(start), reader.word(start + 8) & 0xFFFFFFFF
        offsets += [
            reader.body + layout["arena"] + position + at for at in range(0, length, 1 + length // 30)
        ]
    for offset in offsets:
        os.pwrite(file, bytes([reader.data[offset] ^ 1 << offset % 8]), offset)
        with pytest.raises(DamagedTableError):
            rb[:]
        if offset % 16 == 0:
            assert json.loads(rb.storage._table.verify())["fault_count"] > 0
        os.pwrite(file, reader.data[offset : offset + 1], offset)
    assert_whole(rb[:])


@pytest.mark.parametrize("kind", ["compressed", "compressed-heterogeneous"])
def test_a_power_loss_costs_no_flushed_row(tmp_path, kind):
    gc.freeze()
    try:
        for seed in range(3):
            damage.lose_power(KINDS[kind], tmp_path / str(seed), random.Random(seed))
    finally:
        gc.unfreeze()


@pytest.mark.parametrize(
    "compress", ["pixels", ("pixels",), {"pixels"}, [["pixels"]], ["pixels", ("next", "pixels")]]
)
def test_every_spelling_of_a_key_gives_the_same_table(compress):
    assert summary(buffer(compress=compress))["settings"]["compress"]["keys"] == [["pixels"]]


def test_a_position_names_an_item_of_a_tuple():
    rb = ReplayBuffer(storage=LazyTensorStorage(4), compress=[np.int64(1)])
    rb.extend((torch.ones(4, 100), torch.ones(4, 100)))
    assert [field.get("packed", False) for field in summary(rb)["fields"]] == [False, True]


def test_what_cannot_be_compressed_is_refused_by_name():
    class Own(data.Storage):
        def __len__(self):
            return 0

    with pytest.raises(NotImplementedError, match="compress needs rows in a table"):
        ReplayBuffer(storage=Own(4), compress=True)
    for bad in ([1.5], {"pixels": 3}, [[]]):
        with pytest.raises(TypeError, match="compress takes"):
            buffer(compress=bad)
    rb = buffer(compress=["Pixels"])
    with pytest.raises(ValueError, match=r'compress names "Pixels", but the rows have only .*"pixels"'):
        interleave(rb, [0])
    assert len(rb) == 0
    with pytest.raises(ValueError, match=r"already has compress=\['Pixels'\], not \['state'\]"):
        ReplayBuffer(storage=rb.storage, compress=["state"])
    with pytest.raises(ValueError, match="written without compression"):
        ReplayBuffer(storage=interleave(buffer(), [0]).storage, compress=["pixels"])
    with pytest.raises(KeyError, match="uncompressed"):
        interleave(buffer(compress=True), [0]).storage.view("pixels")
    with pytest.raises(NotImplementedError, match="compression_fn"):
        CompressedListStorage(4, compression_fn=bytes)
    for level in (23, 1.5, "3", None):
        with pytest.raises(ValueError, match="compression_level"):
            CompressedListStorage(4, compression_level=level)


@pytest.mark.parametrize("level", [1, 9])
def test_compressed_list_storage_gives_torchrls_rows(level):
    rows = TensorDict({"obs": torch.randn(10, 3, 8, 8).round(), "action": torch.arange(10)}, [10])
    ours, theirs = (
        library.ReplayBuffer(storage=library.CompressedListStorage(8, compression_level=level), batch_size=4)
        for library in (data, torchrl.data)
    )
    assert ours.extend(rows).tolist() == theirs.extend(rows).tolist()
    assert all((ours[slot] == theirs[slot]).all() for slot in range(8))
    assert ours.sample()["obs"].shape == theirs.sample()["obs"].shape
    assert (len(ours), ours.storage.compression_level) == (len(theirs), level)
    assert summary(ours)["row_bytes"] < rows[:8].bytes() / 2
