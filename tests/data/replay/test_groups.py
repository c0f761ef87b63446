"""``PromptGroupSampler``, beside TorchRL and beside plain loops over the stored rows."""

import copy
import itertools
import pickle
import random
import signal
import statistics
import warnings
from collections import Counter, defaultdict

import numpy as np
import pytest
import torch
from tensordict import TensorDict, lazy_stack

import rlrs
from rlrs.data import (
    ConsumingSampler,
    LazyMemmapStorage,
    LazyStackStorage,
    LazyTensorStorage,
    ListStorage,
    NothingToSampleError,
    PromptGroupSampler,
    ReplayBuffer,
    RoundRobinWriter,
    Storage,
    TensorDictMaxValueWriter,
    TensorDictReplayBuffer,
    Writer,
)
from tests.data.replay.rows import Child, buffer, episode, in_child

STRATEGIES = ["random", "recency", "reward", "variance"]
repeats = pytest.mark.filterwarnings("ignore:There are too few groups")


def answers(queries, rewards=None, first=0):
    query = torch.as_tensor(queries)
    rewards = torch.rand(len(query)) if rewards is None else torch.as_tensor(rewards).float()
    number = first + torch.arange(len(query))
    return TensorDict(
        {"query": query, "n": number, "other": rewards, "next": {"reward": rewards[:, None]}}, [len(query)]
    )


def grouped(capacity=100, strategy="random", each=2, **kwargs):
    return buffer(capacity, sampler=PromptGroupSampler(samples_per_group=each, strategy=strategy), **kwargs)


def by_group(batch, each, key="n"):
    queries = batch["query"].reshape(-1, each)
    assert (queries == queries[:, :1]).all()
    return dict(zip(queries[:, 0].tolist(), batch[key].reshape(-1, each).tolist(), strict=True))


@pytest.mark.parametrize("strategy", STRATEGIES[1:])
def test_each_group_gives_the_rows_that_it_gives_in_torchrl(strategy):
    theirs = pytest.importorskip("torchrl.data")
    torch.manual_seed(0)
    buffers = [
        data.TensorDictReplayBuffer(
            storage=data.LazyTensorStorage(150),
            sampler=data.PromptGroupSampler(num_groups=6, strategy=strategy),
        )
        for data in (rlrs.data, theirs)
    ]
    for first in range(0, 420, 60):
        rows = answers(torch.randperm(60) % 6, first=first)
        rows["next", "reward"] = torch.randn(60, 3)
        for rb in buffers:
            rb.extend(rows.clone())
        ours, other = (rb.sample(24) for rb in buffers)
        assert by_group(ours, 4) == by_group(other, 4)
        assert by_group(ours, 4, "index") == by_group(other, 4, "index")


@pytest.mark.parametrize(("offset", "scale"), [(0, 1), (1e6, 1), (0, 1e-9), (-2, 1e30)])
def test_variance_finds_the_most_varied_rows_and_of_those_the_best(offset, scale):
    choose = random.Random(0)
    for each in range(1, 6):
        steps = [[choose.randrange(4) for _ in range(choose.randint(each, 9))] for _ in range(12)]
        rows = answers([name for name, group in enumerate(steps) for _ in group])
        rows["step"] = torch.tensor(list(itertools.chain(*steps)))
        rows["next", "reward"] = (rows["step"].double() + offset) * scale
        rb = grouped(200, "variance", each)
        rb.extend(rows)
        merit = lambda some: (statistics.pvariance(some), sum(some))  # noqa: E731
        for name, found in by_group(rb.sample(12 * each), each, "step").items():
            assert merit(found) == max(map(merit, itertools.combinations(steps[name], each)))


def test_groups_are_equally_likely_whatever_their_size_and_so_are_their_rows():
    torch.manual_seed(0)
    sizes, draws = [2, 3, 4, 40], 1500
    rb = grouped()
    rb.extend(answers(torch.arange(4).repeat_interleave(torch.tensor(sizes))))
    seen = Counter()
    for _ in range(draws):
        numbers = rb.sample(4)["n"].tolist()
        assert len(set(numbers)) == 4
        seen.update(numbers)
    for number, name in enumerate(rb["query"].tolist()):
        expected = draws / sizes[name]
        assert abs(seen[number] - expected) < 4 * expected**0.5


