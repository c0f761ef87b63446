"""Real shards in this process, so that a test chooses what happens between two calls. Ray is not started."""

import functools
import tempfile
from collections import Counter

import pytest
import torch
from scipy.stats import chisquare
from tensordict import TensorDict

from rlrs.data import (
    DeviceStorage,
    LazyTensorStorage,
    ListStorage,
    NothingToSampleError,
    PrioritizedSliceSampler,
    RandomSampler,
    RateLimitedReplayBuffer,
    RateLimiter,
    ReplayBuffer,
    SamplerWithoutReplacement,
    SliceSampler,
    SliceSamplerWithoutReplacement,
    TensorDictPrioritizedReplayBuffer,
    TensorDictReplayBuffer,
)
from tests.data.replay.rows import episode
from tests.envs.test_agents import two_episodes

_buffer = pytest.importorskip("rlrs.integrations.ray._buffer", exc_type=ModuleNotFoundError)

from rlrs.integrations.ray._cluster import Cluster  # noqa: E402
from rlrs.integrations.ray._shard import Shard  # noqa: E402


class InProcess(Cluster):
    def __init__(self, blank, nodes, scratch_dir, options, timeout):
        self.nodes, self.shard_capacity, self.settings = nodes, blank.capacity, blank.settings()
        self.shards, self.silent = [Shard(str(scratch_dir / node)) for node in nodes], None
        self.local = {}
        for shard in self.shards:
            shard.create(blank.capacity, blank.table.to_bytes(None))

    def live(self):
        return [at for at in range(len(self.nodes)) if at != self.silent]

    def write(self, shard, method, *arguments):
        return getattr(self.shards[shard], method)(*arguments)

    def ask(self, requests):
        return {at: self.write(at, *request) for at, request in requests.items() if at in self.live()}

    def on_checkpoint(self, method, sources, *arguments):
        return [self.write(at, method, source, *arguments) for at, source in enumerate(sources)]

    def close(self):
        pass


@pytest.fixture
def sharded(monkeypatch, tmp_path):
    monkeypatch.setattr(_buffer, "connect", lambda config: None)
    monkeypatch.setattr(_buffer, "_choose_nodes", lambda nodes: ["a", "b"])
    monkeypatch.setattr(_buffer, "Cluster", InProcess)
    return lambda cls, storage=LazyTensorStorage, size=20, **kwargs: _buffer.RayReplayBuffer(
        replay_buffer_cls=cls, storage=storage(size), scratch_dir=tempfile.mkdtemp(dir=tmp_path), **kwargs
    )


def steps(start, stop):
    x = torch.arange(start, stop)
    after = {"x": x + 1, "reward": torch.ones(len(x), 1), "done": torch.zeros(len(x), 1, dtype=torch.bool)}
    return TensorDict(x=x, next=after, batch_size=len(x))


@pytest.mark.parametrize("ended", [0, 150])
def test_slices_that_hang_over_a_start_are_equally_likely_on_all_shards(sharded, ended):
    torch.manual_seed(0)
    rb = sharded(
        TensorDictReplayBuffer, size=200, sampler=SliceSampler(slice_len=4, span=(3, 0), pad_output=True)
    )
    for shard, length in enumerate([4, 9]):
        # With many episodes of one step, blind draws find too few slices, and the shards count theirs.
        rows = steps(1000 * shard, 1000 * shard + ended + length)
        rows["next", "done"][:ended] = True
        rb.writing_to(shard).extend(rows)
    counts = Counter(map(tuple, rb.sample(8000)["x"].view(-1, 4).tolist()))
    assert len(counts) == 4 + 9
    assert chisquare(list(counts.values())).pvalue > 1e-3


def test_rows_that_one_shard_cannot_link_are_loaded_by_none(sharded):
    plain, rb = (
        sharded(TensorDictReplayBuffer),
        sharded(TensorDictReplayBuffer, sampler=SliceSampler(slice_len=2)),
    )
    plain.writing_to(0).extend(steps(0, 5))
    plain.writing_to(1).extend(steps(0, 5)[[0, 1, 4, 3, 2]])
    rb.writing_to(0).extend(steps(50, 52))
    with pytest.raises(ValueError, match="do not decide"):
        rb.load_state_dict(plain.state_dict())
    assert rb["x"].tolist() == [50, 51]


