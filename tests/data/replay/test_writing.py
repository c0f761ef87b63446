import collections
import copy
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tensordict import TensorDict, lazy_stack, tensorclass

from rlrs.data import (
    LazyMemmapStorage,
    LazyStackStorage,
    LazyTensorStorage,
    ListStorage,
    NothingToSampleError,
    ReplayBuffer,
    TensorDictReplayBuffer,
    TensorStorage,
)
from rlrs.data.replay_buffers import _objects
from tests.data.replay.rows import buffer, numbered, prioritized

Step = collections.namedtuple("Step", "obs reward")


@tensorclass
class Sample:
    image: torch.Tensor
    label: torch.Tensor
    note: torch.Tensor = None


def plain(capacity=10, **kwargs):
    return ReplayBuffer(storage=LazyTensorStorage(capacity), **kwargs)


@pytest.fixture(params=["dlpack", "numpy"])
def either_bridge(request, monkeypatch):
    """Also runs a test as it would with a torch that lacks DLPack's C interface."""
    if request.param == "numpy":
        monkeypatch.setattr(_objects, "CODEC", _objects._core.Codec(_objects, None))


@pytest.mark.parametrize(
    ("first", "second", "words"),
    [
        (torch.tensor(1), 0.7, '"a".*float64 0.7.*int64'),
        (torch.tensor(1), torch.tensor(0.5), '"a".*float32 0.5.*int64'),
        (torch.tensor(1, dtype=torch.uint8), 300, '"a".*int64 300.*uint8'),
        (torch.tensor(1, dtype=torch.uint8), -1, "uint8"),
        (torch.tensor(True), 2, "bool"),
        (torch.tensor(1.0), 2**24 + 1, "float32"),
        (torch.tensor(1.0), 1e300, "float32"),
        (torch.tensor(1.0).half(), torch.tensor(0.1), "float16"),
        (torch.tensor(1), float("nan"), "int64"),
        (torch.tensor(1.0), torch.tensor(1j), "complex64"),
        (
            torch.zeros(3),
            torch.zeros(1),
            r'"a": got shape \[1\], but this storage holds \[3\].*LazyStackStorage',
        ),
        (torch.zeros(3), "text", "ListStorage"),
    ],
)
def test_a_value_that_does_not_fit_is_refused(first, second, words):
    rb = plain()
    rb.add({"a": first})
    with pytest.raises(ValueError, match=words):
        rb.add({"a": second})
    assert (len(rb), rb.write_count) == (1, 1)


def test_casts_that_keep_the_value_pass():
    rb = plain()
    for value in [torch.tensor(2.0), torch.tensor(0.5, dtype=torch.float64), 1, True, np.float64(0.1), 0.25]:
        rb.add({"a": value})
    assert torch.equal(rb["a"], torch.tensor([2, 0.5, 1, 1, 0.1, 0.25]))


@pytest.mark.parametrize(("row", "key"), [({"a": 1, "b": 2, "c": 3}, '"c"'), ({"a": 1}, '"b"')])
def test_an_extra_or_missing_key_is_refused(row, key):
    rb = plain()
    rb.add({"a": 1, "b": 2})
    with pytest.raises(ValueError, match=key):
        rb.add(row)


def test_a_refused_extend_changes_nothing():
    rb = buffer()
    rb.extend(numbered(0, 8))
    before = rb[:]
    for bad in [numbered(8, 12, z=torch.zeros(4)), [*numbered(8, 11).unbind(0), TensorDict({"x": 1})]]:
        with pytest.raises(ValueError, match="Nothing was written"):
            rb.extend(bad)
    assert (len(rb), rb.write_count) == (8, 8)
    assert (rb[:] == before).all()


