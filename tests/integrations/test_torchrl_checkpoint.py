"""Directories that TorchRL's own ``dumps`` has written."""

import json
import pickle

import pytest
import torch
from tensordict import NonTensorStack, TensorDict, tensorclass

import rlrs.data as ours
from rlrs.data.replay_buffers import DamagedTableError

theirs = pytest.importorskip("torchrl.data")


def rows(start, stop):
    x = torch.arange(start, stop)
    after = {"pixels": x.to(torch.uint8)[:, None, None].expand(-1, 2, 3), "done": (x % 9 == 8)[:, None]}
    return TensorDict({"x": x, "a/b c": x.bfloat16(), "next": after}, len(x))


def prioritized(library, size=10, alpha=0.7, beta=0.5, storage="LazyTensorStorage", ndim=1):
    storage = getattr(library, storage)(size, ndim=ndim)
    return library.TensorDictPrioritizedReplayBuffer(alpha=alpha, beta=beta, storage=storage, batch_size=500)


def saved(path, count, storage="LazyTensorStorage"):
    source = prioritized(theirs, storage=storage)
    for start in range(count):
        source.update_priority(source.extend(rows(start, start + 1)), torch.tensor([start + 0.5]))
    source.dumps(path)
    return source


@pytest.mark.parametrize("storage", ["LazyTensorStorage", "LazyMemmapStorage"])
@pytest.mark.parametrize("count", [4, 10, 14, 27])
def test_rows_cursor_and_priorities_carry_over(tmp_path, count, storage):
    source, rb = saved(tmp_path, count, storage), prioritized(ours, alpha=0.1, beta=0.9, storage=storage)
    rb.extend(rows(50, 57))
    rb.loads(tmp_path)
    assert (rb[:].exclude("index") == source[:].exclude("index")).all()
    torch.testing.assert_close(rb.sampler.priorities, source[:]["x"] + 0.5)
    assert (rb.sampler.alpha, rb.sampler.beta) == (0.7, 0.5)
    weights = [
        dict(zip(b["x"].tolist(), b["priority_weight"].tolist(), strict=True))
        for b in (rb.sample(5000), source.sample())
    ]
    assert {x: weights[0][x] for x in weights[1]} == pytest.approx(weights[1], rel=1e-5)
    assert rb.extend(rows(100, 103)).tolist() == source.extend(rows(100, 103)).tolist()
    assert torch.equal(rb["x"], source[:]["x"])


def test_a_larger_buffer_gets_the_rows_oldest_first_and_a_smaller_one_refuses(tmp_path):
    saved(tmp_path, 14)
    rb = prioritized(ours, 12)
    rb.loads(tmp_path)
    assert rb["x"].tolist() == list(range(4, 14))
    with pytest.raises(ValueError, match="holds only 5"):
        prioritized(ours, 5).loads(tmp_path)


def test_slices_of_loaded_rows_never_cross_the_cursor_or_an_end(tmp_path):
    saved(tmp_path, 14)
    rb = ours.TensorDictReplayBuffer(
        storage=ours.LazyTensorStorage(10), sampler=ours.SliceSampler(slice_len=3)
    )
    rb.loads(tmp_path)
    slices = rb.sample(600)["x"].view(-1, 3).unique(dim=0)
    assert slices.tolist() == [[x, x + 1, x + 2] for x in (4, 5, 6, 9, 10, 11)]


@pytest.mark.parametrize("steps", [3, 6])
def test_a_storage_of_environments_and_time_keeps_its_streams_and_priorities(tmp_path, steps):
    source = prioritized(theirs, 8, ndim=2)
    for time in range(0, steps, 3):
        step = torch.stack([rows(time, time + 3), rows(18 + time, 21 + time)])
        index = source.extend(step)
        source.update_priority(index, source.storage[index.unbind(-1)]["x"] + 1.0)
    source.dumps(tmp_path)
    rb = prioritized(ours, 8, ndim=2)
    rb.loads(tmp_path)
    assert sorted(rb["x"].tolist()) == sorted(source[:]["x"].flatten().tolist())
    torch.testing.assert_close(rb.sampler.priorities, rb["x"] + 1.0)
    rb = ours.TensorDictReplayBuffer(
        storage=ours.LazyTensorStorage(8, ndim=2), sampler=ours.SliceSampler(slice_len=3)
    )
    rb.loads(tmp_path)
    assert (rb.sample(60)["x"].view(-1, 3).diff() == 1).all()
    with pytest.raises(DamagedTableError, match="ndim=1"):
        prioritized(ours, 8).loads(tmp_path)


