"""Files written by earlier releases open whole."""

import functools
import gzip
import itertools
import json
import pickle
import tarfile
from pathlib import Path

import numpy as np
import pytest
import torch
from tensordict import LazyStackedTensorDict, TensorDict

import rlrs
from tests.compatibility import stored_features
from tests.compatibility.numpy_reader import Reader
from tests.compatibility.stored import CAPACITY, KINDS, WRITTEN, evicting, make, named_types, row

NUMBERS = range(WRITTEN - CAPACITY, WRITTEN)


@pytest.fixture(params=[1, 2])
def unpack(request):
    return functools.partial(unpack_format, request.param)


def unpack_format(version, kind, name, directory):
    file = directory / "table.rlrs"
    stored = Path(__file__).with_name(f"format-{version}") / f"{kind}-{name}.gz"
    file.write_bytes(gzip.decompress(stored.read_bytes()))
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
def test_a_format_opens_whole(kind, name, tmp_path, unpack):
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
def test_a_format_with_evicted_rows_goes_on_with_its_epoch(how, tmp_path, unpack):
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


def test_a_format_gives_back_every_named_type(tmp_path, unpack):
    unpack("types", "table", tmp_path)
    rb = rlrs.open(tmp_path)
    assert [spelled(rb[slot]) for slot in range(len(rb))] == [spelled(each) for each in named_types()]


@pytest.mark.parametrize("name", ["table", "checkpoint", "new"])
@pytest.mark.parametrize("kind", KINDS)
def test_numpy_alone_reads_a_table(kind, name, tmp_path, unpack):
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


def test_format_1_takes_updates_and_links_and_stays_format_1(tmp_path):
    file = unpack_format(1, "fixed", "table", tmp_path)
    rb = rlrs.open(tmp_path, sampler=rlrs.data.SliceSampler(slice_len=4), batch_size=4)
    rb.set_at_("frame", 200, 4)
    batch = rb.sample(4)
    assert (batch["n"].tolist(), batch["frame"][:, 0, 0].tolist()) == ([4, 5, 6, 7], [200, 5, 6, 7])
    assert json.loads(rb.storage._table.verify())["faults"] == []
    assert file.read_bytes()[8] == 1


@pytest.fixture(scope="module")
def features(tmp_path_factory):
    folder = tmp_path_factory.mktemp("features")
    with tarfile.open(Path(__file__).with_name("format-2") / "features.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return folder


@pytest.mark.parametrize("name", ["table", "checkpoint"])
@pytest.mark.parametrize("kind", stored_features.OPTIONS)
def test_what_format_2_adds_opens_whole(kind, name, features):
    reader, rb = Reader(features / kind / name / "table.rlrs"), stored_features.make(kind, None)
    rb = rlrs.open(features / kind / name) if name == "table" else rb.loads(features / kind / name) or rb
    for slot in reader.slots():
        found = TensorDict(reader.row(slot))
        expected = stored_features.step(int(found["n"]))
        expected["frame"].fill_(7 if kind == "updated" else expected["frame"][0, 0])
        assert plain(found) == plain(expected) == plain(rb[slot])
    assert len(reader.slots()) == len(rb["n"]) > 6
    if kind in ("consuming", "queue", "grouped"):
        given = rb.sample(CAPACITY)["n"].tolist()
        wanted = [4, 6, 5, 7, 8, 10] if kind == "grouped" else list(range(4, WRITTEN))
        assert (sorted(given) if kind == "consuming" else given) == wanted
        # The table was copied while its writer had half a group, so that writer counts as killed.
        assert len(rb) == ((kind, name) == ("grouped", "checkpoint"))
    elif kind == "across":
        batch = rb.sample(CAPACITY)
        assert batch["n"][batch["is_init"].flatten()].tolist() == [3, 4, 8]
    elif kind == "positions":
        assert rb[:, :]["n"].tolist() == [[8, 2, 4, 6], [9, 3, 5, 7]]
    elif kind == "ranked":
        assert (rb.add(stored_features.step(2)), rb.add(stored_features.step(20))) == (None, 3)
    else:
        assert sorted(rb["n"].tolist()) == list(NUMBERS)
