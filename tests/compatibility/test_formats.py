"""Files written by earlier releases open whole."""

import gzip
import itertools
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from tensordict import LazyStackedTensorDict

import rlrs
from tests.compatibility.numpy_reader import Reader
from tests.compatibility.stored import CAPACITY, KINDS, WRITTEN, evicting, make, named_types, row

NUMBERS = range(WRITTEN - CAPACITY, WRITTEN)


def unpack(kind, name, directory):
    file = directory / "table.rlrs"
    file.write_bytes(gzip.decompress((Path(__file__).parent / "format-1" / f"{kind}-{name}.gz").read_bytes()))
    return file


def plain(value):
    if hasattr(value, "to_dict"):
        value = value.exclude("index").to_dict()
    if isinstance(value, dict):
        return {key: plain(each) for key, each in value.items()}
    return (
        (str(value.dtype).removeprefix("torch."), value.tolist())
        if isinstance(value, (torch.Tensor, np.ndarray))
        else value
    )


@pytest.mark.parametrize("name", ["table", "checkpoint", "state"])
@pytest.mark.parametrize("kind", KINDS)
def test_format_1_opens_whole(kind, name, tmp_path):
    file = unpack(kind, name, tmp_path)
    rb = rlrs.open(tmp_path) if name == "table" else make(kind, None)
    if name == "checkpoint":
        rb.loads(tmp_path)
    elif name == "state":
        rb.load_state_dict(torch.load(file))
    assert (type(rb), len(rb), rb.write_count) == (type(make(kind, None)), CAPACITY, WRITTEN)
    assert [plain(rb[n % CAPACITY]) for n in NUMBERS] == [plain(row(kind, n)) for n in NUMBERS]
    if kind == "prioritized":
        assert (rb.sampler.alpha, rb.sampler.beta) == (0.5, 0.25)
        assert rb.sampler.priorities.tolist() == [9, 10, 11, 4, 5, 6, 7, 8]
    if kind == "heterogeneous":
        assert rb[0]["grid"].names == ["time", None]
    if kind == "trajectory":
        batch = rb.sample(400)
        found = zip(batch["n"].tolist(), batch["next", "reward"].flatten().tolist(), strict=True)
        assert set(found) == {(4, 3.25), (5, 4), (6, 4.75), (7, 3.5), (8, 6.25), (9, 7)}
    assert rb.add(row(kind, WRITTEN)) == WRITTEN % CAPACITY


@pytest.mark.parametrize("how", ["state_dict", "pickle"])
def test_format_1_with_evicted_rows_goes_on_with_its_epoch(how, tmp_path):
    drawn, state, rb = pickle.loads(unpack("evicting", "pickle", tmp_path).read_bytes())
    if how == "state_dict":
        rb = evicting()
        rb.load_state_dict(state)
    assert rb[299] == 299
    assert sorted(itertools.chain(drawn, *rb)) == list(range(300 - 52, 300))


def spelled(value):
    """The types and values, all the way down."""
    if isinstance(value, LazyStackedTensorDict) or getattr(value, "is_nested", False):
        return type(value), [spelled(each) for each in value.unbind(0)]
    return type(value), repr(value.to_dict() if hasattr(value, "to_dict") else value)


def test_format_1_gives_back_every_named_type(tmp_path):
    unpack("types", "table", tmp_path)
    rb = rlrs.open(tmp_path)
    assert [spelled(rb[slot]) for slot in range(len(rb))] == [spelled(each) for each in named_types()]


@pytest.mark.parametrize("name", ["table", "checkpoint", "new"])
@pytest.mark.parametrize("kind", KINDS)
def test_numpy_alone_reads_a_table(kind, name, tmp_path):
    if name == "new":
        priorities = torch.arange(WRITTEN) + 1 if kind == "prioritized" else None
        make(kind, tmp_path).extend([row(kind, n) for n in range(WRITTEN)], priority=priorities)
    reader = Reader(tmp_path / "table.rlrs" if name == "new" else unpack(kind, name, tmp_path))
    for slot, number in zip(reader.slots(), NUMBERS, strict=True):
        expected = row(kind, number)
        if kind != "heterogeneous":
            expected = {
                key if isinstance(key, tuple) else (key,): each for key, each in expected.items(True, True)
            }
        assert plain(reader.row(slot)) == plain(expected)
        assert kind != "prioritized" or reader.priority(slot) == number + 1
