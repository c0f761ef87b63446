import collections
import dataclasses
import json
import math
import random

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp
from tensordict import LazyStackedTensorDict, NonTensorStack, TensorDict, lazy_stack

import rlrs
from rlrs.data import (
    LazyStackStorage,
    ListStorage,
    PrioritizedSampler,
    ReplayBuffer,
    SamplerWithoutReplacement,
    TensorDictReplayBuffer,
)
from tests.data.replay.rows import FORK, Child, in_child, numbered


@dataclasses.dataclass
class Custom:
    value: int


def in_order(rows, storage=ListStorage, cls=ReplayBuffer, **kwargs):
    rb = cls(storage=storage(100), sampler=SamplerWithoutReplacement(shuffle=False), batch_size=100, **kwargs)
    rb.extend(rows)
    return rb


def summary(rb):
    return json.loads(rb.storage._table.summary())


def canonical(value):
    """Equal only for values of the same types and bits."""
    if isinstance(value, torch.Tensor):
        return "tensor", canonical(value.numpy())
    if isinstance(value, (np.ndarray, np.generic)):
        return type(value).__name__, value.dtype.name, value.shape, value.tobytes()
    if isinstance(value, (list, tuple)):
        return type(value).__name__, [canonical(item) for item in value]
    if isinstance(value, dict):
        return type(value).__name__, [canonical(item) for item in value.items()]
    return type(value).__name__, sorted(value) if isinstance(value, (set, frozenset)) else repr(value)


ARRAYS = hnp.arrays(st.sampled_from(list("?Bhiqefd")), hnp.array_shapes(min_dims=0, min_side=0, max_side=3))
TEXT = st.text(st.characters(), max_size=8)
LEAVES = st.one_of(
    ARRAYS,
    ARRAYS.map(lambda array: torch.from_numpy(array.copy())),
    hnp.from_dtype(np.dtype("f4")),
    st.lists(st.text("abc", max_size=3), max_size=3).map(np.array),
    TEXT,
    st.binary(),
    st.integers(),
    st.floats(),
    st.complex_numbers(),
    st.booleans(),
    st.none(),
    st.frozensets(st.integers(), max_size=3),
)
KEYS = st.one_of(TEXT, st.integers(), st.none(), st.tuples(st.integers()))
ROWS = st.recursive(
    LEAVES,
    lambda inner: (
        st.lists(inner, max_size=3) | st.tuples(inner, inner) | st.dictionaries(KEYS, inner, max_size=3)
    ),
    max_leaves=8,
)


def test_any_nested_row_survives_a_second_process():
    there, back, (ours, theirs) = ReplayBuffer(storage=ListStorage(7)), ReplayBuffer(), FORK.Pipe()

    def echo():
        while True:
            theirs.send(back.add(there[theirs.recv()]))

    @settings(max_examples=300, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck))
    @given(ROWS)
    def round_trip(row):
        ours.send(there.add(row))
        assert ours.poll(60)
        assert canonical(back[ours.recv()]) == canonical(row)

    child = Child(echo)
    try:
        round_trip()
    finally:
        child.kill()
    assert not summary(there)["pickles"]


def test_rows_that_agree_are_dense_and_others_a_lazy_stack():
    rows = list(numbered(0, 3, text="same").unbind(0))
    dense = in_order(rows, cls=TensorDictReplayBuffer).sample()
    assert (type(dense), dense["x"].tolist(), dense["index"].tolist()) == (TensorDict, [0, 1, 2], [0, 1, 2])
    assert dense.get("text").tolist() == ["same"] * 3
    assert type(in_order(rows, LazyStackStorage).sample()) is LazyStackedTensorDict
    lazy = in_order([*rows, TensorDict({"z": torch.ones(2)})], cls=TensorDictReplayBuffer).sample()
    assert (type(lazy), lazy[3]["z"].tolist(), lazy["index"].tolist()) == (
        LazyStackedTensorDict,
        [1, 1],
        [0, 1, 2, 3],
    )


def test_key_order_does_not_stop_rows_from_stacking():
    batch = in_order(
        [{"a": torch.tensor(1), "b": torch.tensor(2)}, {"b": torch.tensor(4), "a": torch.tensor(3)}]
    ).sample()
    assert (batch["a"].tolist(), batch["b"].tolist()) == ([1, 3], [2, 4])


@pytest.mark.parametrize(
    "rows", [["a", "b"], [1, 2], [None, None], [{"a": 1}, {"a": 2}], [[1], [1, 2]], [{}, 1]]
)
def test_rows_that_cannot_stack_come_as_a_list(rows):
    assert in_order(rows).sample() == rows


def test_a_collate_fn_receives_a_list():
    assert in_order(torch.arange(3), collate_fn=lambda rows: (type(rows), len(rows))).sample() == (list, 3)