def test_flags_only_in_groups_are_refused_unless_something_else_ends_the_links(sharded):
    plain, windows = sharded(TensorDictReplayBuffer), sharded(TensorDictReplayBuffer, n_step=2, gamma=0.5)
    rows = two_episodes(episode=torch.arange(6) // 3)
    plain.extend(rows)
    for write in (lambda: windows.extend(rows), lambda: windows.load_state_dict(plain.state_dict())):
        with pytest.raises(ValueError, match="only in groups"):
            write()
    for marks in ({"episode": rows["episode"]}, {"is_init": torch.arange(6) % 3 == 0}):
        slices = sharded(TensorDictReplayBuffer, sampler=SliceSampler(slice_len=2))
        with pytest.raises(ValueError, match="only in groups"):
            slices.extend(two_episodes())
        slices.extend(two_episodes(**marks))
        assert set(slices.sample(200)["t"][::2].tolist()) == {0, 1, 3, 4}


def test_an_episode_that_comes_back_to_a_shard_is_not_linked_over_the_gap(sharded):
    torch.manual_seed(0)
    rb = sharded(TensorDictReplayBuffer, n_step=2, gamma=0.5)
    for start in (0, 4, 8):
        index = rb.extend(steps(start, start + 4))
        rb._cluster.silent = int(index[0]) // 20
    rb._cluster.silent = None
    assert sorted(rb.shard_lengths()) == [4, 8]
    batch = rb.sample(500)
    assert torch.equal(batch["next", "x"], batch["x"] + 2)


def test_weights_hold_when_the_least_priority_changes_just_after_a_draw(sharded):
    torch.manual_seed(0)
    rb = sharded(TensorDictPrioritizedReplayBuffer, alpha=1.0, beta=1.0)
    for shard in range(2):
        rb.writing_to(shard).extend(steps(2 * shard, 2 * shard + 2), priority=torch.tensor([1.0, 8.0]))
    shard = rb._cluster.shards[0]

    def update_then_look():
        if shard.state.calls == 2:  # The first is the buffer's, and the second comes before the draw.
            del shard.state
            rb.update_priority([0], [0.25])
        else:
            shard.state.calls += 1
        return Shard.state(shard)

    shard.state, update_then_look.calls = update_then_look, 0
    batch = rb.sample(200)
    assert rb.sampler.priorities[0] == 0.25
    equals = batch[batch["x"] % 2 == 1]
    assert equals["x"].unique().tolist() == [1, 3]
    torch.testing.assert_close(equals["priority_weight"], torch.full([len(equals)], 0.25 / 8))


@pytest.mark.parametrize("step", [1, -1, 2, -2])
def test_a_slice_gives_the_shards_rows_in_its_own_order(sharded, step):
    rb = sharded(TensorDictReplayBuffer)
    rb.writing_to(0).extend(steps(0, 4))
    rb.writing_to(1).extend(steps(4, 7))
    assert rb[::step]["x"].tolist() == list(range(7))[::step]


def two_rows_each(rb):
    for shard in range(2):
        rb.writing_to(shard).extend(steps(2 * shard, 2 * shard + 2))
    return rb


def refuses(rb, index, priority):
    try:
        rb.update_priority(index, priority)
    except ValueError:
        return True
    return False


@pytest.mark.parametrize(
    ("alpha", "reduction", "values", "refused"),
    [
        (1.0, "max", [1e28], True),
        (1.0, "max", [0.9999e28], False),
        (10.0, "max", [631.0], True),
        (0.5, "max", [3e38], False),
        (0.5, "sum", [3e38, 3e38], True),
        (1.0, "sum", [6e27, 6e27], True),
        (1.0, "mean", [1.0, 1.5e28], False),
        (1.0, "median", [1.0, 1e30], False),
        (1.0, "min", [1.0, 1e30], False),
    ],
)
def test_a_priority_too_large_for_one_table_changes_no_shard(sharded, alpha, reduction, values, refused):
    options = {"alpha": alpha, "beta": 1.0, "reduction": reduction}
    rb = two_rows_each(sharded(TensorDictPrioritizedReplayBuffer, **options))
    local = TensorDictPrioritizedReplayBuffer(storage=LazyTensorStorage(20), **options)
    local.extend(steps(0, 4))
    priority = torch.tensor([[5.0] * len(values), values])
    assert refuses(rb, [0, 20], priority) == refuses(local, [0, 2], priority) == refused
    torch.testing.assert_close(rb.sampler.priorities[[0, 1, 20, 21]], local.sampler.priorities)


def test_priorities_whose_rows_are_not_first_are_refused(sharded):
    rb = two_rows_each(sharded(TensorDictPrioritizedReplayBuffer, alpha=1.0, beta=1.0))
    with pytest.raises(ValueError, match=r"shape \[3, 2\] for 2 rows"):
        rb.update_priority([0, 20], torch.ones(3, 2))


def test_an_alpha_too_large_for_one_shard_changes_none(sharded):
    rb = two_rows_each(sharded(TensorDictPrioritizedReplayBuffer, alpha=1.0, beta=1.0))
    rb.update_priority([20], [1e20])
    with pytest.raises(ValueError, match="too large"):
        rb.sampler.alpha = 2.0
    assert [state.priorities[0] for state in rb._cluster.states().values()] == [1.0, 1.0]


@pytest.mark.parametrize("options", [{}, {"n_step": 2, "gamma": 0.5}])
def test_rows_that_one_shard_refuses_replace_none(sharded, options):
    rb = two_rows_each(sharded(TensorDictReplayBuffer, **options))
    before = rb[:]
    with pytest.raises((TypeError, ValueError), match=r"\bx\b"):
        rb[[0, 20]] = steps(7, 9).set("x", torch.tensor([7.0, 0.5]))
    assert (rb[:] == before).all()
    rb[[0, 20]] = steps(7, 9)
    assert rb["x"].tolist() == [7, 1, 8, 3]


def test_heterogeneous_rows_that_one_shard_refuses_replace_none(sharded):
    rb = sharded(ReplayBuffer, ListStorage)
    for shard, text in enumerate(["first", "second"]):
        rb.writing_to(shard).add({"text": text})
    with pytest.raises(Exception, match="pickle"):
        rb[[0, 20]] = [{"text": "new"}, {"text": (each for each in "")}]
    assert [rb[0], rb[20]] == [{"text": "first"}, {"text": "second"}]


def with_episodes(rb, *lengths, priority=None):
    """Each shard gets episodes of these lengths, which are named in turn."""
    names = iter(range(1000))
    for shard, own in enumerate(lengths):
        handle = rb.writing_to(shard) if isinstance(rb, _buffer.RayReplayBuffer) else rb
        for length in own:
            rows = episode(next(names), 0, length, length)
            handle.extend(rows, priority=priority and priority(rows))
    return rb


# In the first, most rows start a slice. In the second so few do that the shards must look at all of them.
@pytest.mark.parametrize("lengths", [([4, 3, 3, 3, 3], [9]), ([4, *[3] * 60], [5, 3])])
@pytest.mark.parametrize("by_priority", [False, True])
def test_every_slice_has_the_chance_that_it_has_in_one_table(sharded, lengths, by_priority):
    torch.manual_seed(0)
    priority = (lambda rows: 1.0 + rows["t"] + 2 * (rows["name"] == 0)) if by_priority else None
    sampler = (
        PrioritizedSliceSampler(200, 1.0, 1.0, slice_len=4) if by_priority else SliceSampler(slice_len=4)
    )
    rb = with_episodes(
        sharded(TensorDictReplayBuffer, size=200, sampler=sampler), *lengths, priority=priority
    )
    slices = torch.cat([rb.sample(400) for _ in range(30)]).view(-1, 4)
    assert torch.equal(slices["obs"][:, 1:], slices["next", "obs"][:, :-1])
    assert slices["next", "truncated"][..., 0].sum(0).tolist() == [0, 0, 0, 3000]
    starts = [(name, t) for name, n in enumerate([*lengths[0], *lengths[1]]) for t in range(n - 3)]
    mass = torch.tensor([1.0 + t + 2 * (name == 0) if by_priority else 1.0 for name, t in starts]).double()
    drawn = Counter(zip(slices["name"][:, 0].tolist(), slices["t"][:, 0].tolist(), strict=True))
    assert chisquare([drawn[start] for start in starts], mass / mass.sum() * 3000).pvalue > 1e-3
    if by_priority:
        torch.testing.assert_close(slices["priority_weight"][:, 3], 1 / priority(slices[:, 0]))


@pytest.mark.parametrize("storage", [LazyTensorStorage, ListStorage])
@pytest.mark.parametrize("cls", [ReplayBuffer, TensorDictReplayBuffer])
@pytest.mark.parametrize("options", [{}, {"pad_output": True}, {"output_layout": "batch_time"}])
def test_slices_look_as_those_of_one_table(sharded, storage, cls, options):
    sampler = functools.partial(
        SliceSamplerWithoutReplacement, num_slices=4, strict_length=False, shuffle=False, **options
    )
    buffers = sharded(cls, storage, sampler=sampler()), cls(storage=storage(20), sampler=sampler())
    (ours, info), (one, expected) = (with_episodes(rb, [3, 1], [2, 3]).sample(12, True) for rb in buffers)
    assert (ours.shape, ours.names, set(info)) == (one.shape, one.names, set(expected))
    assert set(ours.keys(True, True)) == set(one.keys(True, True))
    assert (ours.exclude("index") == one.exclude("index")).all()
    assert all(torch.equal(info[key], expected[key]) for key in info if key != "index")


def test_short_slices_stay_whole_when_they_are_shuffled(sharded):
    rb = sharded(TensorDictReplayBuffer, sampler=SliceSampler(slice_len=3, strict_length=False))
    batch = with_episodes(rb, [1, 3], [2]).sample(300)
    ends = batch["next", "truncated"].flatten().nonzero().flatten() + 1
    assert {tuple(part.flatten().tolist()) for part in batch["obs"].tensor_split(ends[:-1])} == {
        (0,),
        (1000, 1001, 1002),
        (2000, 2001),
    }


def test_without_a_slice_to_draw_the_error_says_why(sharded):
    rb = with_episodes(sharded(ReplayBuffer, sampler=SliceSampler(slice_len=4)), [3], [3])
    assert not rb.can_sample(4)
    with pytest.raises(NothingToSampleError, match="longest stored episode has 3"):
        rb.sample(4)


def three_and_seven(rb):
    rb.writing_to(0).extend(steps(0, 3))
    rb.writing_to(1).extend(steps(3, 10))
    return rb


@pytest.mark.parametrize(("drop_last", "sizes"), [(False, [4, 4, 2]), (True, [4, 4])])
def test_an_epoch_gives_each_row_of_each_shard_once_in_any_order(sharded, drop_last, sizes):
    torch.manual_seed(0)
    sampler = SamplerWithoutReplacement(drop_last=drop_last)
    rb, firsts = three_and_seven(sharded(TensorDictReplayBuffer, sampler=sampler, batch_size=4)), Counter()
    for number in range(150):
        batches = list(rb) if number % 2 else [rb.sample() for _ in sizes]
        drawn = torch.cat(batches)["x"].tolist()
        assert ([len(batch) for batch in batches], len(set(drawn)), sampler.ran_out) == (
            sizes,
            sum(sizes),
            True,
        )
        firsts.update(drawn[:1])
    assert chisquare([firsts[x] for x in range(10)]).pvalue > 1e-3


def test_two_samplers_that_both_find_an_epoch_ended_begin_one(sharded):
    rb = three_and_seven(sharded(TensorDictReplayBuffer, sampler=SamplerWithoutReplacement(shuffle=False)))
    other, cluster, drawn = rb.writing_to(0), rb._cluster, []

    def look_and_be_overtaken():
        del cluster.states
        states = cluster.states()
        drawn.append(other.sample(5))
        return states

    cluster.states = look_and_be_overtaken
    drawn.append(rb.sample(5))
    assert torch.cat(drawn)["x"].tolist() == list(range(10))


def test_an_epoch_of_slices_has_one_of_each_episode(sharded):
    sampler = SliceSamplerWithoutReplacement(slice_len=2)
    rb = with_episodes(sharded(ReplayBuffer, sampler=sampler, batch_size=4), [5, 1, 2], [3, 4, 2])
    for _ in range(3):
        assert sorted(torch.cat(list(rb))["name"][::2].tolist()) == [0, 2, 3, 4, 5]


def test_a_rate_limiter_counts_over_all_shards(sharded):
    rb = sharded(ReplayBuffer, rate_limiter=RateLimiter(2, min_size=6, slack=4))
    rb.writing_to(0).extend(steps(0, 3))
    assert not rb.can_sample(1)
    rb.writing_to(1).extend(steps(3, 10))
    with pytest.raises(TimeoutError):
        rb.writing_to(0).extend(steps(10, 11), timeout=0)
    rb.sample(12)
    assert rb.can_sample(1)
    rb.sample(1)
    assert not rb.can_sample(1)
    rb.writing_to(0).extend(steps(10, 11), timeout=0)
    assert rb.can_sample(1)


def test_a_cap_counts_over_all_shards(sharded):
    rb = three_and_seven(sharded(RateLimitedReplayBuffer, samples_per_insert=1.5))
    rb.sample(8), rb.writing_to(1).sample(7)
    with pytest.raises(NothingToSampleError, match="each of the 10 written"):
        rb.sample(1)
    rb.samples_per_insert += 0.5
    assert rb.can_sample(5)
    with pytest.raises(AttributeError, match="built with"):
        sharded(ReplayBuffer).samples_per_insert = 2


@pytest.mark.parametrize("how", ["state_dict", "dumps"])
def test_a_checkpoint_goes_on_with_the_same_batches(sharded, how, tmp_path):
    rb, restored = (
        sharded(
            ReplayBuffer, sampler=SamplerWithoutReplacement(), generator=torch.Generator().manual_seed(seed)
        )
        for seed in range(2)
    )
    three_and_seven(rb).sample(4)
    if how == "dumps":
        rb.dumps(tmp_path / "saved")
        restored.loads(tmp_path / "saved")
    else:
        torch.save(rb.state_dict(), tmp_path / "saved")
        restored.load_state_dict(torch.load(tmp_path / "saved"))
    assert [restored.sample(4)["x"].tolist() for _ in range(5)] == [
        rb.sample(4)["x"].tolist() for _ in range(5)
    ]


def test_a_state_that_does_not_fit_the_shards_changes_none(sharded):
    rb = three_and_seven(sharded(ReplayBuffer))
    state, local = rb.state_dict(), ReplayBuffer(storage=LazyTensorStorage(20))
    rb.writing_to(0).extend(steps(10, 11))
    cut = state | {"table": [state["table"][0], state["table"][1][:-4096]]}
    for target, given in [
        (rb, local.state_dict()),
        (rb, state | {"table": state["table"][:1]}),
        (local, state),
        (rb, cut),
    ]:
        with pytest.raises(ValueError, match=r"shards|damaged"):
            target.load_state_dict(given)
    assert rb.shard_lengths() == [4, 7]


def test_a_state_too_large_for_one_shard_changes_none(sharded):
    small = two_rows_each(sharded(ReplayBuffer, size=5))
    with pytest.raises(ValueError, match="7 rows"):
        small.load_state_dict(three_and_seven(sharded(ReplayBuffer)).state_dict())
    assert small["x"].tolist() == [0, 1, 2, 3]


def test_what_the_shards_lack_is_refused(sharded):
    class Sorted(RandomSampler):
        def sample(self, storage, batch_size):
            return torch.arange(batch_size), {}

    with pytest.raises(NotImplementedError, match="methods of your own"):
        sharded(ReplayBuffer, sampler=Sorted())
    with pytest.raises(NotImplementedError, match="prefetch"):
        sharded(ReplayBuffer, sampler=SamplerWithoutReplacement(), prefetch=2, batch_size=2)
    with pytest.raises(NotImplementedError, match="keeps the storage"):
        sharded(ReplayBuffer).set_sampler(RandomSampler())


def test_a_device_storage_describes_no_shard():
    with pytest.raises(NotImplementedError, match=r"one process.*LazyTensorStorage"):
        _buffer.RayReplayBuffer(storage=DeviceStorage(8, "cpu"))