def test_a_refused_first_write_fixes_no_fields():
    rb = prioritized()
    with pytest.raises(ValueError, match="priority"):
        rb.extend(numbered(0, 2), priority=-1.0)
    with pytest.raises(ValueError, match="shape"):
        rb.extend([TensorDict({"a": torch.zeros(1)}), TensorDict({"a": torch.zeros(2)})])
    rb.add(TensorDict({"other": 1}))
    assert len(rb) == 1


def test_a_batch_larger_than_the_table_leaves_its_last_rows():
    rb = buffer()
    assert rb.extend(numbered(0, 25)).tolist() == [i % 10 for i in range(25)]
    assert sorted(rb["x"].tolist()) == list(range(15, 25))
    assert (len(rb), rb.write_count) == (10, 25)


@pytest.mark.parametrize("empty", [[], numbered(0, 0), torch.zeros(0, 3)])
def test_an_empty_batch_does_nothing(empty):
    rb = buffer()
    assert len(rb.extend(empty)) == 0
    rb.add(TensorDict({"other": 1}))
    assert (len(rb), rb.write_count) == (1, 1)


def test_a_sampled_batch_can_be_written_back():
    rb = prioritized(batch_size=4)
    rb.extend(numbered(0, 4))
    batch = rb.sample().set("td_error", torch.ones(4))
    rb.extend(batch)
    assert torch.equal(rb[4:]["x"], batch["x"])
    assert set(rb.storage[:].keys()) == {"x", "next"}


GRID = torch.arange(6.0).reshape(2, 3)
READ_ONLY = GRID.numpy().copy()
READ_ONLY.flags.writeable = False


@pytest.mark.usefixtures("either_bridge")
@pytest.mark.parametrize(
    "value",
    [
        GRID.T.contiguous().T,
        torch.stack([GRID, -GRID], -1)[..., 0],
        torch.arange(3.0).expand(2, 3),
        GRID.numpy().astype(">f4"),
        np.asfortranarray(GRID.numpy()),
        GRID.flip(1).numpy()[:, ::-1],
        READ_ONLY,
        GRID.clone().requires_grad_() * 1,
        torch.nn.Parameter(GRID.clone()),
        GRID.to_sparse(),
        (GRID * 1j).conj(),
        torch.tensor([1j]).conj().imag,
    ],
)
def test_any_memory_layout_stores_its_values(value):
    rb = plain()
    rb.extend(value)
    expected = value.detach().to_dense() if isinstance(value, torch.Tensor) else torch.tensor(value.tolist())
    assert torch.equal(rb[:], expected)


def test_key_order_does_not_matter():
    rb = plain()
    rb.add({"a": 1, "b": {"c": 2, "d": 3}})
    rb.add({"b": {"d": 6, "c": 5}, "a": 4})
    assert [rb["a"].tolist(), rb["b", "c"].tolist(), rb["b", "d"].tolist()] == [[1, 4], [2, 5], [3, 6]]


def test_strings_in_a_directory_point_to_the_heterogeneous_storages(tmp_path):
    rb = TensorDictReplayBuffer(storage=LazyMemmapStorage(4, scratch_dir=tmp_path))
    with pytest.raises(ValueError, match=r'"text".*ListStorage'):
        rb.extend(TensorDict({"a": torch.zeros(2), "text": "hello"}, [2]))


def test_an_empty_buffer_says_so_or_waits():
    rb = buffer(batch_size=2)
    with pytest.raises(NothingToSampleError, match="empty"):
        rb.sample()
    with pytest.raises(TimeoutError):
        rb.sample(wait=True, timeout=0.01)