@repeats
@pytest.mark.parametrize(
    ("kind", "strategy"),
    [
        *(("fixed", each) for each in STRATEGIES),
        ("budget", "recency"),
        ("ranked", "reward"),
        ("compressed", "reward"),
    ],
)
def test_the_index_follows_writes_updates_evictions_emptying_and_restores(kind, strategy):
    torch.manual_seed(1)
    choose, written, saved = random.Random(1), 0, None
    storage = LazyStackStorage(300, max_bytes=12_000) if kind == "budget" else LazyTensorStorage(300)
    options = {
        "ranked": {"writer": TensorDictMaxValueWriter("n")},
        "compressed": {"compress": ["query", "next"]},
    }
    rb = TensorDictReplayBuffer(
        storage=storage,
        sampler=PromptGroupSampler(samples_per_group=3, strategy=strategy),
        **options.get(kind, {}),
    )
    other = TensorDictReplayBuffer(storage=storage)
    for _ in range(40):
        for action in choose.choices(
            ["write", "rewrite", "update", "empty", "save", "load"], [12, 3, 5, 1, 1, 1], k=2
        ):
            count = choose.choice([1, 5, 40, 400])
            if action == "write":
                other.extend(answers(torch.randint(8, [count]) + written // 200, first=written))
                written += count
            elif action == "rewrite" and len(rb):
                rows = other[:][torch.randperm(len(rb))[:count]].contiguous()
                rows["query"] = torch.randint(8, rows.shape) + written // 200
                rows["next", "reward"] = torch.rand(len(rows), 1)
                other[rows.pop("index")] = rows
            elif action == "update" and len(rb):
                slots = other["index"][torch.randperm(len(rb))[:count]]
                values = {
                    "query": torch.randint(8, slots.shape),
                    ("next", "reward"): torch.rand(len(slots), 1),
                }
                values["other"] = torch.rand(len(slots))
                other.set_at_(*choose.choice(list(values.items())), slots)
            elif action == "empty":
                other.empty()
            elif action == "save":
                saved = other.state_dict()
            elif action == "load" and saved:
                other.load_state_dict(saved)
        if not len(rb):
            assert not rb.can_sample(3)
            with pytest.raises(NothingToSampleError, match="empty"):
                rb.sample(3)
            continue
        stored, groups = other[:], defaultdict(dict)
        for query, n, reward in zip(
            *(stored[k].flatten().tolist() for k in ("query", "n", ("next", "reward"))), strict=True
        ):
            groups[query][n] = reward
        found = by_group(rb.sample(3 * len(groups)), 3)
        assert found.keys() == groups.keys()
        for query, rewards in groups.items():
            assert set(found[query]) <= set(rewards)
            assert len(set(found[query])) == min(3, len(rewards))
            if len(rewards) >= 3 and strategy == "recency":
                assert found[query] == sorted(rewards)[-3:]
            if len(rewards) >= 3 and strategy == "reward":
                assert found[query] == sorted(rewards, key=rewards.get, reverse=True)[:3]


@pytest.mark.parametrize("layout", ["padded", "jagged", None])
@pytest.mark.parametrize("kind", ["string", "tokens", "integer"])
def test_ragged_rows_are_grouped_by_strings_tensors_and_integers_of_any_type(kind, layout):
    def key(name, n):
        if kind == "integer":
            return torch.tensor(name, dtype=[torch.int64, torch.int32, torch.uint8][n % 3])
        return "What is 2 + 2?" + "?" * name if kind == "string" else torch.zeros(name + 1, dtype=torch.int64)

    rows = [
        TensorDict({("prompt", "key"): key(n % 5, n), "tokens": torch.full([n + 1], n), "n": n})
        for n in range(20)
    ]
    sampler = PromptGroupSampler(num_groups=5, group_key=["prompt", "key"], strategy="Recency")
    rb = TensorDictReplayBuffer(storage=LazyStackStorage(30), sampler=sampler, batch_size=np.int64(10))
    rb.extend(lazy_stack(rows))
    batch = rb.sample(layout=None if kind == "integer" else layout)
    assert sorted(batch["n"].reshape(5, 2).tolist()) == [[n, n + 5] for n in range(10, 15)]
    if layout and kind != "integer":
        assert [int(row[0]) for row in batch["tokens"].unbind()] == batch["n"].tolist()


def test_too_few_groups_or_rows_are_completed_with_replacement_and_one_warning():
    rb = grouped(each=4)
    rb.extend(answers([7, 7, 7, 8]))
    with pytest.warns(UserWarning, match="too few groups") as caught:
        batch = rb.sample(20)
    assert caught[0].filename == __file__
    assert {name: set(rows) for name, rows in by_group(batch, 4).items()} == {7: {0, 1, 2}, 8: {3}}
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert len(rb.sample(20)) == 20


class Reversed(PromptGroupSampler):
    def sample(self, storage, batch_size):
        index, info = super().sample(storage, batch_size)
        return index.flip(0), info


@pytest.mark.parametrize("cls", [PromptGroupSampler, Reversed])
def test_only_rows_with_their_later_steps_and_earlier_frames_are_drawn(cls):
    sampler = cls(num_groups=2, group_key="name", strategy="recency")
    rb = buffer(22, sampler=sampler, n_step=3, gamma=1.0, frame_stack={"obs": 2}, store_once=["obs"])
    rb.extend(episode(3, 0, 2), stream=3)
    assert not rb.can_sample(4)
    with pytest.raises(NothingToSampleError, match="complete window"):
        rb.sample(4)
    for name, steps in [
        (0, episode(0, 0, 6, 6)),
        (1, episode(1, 0, 9)),
        (2, episode(2, 0, 10, 10)),
        (3, episode(3, 2, 4)),
    ]:
        rb.extend(steps, stream=name)
    # Of episode 0 one step is left, without its earlier frame. Episode 3 has lost its start.
    for _ in range(10):
        batch = rb.sample(4)
        assert sorted(batch["obs"][:, -1, 0].tolist()) == [1005, 1006, 2008, 2009]
        assert sorted(batch["next", "reward"].flatten().tolist()) == [1, 2, 3, 3]


@pytest.mark.parametrize("cls", [PromptGroupSampler, Reversed])
def test_rows_that_were_written_without_links_are_linked_for_their_later_steps(cls):
    plain = buffer(20)
    plain.extend(torch.cat([episode(0, 0, 6, 6), episode(1, 0, 9)]))
    sampler = cls(num_groups=2, group_key="name", strategy="recency")
    rb = TensorDictReplayBuffer(storage=plain.storage, sampler=sampler, n_step=3, gamma=1.0)
    assert sorted(rb.sample(4)["obs"].flatten().tolist()) == [4, 5, 1005, 1006]


def test_a_subclass_gets_no_row_that_was_overwritten_after_it_was_chosen():
    class Interrupted(PromptGroupSampler):
        def sample(self, storage, batch_size):
            chosen = super().sample(storage, batch_size)
            if rb.write_count == 4:
                rb.extend(answers([1, 2, 1, 2], first=4))
            return chosen

    rb = buffer(4, sampler=Interrupted(num_groups=2, strategy="recency"))
    rb.extend(answers([0, 0, 1, 1]))
    assert by_group(rb.sample(4), 2) == {1: [4, 6], 2: [5, 7]}


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_consumed_groups_come_whole_until_too_few_rows_are_left(strategy):
    rb = grouped(strategy=strategy, each=3, consume_after_n_samples=1, batch_size=6)
    rb.extend(answers([0] * 7 + [1] * 3 + [2] * 2))
    groups = [by_group(batch, 3) for batch in rb]
    assert [sorted(each) for each in groups] == [[0, 1], [0]]
    assert len({n for each in groups for rows in each.values() for n in rows}) == 9
    assert (len(rb), rb.can_sample()) == (3, False)
    with pytest.raises(NothingToSampleError, match="No group has enough rows"):
        rb.sample()
    rb.extend(answers([2], first=12))
    assert sorted(rb.sample()["n"].tolist()) == [10, 11, 12]


def test_readers_in_two_processes_use_each_row_of_a_group_as_often_as_they_may():
    rb = grouped(1200, each=4, consume_after_n_samples=2, batch_size=8)
    rb.extend(answers(torch.arange(1200) % 300))
    read = lambda: [n for batch in rb for rows in by_group(batch, 4).values() for n in rows]  # noqa: E731
    other = Child(read)
    assert Counter(read() + other.result()) == dict.fromkeys(range(1200), 2)


def test_groups_are_found_in_a_table_that_reuses_its_consumed_slots():
    def build(strategy):
        sampler = PromptGroupSampler(num_groups=2, strategy=strategy)
        return TensorDictReplayBuffer(storage=consumer.storage, sampler=sampler)

    consumer = buffer(4, sampler=ConsumingSampler())
    rb = build("random")
    for first in range(0, 20, 4):
        consumer.extend(answers([first, first + 1] * 2, first=first))
        assert sorted(map(sorted, by_group(rb.sample(4), 2).values())) == [
            [first, first + 2],
            [first + 1, first + 3],
        ]
    with pytest.raises(ValueError, match="recency"):
        build("recency")


def write_for_ever(rb):
    queries = np.random.default_rng().integers(6, size=(997, 4))
    rows = [{"query": each, "wide": each[:, None].repeat(2000, 1)} for each in queries[:50]]
    for number in itertools.count():
        slots = rb.extend(rows[number % 50])
        if number % 3 == 0:
            try:
                rb[(slots + 7) % 24] = rows[number % 47]
            except (IndexError, RuntimeError):
                continue


@repeats
@pytest.mark.parametrize("storage", [LazyTensorStorage, ListStorage])
def test_groups_stay_pure_while_other_processes_write_and_are_stopped_and_killed(storage):
    rb = ReplayBuffer(storage=storage(24), sampler=PromptGroupSampler(num_groups=3), output="numpy")
    rb.extend({"query": np.arange(24) % 6, "wide": (np.arange(24) % 6)[:, None].repeat(2000, 1)})
    for ending in [signal.SIGKILL, signal.SIGSTOP] * 2:
        writers, enough = [Child(write_for_ever, rb) for _ in range(2)], rb.write_count + 500
        try:
            for number in itertools.count():
                if number > 150 and rb.write_count > enough:
                    break
                if number == 75:
                    writers[0].signal(ending)
                batch = rb.sample(9, wait=True, timeout=60)
                queries = batch["query"].reshape(3, 3)
                assert (queries == queries[:, :1]).all()
                assert (batch["wide"] == batch["query"][:, None]).all()
        finally:
            for writer in writers:
                writer.kill()
        rows = rb[:]
        assert set(rb.sample(9)["query"]) <= set(rows["query"])


@pytest.mark.parametrize("prefetch", [None, 2])
def test_copies_and_checkpoints_go_on_with_the_same_batches(prefetch, tmp_path):
    build = lambda: grouped(60, batch_size=6, prefetch=prefetch, generator=torch.Generator().manual_seed(0))  # noqa: E731
    rb = build()
    for first in range(0, 200, 20):
        rb.extend(answers(torch.randperm(20) % 5 + first, first=first))
        rb.sample()
    rb.dumps(tmp_path)
    loaded = build()
    loaded.loads(tmp_path)
    batches = [
        [each.sample()["n"].tolist() for _ in range(5)]
        for each in (copy.deepcopy(rb), pickle.loads(pickle.dumps(rb)), loaded, rb)
    ]
    assert all(each == batches[-1] for each in batches)


def test_a_forked_child_an_opened_directory_and_another_storage_give_the_same_groups(tmp_path):
    sampler = PromptGroupSampler(num_groups=2, strategy="reward", reward_key="n")
    rb = TensorDictReplayBuffer(
        storage=LazyMemmapStorage(9, scratch_dir=tmp_path), sampler=sampler, batch_size=4
    )
    rb.extend(answers([0, 0, 1, 1]))
    rb.sample()

    def write_and_sample():
        rb.extend(answers([1, 0], first=4))
        return by_group(rb.sample(), 2)

    expected = {0: [5, 1], 1: [4, 3]}
    assert in_child(write_and_sample) == by_group(rb.sample(), 2) == expected
    assert by_group(rlrs.open(tmp_path).sample(out=rb.sample()), 2) == expected
    rb.set_storage(LazyTensorStorage(9))
    rb.extend(answers([3, 4, 3, 4, 3, 4]))
    assert by_group(rb.sample(), 2) == {3: [4, 2], 4: [5, 3]}


def test_a_row_that_cannot_be_grouped_or_ranked_is_named_until_it_is_mended():
    rb = TensorDictReplayBuffer(
        storage=LazyStackStorage(9), sampler=PromptGroupSampler(num_groups=1, strategy="reward")
    )
    rb.extend(answers([0, 0], [1, 2]))
    for row, error, message in [
        (answers([0])[0].exclude("query"), KeyError, "slot 1 .*query.*group_key"),
        (answers([0])[0].exclude("next"), KeyError, "slot 1 .*reward.*reward_key"),
        (answers([0], [torch.nan])[0], ValueError, "slot 1 has no finite number"),
    ]:
        rb[1] = row
        with pytest.raises(error, match=message):
            rb.sample(2)
    rb[1] = answers([0], [-5], first=1)[0]
    assert rb.sample(2)["n"].tolist() == [0, 1]


def test_bad_arguments_are_refused_by_name():
    class Own(Storage):
        __len__ = get = set = lambda *arguments: 0

    class Placing(Writer):
        add = extend = RoundRobinWriter.add

    for error, message, attempt in [
        (TypeError, "either num_groups or", lambda: PromptGroupSampler()),
        (TypeError, "either num_groups or", lambda: PromptGroupSampler(num_groups=1, samples_per_group=1)),
        (ValueError, "num_groups must be a positive", lambda: PromptGroupSampler(num_groups=0)),
        (ValueError, "strategy must be", lambda: PromptGroupSampler(num_groups=1, strategy="best")),
        (ValueError, "multiple of samples_per_group, 2", lambda: grouped(batch_size=3)),
        (
            ValueError,
            "needs rows in a table",
            lambda: ReplayBuffer(storage=Own(4), sampler=grouped().sampler),
        ),
        (ValueError, "recency", lambda: grouped(strategy="recency", writer=TensorDictMaxValueWriter())),
        (ValueError, "recency", lambda: grouped(strategy="recency", writer=Placing())),
    ]:
        with pytest.raises(error, match=message):
            attempt()
    rb = grouped()
    rb.extend(answers([0, 0]))
    with pytest.raises(ValueError, match="multiple of samples_per_group, 2"):
        rb.sample(3)