def test_extend_takes_lazy_stacks_batches_and_jagged_tensors():
    pieces = [torch.arange(2), torch.arange(5)]
    jagged = torch.nested.nested_tensor(pieces, layout=torch.jagged)
    for batch in (
        lazy_stack([TensorDict({"t": t}) for t in pieces]),
        TensorDict({"t": jagged}, [2]),
        {"t": jagged},
    ):
        assert [t.tolist() for t in in_order(batch)["t"]] == [[0, 1], list(range(5))]
    assert in_order(jagged)[1].tolist() == list(range(5))
    texts = lazy_stack([TensorDict({"text": text, "n": 1}) for text in ("a", "bc")]).contiguous()
    assert in_order(texts)["text"] == ["a", "bc"]


def test_a_row_may_hold_a_lazy_stack_and_named_types():
    agents = lazy_stack([TensorDict({"obs": torch.ones(n)}) for n in (1, 2)])
    rb = in_order([TensorDict({"agents": agents}), collections.OrderedDict(a=1), torch.Size([2])])
    assert rb[0]["agents"][1]["obs"].tolist() == [1, 1]
    assert [type(rb[1]), type(rb[2])] == [collections.OrderedDict, torch.Size]


TOKENS = [
    TensorDict({"tokens": torch.tensor([1, 2, 3]), "reward": torch.tensor([1.0]), "text": "one"}),
    TensorDict(
        {"tokens": torch.tensor([4]), "reward": torch.tensor([2.0]), "text": "two", "extra": torch.tensor(5)}
    ),
]


@pytest.mark.parametrize(("side", "short"), [("right", [4, -1, -1]), ("left", [-1, -1, 4])])
def test_padding(side, short):
    batch = in_order(TOKENS, LazyStackStorage).sample(layout="padded", padding_value=-1, padding_side=side)
    assert batch["tokens"].tolist() == [[1, 2, 3], short]
    assert torch.equal(batch["masks", "tokens"], batch["tokens"] > 0)
    assert (batch["extra"].tolist(), batch["masks", "extra"].tolist()) == ([-1, 5], [False, True])
    assert (batch["reward"].tolist(), batch.get("text").tolist()) == ([[1], [2]], ["one", "two"])


def test_padding_in_several_dimensions_matches_torch():
    rows = [torch.rand(*shape, 2) + 1 for shape in [(1, 3), (4, 2), (0, 1), (2, 0)]]
    batch, mask = in_order(rows).sample(layout="padded")
    expected = [
        torch.nn.functional.pad(row, (0, 0, 0, 3 - row.shape[1], 0, 4 - row.shape[0])) for row in rows
    ]
    assert torch.equal(batch, torch.stack(expected))
    assert torch.equal(mask, batch[..., 0] > 0)


def test_jagged():
    batch = in_order([row.exclude("extra") for row in TOKENS], cls=TensorDictReplayBuffer).sample(
        layout="jagged"
    )
    assert (batch["tokens"].values().tolist(), batch["tokens"].offsets().tolist()) == (
        [1, 2, 3, 4],
        [0, 3, 4],
    )
    assert (batch["reward"].tolist(), batch["index"].tolist()) == ([[1], [2]], [0, 1])


@pytest.mark.parametrize(
    ("second", "options", "words"),
    [
        (torch.zeros(2, 2), {"layout": "padded"}, '"a".*shape'),
        (torch.zeros(2), {"layout": "jagged"}, '"a".*float32'),
        (torch.zeros(2, dtype=torch.uint8), {"layout": "padded", "padding_value": -1}, "with -1"),
        (torch.zeros(2), {"layout": "ragged"}, "layout"),
    ],
)
def test_rows_that_cannot_be_collated_say_why(second, options, words):
    with pytest.raises(ValueError, match=words):
        in_order([{"a": torch.zeros(1, dtype=torch.uint8)}, {"a": second}]).sample(**options)


def test_pickled_objects_need_permission_to_be_opened(tmp_path):
    rb = ReplayBuffer(storage=ListStorage(4, scratch_dir=tmp_path / "table"))
    early = rlrs.open(tmp_path / "table")
    rb.add({"object": Custom(3)})
    rb.dumps(tmp_path / "saved")
    for attempt in (
        lambda: rlrs.open(tmp_path / "table"),
        lambda: rb.loads(tmp_path / "saved"),
        lambda: early[0],
    ):
        with pytest.raises(ValueError, match="allow_pickle=True"):
            attempt()
    early.loads(tmp_path / "saved", allow_pickle=True)
    assert early[0] == rlrs.open(tmp_path / "table", allow_pickle=True)[0] == {"object": Custom(3)}


def nested(depth):
    row = 0
    for _ in range(depth):
        row = [row]
    return row