@pytest.mark.usefixtures("either_bridge")
@pytest.mark.filterwarnings("ignore:ComplexHalf")
@pytest.mark.parametrize(
    "name",
    [
        "bool",
        "uint8",
        "uint16",
        "uint32",
        "uint64",
        "int8",
        "int16",
        "int32",
        "int64",
        "float16",
        "bfloat16",
        "float32",
        "float64",
        "complex32",
        "complex64",
        "complex128",
        "float8_e4m3fn",
        "float8_e5m2",
    ],
)
def test_every_torch_type_is_stored(name):
    value = torch.tensor([[0.0, 1], [1, 0], [1, 1]]).to(getattr(torch, name))
    rb = plain()
    rb.extend({"a": value, "flag": torch.ones(3, dtype=torch.bool), "nothing": torch.zeros(3, 0)})
    for found in (rb["a"], rb.storage.view("a")):
        assert found.dtype == value.dtype
        assert torch.equal(found.contiguous().view(torch.uint8), value.view(torch.uint8))
    assert rb["nothing"].shape == (3, 0)


@pytest.mark.parametrize("code", "?bBhHiIlLqQefdgFDG")
def test_every_numpy_type_is_stored(code):
    value = np.array([[0, 1], [1, 0]]).astype(code)
    rb = plain(output="numpy")
    rb.extend(value)
    for found in (rb[:], rb.storage.view()):
        assert found.dtype == value.dtype
        np.testing.assert_array_equal(found, value)


def test_rows_come_back_in_their_structure():
    rb = plain(batch_size=5)
    rb.extend(
        (torch.zeros(3, 2), {"a": [np.ones(3), torch.ones(3)], 7: None}, Step(torch.ones(3), torch.ones(3)))
    )
    first, second, third = rb.sample()
    assert (first.shape, type(second["a"]), second[7], type(third)) == ((5, 2), list, None, Step)
    assert second["a"][0].dtype == torch.float64


def test_a_tensorclass_comes_back_as_itself():
    rb = plain(batch_size=5)
    rb.extend(Sample(image=torch.ones(3, 2), label=torch.arange(3), batch_size=[3]))
    batch = rb.sample()
    assert (type(batch), batch.batch_size, batch.image.shape, batch.note) == (Sample, (5,), (5, 2), None)
    assert rb[1].label == 1


def test_nested_batch_sizes_are_kept():
    rb = buffer()
    rb.extend(TensorDict({"agents": TensorDict({"obs": torch.zeros(4, 3, 2)}, [4, 3])}, [4]))
    assert rb.sample(5)["agents"].batch_size == (5, 3)


def test_rows_with_a_time_dimension_get_their_priorities():
    rb = prioritized(batch_size=2)
    rb.extend(TensorDict({"obs": torch.zeros(1, 3, 2)}, [1, 3]))
    batch = rb.sample()
    assert batch["index"].shape == batch.batch_size == (2, 3)
    rb.update_tensordict_priority(batch.set("td_error", torch.tensor([[1.0, 5, 2], [1, 5, 2]])))
    assert rb.sampler.priorities.tolist() == [5]


def test_batches_are_copies_and_views_are_not():
    rb = buffer(4)
    rb.extend(numbered(0, 4))
    batch, view = rb[:], rb.storage.view(("next", "y"))
    rb.extend(numbered(4, 8))
    del rb
    assert batch["x"].tolist() == [0, 1, 2, 3]
    assert view[:, 0].tolist() == [4, 5, 6, 7]


def test_indexing():
    rb = buffer()
    rb.extend(numbered(0, 6))
    assert (rb[-1]["x"], rb[2].batch_size) == (5, ())
    assert rb[1:5:2]["x"].tolist() == rb[[1, 3]]["x"].tolist() == [1, 3]
    assert rb[torch.arange(6) > 3]["x"].tolist() == [4, 5]
    assert rb[torch.tensor([[0, 1], [2, 3]])]["next", "y"].shape == (2, 2, 3)
    for bad in (6, -7, 10**12, 0.5, (0, 1)):
        with pytest.raises(IndexError):
            rb[bad]
    with pytest.raises(KeyError, match="absent"):
        rb["absent"]