@tensorclass
class Step:
    x: torch.Tensor


X = torch.arange(3.0)


@pytest.mark.parametrize(
    ("batch", "expected"),
    [(X, X), ((X, {"k": -X}), (X, {"k": -X})), (Step(X, batch_size=[3]), TensorDict(x=X, batch_size=3))],
)
def test_other_kinds_of_row_load(tmp_path, batch, expected):
    source = theirs.ReplayBuffer(storage=theirs.LazyTensorStorage(5), batch_size=2)
    source.extend(batch)
    source.dumps(tmp_path)
    rb = ours.ReplayBuffer(storage=ours.LazyTensorStorage(5))
    rb.loads(tmp_path)
    assert rb.batch_size == 2
    assert type(rb[:]) is type(expected)
    torch.testing.assert_close(rb[:], expected)


def test_text_loads_into_a_heterogeneous_storage(tmp_path):
    source = theirs.ReplayBuffer(storage=theirs.LazyTensorStorage(5))
    source.extend(TensorDict(x=X, text=NonTensorStack("a", "b", "c"), batch_size=3))
    source.dumps(tmp_path)
    rb = ours.ReplayBuffer(storage=ours.LazyStackStorage(5))
    rb.loads(tmp_path)
    assert [rb[at]["text"] for at in range(3)] == ["a", "b", "c"]
    with pytest.raises(ValueError, match="LazyStackStorage"):
        ours.ReplayBuffer(storage=ours.LazyTensorStorage(5)).loads(tmp_path)


def edit(name, **changes):
    def apply(path):
        (path / name).write_text(json.dumps(json.loads((path / name).read_text()) | changes))

    return apply


DAMAGE = {
    "short file": lambda path: (path / "storage/x.memmap").write_bytes(b"123"),
    "missing file": lambda path: (path / "storage/next/done.memmap").unlink(),
    "not JSON": lambda path: (path / "storage/meta.json").write_text("{"),
    "NaN priorities": lambda path: (path / "sampler/sumtree.memmap").write_bytes(b"\xff" * 80),
    "length": edit("storage/storage_metadata.json", len=11),
    "cursor": edit("writer/metadata.json", cursor=-1),
    "beta": edit("sampler/sampler_metadata.json", _beta=-1),
    "dtype": edit("storage/meta.json", x={"shape": [10], "dtype": "torch.load"}),
    "outside": edit("storage/meta.json", **{"../sampler/sumtree": {"shape": [10], "dtype": "torch.float64"}}),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_checkpoint_changes_nothing(tmp_path, damage):
    saved(tmp_path, 14)
    DAMAGE[damage](tmp_path)
    rb = prioritized(ours, beta=0.9)
    rb.extend(rows(50, 53))
    with pytest.raises(DamagedTableError, match="Nothing was changed"):
        rb.loads(tmp_path)
    assert (rb["x"].tolist(), rb.sampler.beta) == ([50, 51, 52], 0.9)


class Touches:
    def __init__(self, file):
        self.file = file

    def __reduce__(self):
        return self.file.touch, ()


def test_no_pickle_in_the_directory_is_run(tmp_path):
    saved(tmp_path, 4)
    for name in ("prefetch.pkl", "transform.t", "storage/other.pickle"):
        (tmp_path / name).write_bytes(pickle.dumps(Touches(tmp_path / "ran")))
    rb = prioritized(ours)
    rb.loads(tmp_path)
    assert len(rb) == 4
    assert not (tmp_path / "ran").exists()
