"""Any row that tensordict can build, through any view or stack, comes back equal or is refused."""

import collections
import itertools
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tensordict import (
    MetaData,
    NonTensorData,
    NonTensorStack,
    TensorDict,
    TensorDictBase,
    UnbatchedTensor,
    is_tensorclass,
    lazy_stack,
    tensorclass,
)
from tensordict.utils import is_non_tensor

from rlrs.data import (
    LazyStackStorage,
    LazyTensorStorage,
    ListStorage,
    PrioritizedSampler,
    ReplayBuffer,
    SliceSampler,
    TensorDictReplayBuffer,
)
from tests.data.replay.rows import buffer, episode, numbered


@tensorclass
class Point:
    x: torch.Tensor
    label: str


def plain(value):
    """Nested lists and dicts of Python's values, found with tensordict's own indexing."""
    if is_non_tensor(value):
        if value.batch_dims:
            return [plain(value[at]) for at in range(len(value))]
        return plain(value.data)
    if isinstance(value, TensorDictBase) or is_tensorclass(value):
        if value.batch_dims:
            return [plain(value[at]) for at in range(value.batch_size[0])]
        if is_tensorclass(value):
            return {"x": plain(value.x), "label": plain(value.label)}
        return {key: plain(value.get(key)) for key in value.keys()}  # noqa: SIM118
    if isinstance(value, torch.Tensor):
        return str(value.dtype), list(value.shape), value.tolist()
    return value


# Each makes an entry of row `i`.
ENTRIES = {
    "float": lambda i: torch.tensor([i, 0.5]),
    "scalar": lambda i: torch.tensor(i),
    "bool": lambda i: torch.tensor([i % 2 == 0]),
    "bfloat16": lambda i: torch.full((2, 1), i, dtype=torch.bfloat16),
    "conjugate": lambda i: torch.tensor([i + 1j]).conj(),
    "no elements": lambda i: torch.zeros(0, 2),
    "ragged": lambda i: torch.arange(i + 1),
    "text": lambda i: f"row {i}",
    "same text": lambda i: "same",
    "list": lambda i: NonTensorData([i, "a"]),
    "none": lambda i: NonTensorData(None),
    "metadata": lambda i: MetaData("about"),
    "empty group": lambda i: TensorDict(),
    "group": lambda i: TensorDict(a=torch.tensor(i), text=f"inner {i}"),
    "agents": lambda i: TensorDict(
        a=torch.arange(2) + i, name=NonTensorStack(f"p{i}", f"q{i}"), batch_size=2
    ),
    "uneven agents": lambda i: lazy_stack([TensorDict(a=torch.ones(1) * i), TensorDict(b=torch.ones(2))]),
    "tensorclass": lambda i: Point(torch.tensor(i), f"point {i}"),
}
VIEWS = {
    "unsqueeze first": lambda td: td[None],
    "unsqueeze last": lambda td: td.unsqueeze(-1),
    "stack": lambda td: torch.stack([td, td], 1),
    "lazy stack first": lambda td: lazy_stack([td, td], 0),
    "lazy stack last": lambda td: lazy_stack([td, td], td.ndim),
    "cat": lambda td: torch.cat([td, td]),
    "transpose": lambda td: td.transpose(0, -1),
    "expand": lambda td: td.expand(2, *td.shape),
    "flatten": lambda td: td.reshape(-1),
    "every other": lambda td: td[::2],
    "chosen": lambda td: td[torch.tensor([len(td) - 1, 0])],
    "locked": lambda td: td.clone().lock_(),
    "consolidated": lambda td: td.consolidate(),
    "nested lazily": lambda td: TensorDict(inner=td, batch_size=td.shape),
}


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(
    entries=st.lists(st.sampled_from(list(ENTRIES)), min_size=1, max_size=3, unique=True),
    stack=st.sampled_from([TensorDict.maybe_dense_stack, lazy_stack]),
    extra=st.booleans(),
    views=st.lists(st.sampled_from(list(VIEWS)), max_size=2),
    storage=st.sampled_from([LazyTensorStorage, ListStorage, LazyStackStorage]),
    ndim=st.integers(1, 2),
)
def test_rows_come_back_equal_or_are_refused(entries, stack, extra, views, storage, ndim):
    rows = [TensorDict({name: ENTRIES[name](i) for name in entries}) for i in range(3)]
    if extra:
        rows[1]["only here"] = torch.ones(1)
    try:
        batch = stack(rows)
        for view in views:
            batch = VIEWS[view](batch)
        expected = plain(batch)
    except Exception:  # tensordict cannot build this one.
        return
    ndim = min(ndim, batch.ndim)
    expected = expected if ndim == 1 else list(itertools.chain(*expected))
    rb = ReplayBuffer(storage=storage(64, ndim=ndim))
    try:
        rb.extend(batch)
    except ValueError:
        assert (storage, len(rb)) == (LazyTensorStorage, 0)
        return
    assert [plain(rb[at]) for at in range(len(rb))] == expected
    assert [plain(row) for row in pickle.loads(pickle.dumps(rb))[:]] == expected