def test_a_replaced_row_keeps_its_generation_and_priority():
    rb = prioritized(3)
    rb.extend(numbered(0, 3), priority=[1.0, 2.0, 3.0])
    rb[1] = numbered(7, 8)[0]
    rb[[0, 2]] = numbered(8, 10)
    assert (rb["x"].tolist(), rb.sampler.priorities.tolist(), rb.write_count) == ([8, 7, 9], [1, 2, 3], 3)
    assert rb.sample(20)["index_generation"].max() == 0
    with pytest.raises(ValueError, match="2 rows for 1"):
        rb[[0]] = numbered(0, 2)


def test_a_tensor_storage_starts_with_a_copy():
    rows = numbered(0, 5)
    rb = TensorDictReplayBuffer(storage=TensorStorage(rows))
    rows["x"].zero_()
    assert (len(rb), rb["x"].tolist()) == (5, [0, 1, 2, 3, 4])


def test_two_leading_dimensions_are_flat_rows():
    rb = TensorDictReplayBuffer(storage=LazyTensorStorage(20, ndim=2))
    assert rb.extend(numbered(0, 6).reshape(2, 3)).tolist() == list(range(6))
    rb.add(numbered(6, 8))
    assert rb["x"].tolist() == list(range(8))


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda rb: pickle.loads(pickle.dumps(rb))])
def test_pickling_outside_a_process_start_copies(clone):
    rb = prioritized()
    rb.extend(numbered(0, 3), priority=[1.0, 2.0, 3.0])
    other = clone(rb)
    other.extend(numbered(3, 5))
    other.sampler.alpha = 0.5
    assert (len(rb), rb.sampler.alpha, other.storage.max_size) == (3, 1.0, 10)
    assert other.sampler.priorities.tolist() == [1, 2, 3, 3, 3]


def test_an_argument_that_is_not_implemented_names_itself():
    with pytest.raises(NotImplementedError, match="sample_unit"):
        ReplayBuffer(sample_unit="slice")


def test_batches_go_to_the_storages_device():
    rb = TensorDictReplayBuffer(storage=LazyTensorStorage(8, device="meta"))
    rb.extend(numbered(0, 8))
    assert rb.sample(2)["next", "y"].is_meta


OPERATIONS = st.one_of(
    st.tuples(st.just("extend"), st.integers(0, 30)),
    st.tuples(st.sampled_from(["add", "set", "sample", "empty", "checkpoint"]), st.integers(0, 30)),
)


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.integers(1, 20), st.lists(OPERATIONS, max_size=25))
def test_a_buffer_behaves_like_a_list(capacity, operations):
    rb, model, cursor, count = prioritized(capacity), [], 0, 0
    for name, number in operations:
        if name in ("add", "extend"):
            size = 1 if name == "add" else number
            rb.add(numbered(count, count + 1)[0]) if name == "add" else rb.extend(
                numbered(count, count + size)
            )
            for value in range(count, count + size):
                model[cursor : cursor + 1] = [value]
                cursor = (cursor + 1) % capacity
            count += size
        elif name == "set" and model:
            rb[number % len(model)] = numbered(-number, 1 - number)[0]
            model[number % len(model)] = -number
        elif name == "sample" and model:
            batch = rb.sample(number + 1)
            assert batch["x"].tolist() == [model[slot] for slot in batch["index"]]
        elif name == "empty":
            rb.empty()
            model, cursor = [], 0
        elif name == "checkpoint":
            state, rb = rb.state_dict(), rb if number % 2 else prioritized(capacity)
            rb.load_state_dict(state)
        assert len(rb) == len(model)
        assert not model or rb["x"].tolist() == model


def test_a_key_is_read_through_the_transform():
    rb = buffer(transform=lambda rows: rows.set("twice", 2 * rows["x"]))
    rb.extend(numbered(5, 7))
    assert (rb["twice"].tolist(), rb["index"].tolist()) == ([10, 12], [0, 1])


def test_a_storage_can_be_filled_by_index():
    storage = LazyTensorStorage(6)
    storage.set(range(3), numbered(0, 3))
    storage[3] = numbered(3, 4)[0]
    storage[4:] = numbered(4, 6)
    assert storage["x"].tolist() == list(range(6))
    with pytest.raises(IndexError):
        LazyTensorStorage(6)[2] = numbered(0, 1)[0]