def test_limits_are_refused_quickly():
    rb, loop, wide = ReplayBuffer(), {}, [0, 0]
    loop["self"] = loop
    for _ in range(40):
        wide = [wide, wide]
    for row, words in [
        (loop, "contains itself"),
        (nested(65), "64 deep"),
        (wide, "entries"),
        ({"k" * 70_000: 1}, "key"),
    ]:
        with pytest.raises(ValueError, match=words):
            rb.add(row)
    with pytest.raises(ValueError, match="over the limit"):
        rb.add(torch.empty(2**31 + 1, dtype=torch.uint8))
    assert (rb[rb.add(nested(64))], len(rb)) == (nested(64), 1)


def test_max_bytes_evicts_the_oldest_rows():
    rb = ReplayBuffer(storage=ListStorage(50, max_bytes=10_000), sampler=PrioritizedSampler(50, 1.0, 1.0))
    for number in range(120):
        rb.add(bytes([number]) * 1000, priority=200.0 - number)
    assert len(rb) == 9
    assert {row[0] for row in rb.sample(500)} == set(range(111, 120))
    assert rb.sampler.default_priority == 89
    with pytest.raises(ValueError, match="max_bytes=10000"):
        rb.add(bytes(10_001))
    rb[119 % 50] = bytes(5000)
    assert (len(rb), summary(rb)["row_bytes"] <= 10_000) == (5, True)


def test_an_epoch_covers_what_eviction_left():
    rb = ReplayBuffer(storage=ListStorage(max_bytes=1000), sampler=SamplerWithoutReplacement(), batch_size=4)
    rb.extend([bytes([number]) * 80 for number in range(200)])
    assert sorted(row[0] for batch in rb for row in batch) == list(range(190, 200))


def test_replacing_rows_gives_their_space_back():
    rb = ReplayBuffer(storage=ListStorage(4))
    rb.extend([b"kept"] * 4)
    for size in range(500):
        rb[2] = bytes(100_000 + size)
    assert (rb[:], summary(rb)["arena_bytes"] < 1 << 20) == (
        [b"kept", b"kept", bytes(100_499), b"kept"],
        True,
    )


@pytest.mark.parametrize("writers", [1, 40])
def test_memory_stays_near_the_live_bytes_after_twenty_laps(writers):
    rb, data = ReplayBuffer(storage=ListStorage(1000)), np.zeros(10**6, np.uint8)

    def write(seed):
        chance = random.Random(seed)
        for _ in range(20_000 // writers):
            rb.add(data[: int(math.exp(chance.uniform(math.log(10), math.log(10**6))))])

    for seed in range(writers):
        in_child(write, seed)
    found = summary(rb)
    assert found["allocated_bytes"] <= 1.5 * found["row_bytes"]


def test_short_lived_writers_share_a_segment():
    rb = ReplayBuffer()
    for number in range(20):
        in_child(rb.add, number)
    assert (rb[:], summary(rb)["arena_bytes"]) == (list(range(20)), 1 << 16)


def test_a_padded_batch_has_only_the_batch_size():
    batch = in_order([TensorDict({"o": torch.zeros(3, 2, 5)}, [3, 2])] * 2).sample(layout="padded")
    assert (batch.batch_size, batch["masks", "o"].shape) == ((2,), (2, 3))


def test_a_list_that_is_one_value_is_not_split():
    row = TensorDict({"o": torch.zeros(2)}, [2]).set_non_tensor("whole", ["a", "b"])
    row["each"] = NonTensorStack("a", "b")
    rb = in_order([row])
    for step in (rb.sample()[0, 1], rb[0][1]):
        assert (step["whole"], step["each"]) == (["a", "b"], "b")


def test_extend_takes_a_range_and_a_dict_of_lists():
    assert in_order(range(3))[:] == [0, 1, 2]
    assert in_order({"t": [torch.ones(1), torch.ones(2)], "s": ["a", "b"]})["s"] == ["a", "b"]
    with pytest.raises(ValueError, match="list of rows"):
        in_order(None)


@pytest.mark.parametrize("storage", [ListStorage, LazyStackStorage])
def test_rows_that_name_their_dimensions_differently_keep_their_own_names(storage):
    rb = TensorDictReplayBuffer(storage=storage(4), sampler=SamplerWithoutReplacement(shuffle=False))
    rb.extend([TensorDict({"x": torch.ones(2)}, [2], names=[name]) for name in ("time", "agent", None)])
    assert [rb[slot].names for slot in range(3)] == [["time"], ["agent"], [None]]
    batch = rb.sample(3)
    assert (batch["x"].sum(), batch["index"][:, 0].tolist()) == (6, [0, 1, 2])
    assert rb.sample(1, layout="padded").names == [None]