@pytest.mark.parametrize("view", ["unsqueeze first", "stack"])
def test_strings_of_a_batch_with_two_dimensions(view):
    batch = VIEWS[view](TensorDict(text=NonTensorStack("a", "b"), batch_size=2))
    rb = TensorDictReplayBuffer(storage=LazyStackStorage(10))
    rb.extend(batch)
    assert [list(rb[at]["text"]) for at in range(len(rb))] == [list(row) for row in batch["text"]]


@pytest.mark.parametrize("storage", [LazyTensorStorage, ListStorage])
def test_a_tensor_that_has_no_batch_is_not_split_into_rows(storage):
    batch = TensorDict(x=torch.zeros(3), shared=UnbatchedTensor(torch.arange(3)), batch_size=3)
    with pytest.raises(ValueError, match="UnbatchedTensor"):
        ReplayBuffer(storage=storage(10)).extend(batch)


Pair = collections.namedtuple("Pair", "tokens nothing")


@pytest.mark.parametrize("lengths", [(4, 4), (2, 2), (3, 5)])
@pytest.mark.parametrize(
    ("make", "read"),
    [
        (lambda rows: {"tokens": rows}, lambda row: row["tokens"]),
        (lambda rows: {"next": {"tokens": rows}, "reward": torch.ones(2)}, lambda row: row["next"]["tokens"]),
        (lambda rows: (rows, rows), lambda row: row[1]),
        (lambda rows: Pair(rows, None), lambda row: row.tokens),
    ],
)
def test_a_list_in_a_batch_is_rows_whatever_their_lengths(lengths, make, read):
    rows, rb = (
        [torch.arange(n) + 10 * i for i, n in enumerate(lengths)],
        ReplayBuffer(storage=ListStorage(10)),
    )
    rb.extend(make(rows))
    assert [read(rb[at]).tolist() for at in range(len(rb))] == [row.tolist() for row in rows]
    rb[:] = make(rows[::-1])
    assert read(rb[0]).tolist() == rows[1].tolist()


def test_a_list_that_cannot_be_rows_is_a_part_of_each():
    rb = ReplayBuffer(storage=ListStorage(10))
    rb.extend({"cameras": [torch.arange(3), torch.arange(3) + 10], "reward": torch.zeros(3)})
    assert (len(rb), rb[2]["cameras"]) == (3, [2, 12])


@pytest.mark.parametrize("output", ["torch", "numpy"])
@pytest.mark.parametrize("width", [1, 200])
def test_rows_that_are_views_of_the_table_are_read_before_they_are_written(width, output):
    rb = ReplayBuffer(storage=LazyTensorStorage(8), output=output)
    rb.extend(torch.arange(8.0)[:, None].repeat(1, width))
    rb[1:] = rb.storage.view()[:-1]
    assert rb[:][:, -1].tolist() == [0, 0, 1, 2, 3, 4, 5, 6]
    rb.add(rb[7])
    rb.extend(rb.storage.view()[:7])
    assert rb[:][:, -1].tolist() == [6, 6, 0, 1, 2, 3, 4, 5]


def test_out_may_not_be_a_view_of_a_table():
    rb = ReplayBuffer(storage=LazyTensorStorage(8))
    rb.extend(rows := torch.rand(8, 200))
    with pytest.raises(ValueError, match="view of a table"):
        rb.sample(8, out=rb.storage.view())
    assert torch.equal(rb[:], rows)


@pytest.mark.parametrize("sampler", [None, lambda: SliceSampler(slice_len=2, span=[False, False])])
def test_the_entries_of_out_may_not_share_memory(sampler):
    rb = buffer(sampler=sampler, batch_size=4)
    rb.extend(episode(1, 0, 8))
    out = rb.sample()
    out["next", "obs"] = out["obs"]
    with pytest.raises(ValueError, match="share memory"):
        rb.sample(out=out)


def test_n_step_sums_every_reward():
    rows = episode(1, 0, 6)
    rows["next", "agents"] = TensorDict(
        reward=torch.ones(6, 2, 1), goal={"reward": torch.ones(6, 2)}, batch_size=[6, 2]
    )
    rb = buffer(n_step=3, gamma=1.0)
    rb.extend(rows)
    after = rb.sample(5)["next"]
    assert all(
        (after[key] == 3).all() for key in ("reward", ("agents", "reward"), ("agents", "goal", "reward"))
    )


def test_a_checkpoint_of_values_stored_once_loads_beside_another_order_of_keys():
    def rows(*keys):
        values = {"a": torch.arange(4.0), "b": torch.arange(4.0) + 10}
        return TensorDict(
            {key: values[key] for key in keys} | {"next": {key: values[key] + 1 for key in keys}}, 4
        )

    saved, loaded = buffer(store_once=["a", "b"]), buffer(store_once=["a", "b"])
    saved.extend(rows("a", "b"))
    loaded.extend(rows("b", "a"))
    loaded.load_state_dict(saved.state_dict())
    assert (loaded[:].exclude("index") == rows("a", "b")).all()


def test_a_range_of_indices_and_numpy_priorities_mean_what_lists_do():
    rb = ReplayBuffer(storage=LazyTensorStorage(4), sampler=PrioritizedSampler(4, 1, 1))
    rb.extend(numbered(0, 4))
    rb.sampler.update_priority(range(3, 0, -2), np.array([5.0, 7.0]))
    assert rb.sampler.priorities.tolist() == [1, 7, 1, 5]