@pytest.mark.parametrize(
    ("blank", "words"), [(None, "None"), ({}, "an empty container"), ((), "an empty container")]
)
def test_a_key_that_holds_nothing_is_neither_dropped_nor_invented(blank, words):
    without, within = {"x": 1, "next": {"y": 2}}, {"x": 1, "next": {"y": 2, "info": blank}}
    for first, second, owner in [(without, within, "the row"), (within, without, "this storage")]:
        rb = ReplayBuffer(storage=LazyTensorStorage(4))
        rb.add(first)
        with pytest.raises(ValueError, match=f'"next", "info".: {owner} has {words} there'):
            rb.extend([first, second])
        rb.add(dict(reversed(first.items())))
        assert (len(rb), rb[1]["next"].keys()) == (2, first["next"].keys())


def test_a_none_in_a_tensordict_is_a_key_and_a_priority_of_none_is_not():
    rb = prioritized()
    rb.extend(numbered(0, 2))
    with pytest.raises(ValueError, match='"note": the row has None'):
        rb.extend(numbered(2, 4).set_non_tensor("note", None))
    rb.extend(numbered(2, 4).set_non_tensor("td_error", None))
    assert rb["x"].tolist() == [0, 1, 2, 3]


def test_a_checkpoint_whose_rows_have_another_none_is_refused():
    source, target = buffer(), buffer()
    source.add({"x": 1, "info": None})
    target.add({"x": 2})
    with pytest.raises(ValueError, match='"info" None'):
        target.load_state_dict(source.state_dict())


@pytest.mark.parametrize("storage", [LazyTensorStorage, ListStorage, LazyStackStorage])
def test_the_names_of_a_rows_own_dimensions_are_kept(storage):
    agents = TensorDict({"y": torch.zeros(3, 4, 2)}, [3, 4, 2], names=["env", "time", "agent"])
    rows = TensorDict({"x": torch.zeros(3, 4), "agents": agents}, [3, 4], names=["env", "time"])
    rb = TensorDictReplayBuffer(storage=storage(20))
    rb.extend(rows)
    rb.extend(lazy_stack(list(rows)))
    rb.add(rows[0])
    for each in (rb, copy.deepcopy(rb)):
        batch = each.sample(30)
        assert (batch.names, batch["agents"].names) == ([None, "time"], [None, "time", "agent"])
        assert (each[4].names, each[:].names) == (["time"], [None, "time"])
    rb.extend(batch[:2])
    assert rb[-1]["agents"].names == ["time", "agent"]


def test_a_tensorclass_gets_its_index_in_the_info():
    rb = prioritized()
    rows = Sample(image=torch.zeros(2, 3), label=torch.arange(2), batch_size=[2])
    rb.extend(rows)
    batch, info = rb.sample(1, return_info=True)
    with pytest.raises(KeyError, match="return_info=True"):
        rb.update_tensordict_priority(batch)
    rb.update_priority(info["index"], 5.0, generation=info["index_generation"])
    assert rb.sampler.priorities[batch.label].tolist() == [5]
    for again in (batch, rows[:1], torch.stack([rows[0]]), [rows.clone()[0], rb[0]]):
        rb.extend(again)
    assert (len(rb), rb[6].note) == (7, None)


@pytest.mark.parametrize(
    ("build", "words"),
    [
        (lambda: TensorStorage(100), "LazyTensorStorage"),
        (lambda: TensorStorage({}), "a batch of rows"),
        (lambda: buffer(frame_stack=4), "each key's frames"),
        (lambda: buffer(rate_limiter=8), "RateLimiter"),
    ],
)
def test_an_argument_of_the_wrong_kind_is_named(build, words):
    with pytest.raises(TypeError, match=words):
        build()
