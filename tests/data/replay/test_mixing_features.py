"""The other features, through an ensemble or an offline-to-online buffer."""

import contextlib

import pytest
import torch
from tensordict import TensorDict

import rlrs
import rlrs.data
from rlrs.data import (
    HERReplayBuffer,
    LazyMemmapStorage,
    LazyTensorStorage,
    ListStorage,
    NothingToSampleError,
    OfflineToOnlineReplayBuffer,
    PrioritizedSliceSampler,
    PromptGroupSampler,
    QueueSampler,
    ReplayBufferEnsemble,
    SliceSampler,
    StalenessAwareSampler,
    TensorDictMaxValueWriter,
    TensorDictReplayBuffer,
    TensorDictRoundRobinWriter,
)
from tests.data.replay.rows import Child, buffer, episode, numbered, prioritized
from tests.data.replay.test_mixing import HANDLED, IDS, _seeded, holding, members, stepping  # noqa: F401


def tracking(capacity=10, **kwargs):
    return buffer(capacity, writer=TensorDictRoundRobinWriter(track_generations=True), **kwargs)


@pytest.mark.parametrize("handle", HANDLED.values(), ids=HANDLED)
def test_fields_reach_their_own_rows_unless_those_have_gone(handle):
    own = members(tracking, prioritized, tracking)
    rb = ReplayBufferEnsemble(*own, num_buffer_sampled=6)
    batch = handle(rb.sample(24))
    own[0].extend(numbered(0, 5))
    x = torch.as_tensor(batch["x"])
    patch = {"next": {"y": -batch["next"]["y"]}}
    result = rb.update_if_present(index=batch["index"], generation=batch["index_generation"], patch=patch)
    assert torch.equal(result.updated, x >= 5)
    assert result.stale_count == (x < 5).sum()
    rows = rb[:, :]
    is_sent = torch.isin(rows["x"], x[x >= 5])
    assert torch.equal(rows["next", "y"][..., 0], torch.where(is_sent, -rows["x"], rows["x"]).float())


def test_versions_decide_as_in_torchrl():
    def updated(data):
        writer = lambda: data.TensorDictRoundRobinWriter(track_generations=True)  # noqa: E731
        own = [data.TensorDictReplayBuffer(storage=data.LazyTensorStorage(4), writer=writer()) for _ in "ab"]
        rb = data.ReplayBufferEnsemble(*own, routing_key="who")
        where = rb.extend(numbered(0, 8, who=torch.arange(8) % 2, v=torch.full([8], 3)))
        own[1].extend(numbered(8, 9, who=torch.ones(1).long(), v=torch.zeros(1).long()))
        result = rb.update_if_present(
            index=where,
            generation=where["index_generation"],
            patch={"x": -torch.arange(8)},
            version_key="v",
            version=torch.arange(8),
            require_newer=True,
        )
        return result.updated.tolist(), result.version_rejected.tolist(), rb[:, :]["x"].tolist()

    assert updated(rlrs.data) == updated(pytest.importorskip("torchrl.data"))


def test_a_patch_that_one_member_refuses_changes_none():
    own = [*members(tracking, tracking), holding(buffer(), 2)]
    rb = ReplayBufferEnsemble(*own, sample_from_all=True)
    before, batch = rb[:, :], rb.sample(12)

    def update(rows, x):
        rb.update_if_present(index=rows["index"], generation=rows["index_generation"], patch={"x": x})

    with pytest.raises(ValueError, match="member 2 came with no generation"):
        update(batch, batch["x"] + 1)
    with pytest.raises(ValueError, match='"x"'):
        update(batch[:2], torch.tensor([[7.0], [0.5]]).expand(2, 4))
    with pytest.raises(ValueError, match=r"'x' of shape \[4, 2\]"):
        update(batch[:2], batch["x"][:2].T)
    assert (rb[:, :] == before).all()


def test_rows_written_twice_over_in_one_call_are_stale():
    rb = ReplayBufferEnsemble(tracking(2), tracking(4), routing_dim=0)
    where = rb.extend(numbered(0, 6).reshape(2, 3))
    result = rb.update_if_present(
        index=where, generation=where["index_generation"], patch={"x": -torch.arange(6)}
    )
    assert result.updated.tolist() == [False] + [True] * 5
    assert rb[0]["x"].tolist() == [-2, -1]


def test_text_and_rows_of_other_lengths_are_written_back():
    def varied(n):
        rb = TensorDictReplayBuffer(
            storage=ListStorage(1), writer=TensorDictRoundRobinWriter(track_generations=True)
        )
        rb.add(TensorDict(tokens=torch.zeros(n), text="old"))
        return rb

    rb = ReplayBufferEnsemble(varied(1), varied(2), sample_from_all=True)
    batch = rb.sample(2)
    patch = {"text": [["a"], ["b"]], "tokens": [torch.ones(1), torch.ones(2)]}
    rb.update_if_present(index=batch["index"], generation=batch["index_generation"], patch=patch)
    assert [(rb[at, 0]["text"], rb[at, 0]["tokens"].sum()) for at in (0, 1)] == [("a", 1), ("b", 2)]


def by_slices(name, **options):
    return stepping(name, sampler=PrioritizedSliceSampler(40, 1, 1, eps=0, **options))


def assert_slice_priorities(own, obs, burn_in):
    """Each slice's error was its observations, so its priority follows from its first."""
    for rb in own:
        stored = rb["obs"].flatten()
        errors = stored[:, None] + torch.arange(burn_in, 4)
        wanted = torch.where(torch.isin(stored, obs[:, 0]), 0.75 * errors.amax(1) + 0.25 * errors.mean(1), 1)
        assert rb.sampler.priorities.tolist() == pytest.approx(wanted.tolist())


@pytest.mark.parametrize("burn_in", [0, 1, 3])
@pytest.mark.parametrize("layout", ["flat", "batch_time"])
@pytest.mark.parametrize("shape", [None, (-1,), (-1, 4), (3, 4, 4)])
@pytest.mark.parametrize("error_shape", [(12, -1), (-1,), (12, -1, 1)])
def test_slice_priorities_reach_their_members(burn_in, layout, shape, error_shape):
    own = [by_slices(name, slice_len=4, output_layout=layout) for name in (0, 2)]
    uniform = stepping(4, sampler=SliceSampler(slice_len=4, output_layout=layout))
    rb = ReplayBufferEnsemble(*own, uniform, num_buffer_sampled=6)
    batch = rb.sample(48)
    if shape is not None:
        batch = batch.reshape(12, 4)[torch.randperm(12)].reshape(shape)
    obs = batch["obs"].reshape(12, 4)
    rb.update_slice_priority(batch, obs[:, burn_in:].reshape(error_shape), eta=0.75)
    assert_slice_priorities(own, obs, burn_in)


def test_slices_that_have_been_broken_up_are_refused():
    own = [by_slices(name, slice_len=4) for name in (0, 2)]
    rb = ReplayBufferEnsemble(*own, sample_from_all=True)
    batch = rb.sample(16)
    for broken in (batch[:, 1:], batch.transpose(0, 1), batch.transpose(0, 1).reshape(-1)):
        with pytest.raises(ValueError, match="not whole slices"):
            rb.update_slice_priority(broken, torch.ones(broken.shape) * 5)
    with pytest.raises(ValueError, match="not negative"):
        rb.update_slice_priority(batch, torch.tensor([[5.0], [-1]]).expand(2, 8))
    assert all((each.sampler.priorities == 1).all() for each in own)
    rb.update_slice_priority(batch, batch["obs"].reshape(2, 2, 4)[..., 2:], eta=0.75)
    assert_slice_priorities(own, batch["obs"].reshape(4, 4), 2)


def test_short_online_slices_beside_offline_rows_get_their_priorities():
    online = buffer(sampler=PrioritizedSliceSampler(10, 1, 1, eps=0, slice_len=4, strict_length=False))
    offline = stepping(0, sampler=SliceSampler(slice_len=4))
    rb = OfflineToOnlineReplayBuffer(offline, online_buffer=online)
    rb.extend(torch.cat([episode(2, 0, 2, 2), episode(3, 0, 3, 3)]))
    batch = rb.sample(200)
    rb.update_slice_priority(batch, batch["obs"], eta=1)
    assert online.sampler.priorities.tolist() == [2001, 1, 3002, 1, 1]


def test_stacks_of_compressed_frames_from_a_directory_mix_with_plain_ones(tmp_path):
    def steps(name):
        rows = episode(name, 0, 10, 10)
        frames = (20 * name + torch.arange(11, dtype=torch.uint8))[:, None, None].expand(11, 16, 16)
        return rows.set("pixels", frames[:-1]).set(("next", "pixels"), frames[1:])

    options = {"frame_stack": {"pixels": 3}, "store_once": ["pixels"], "gamma": 1.0}
    storage = LazyMemmapStorage(20, scratch_dir=tmp_path / "table")
    TensorDictReplayBuffer(storage=storage, compress=["pixels"], n_step=3, **options).extend(steps(1))
    rb = OfflineToOnlineReplayBuffer(
        rlrs.open(tmp_path / "table"), online_buffer=prioritized(20, n_step=1, **options)
    )
    rb.extend(steps(2))
    rb.dumps(tmp_path / "saved"), rb.empty(), rb.loads(tmp_path / "saved")
    batch = rb.sample(64)
    assert torch.equal(batch["name"], batch[IDS] + 1)
    for stack, t in (
        (batch["pixels"], batch["t"]),
        (batch["next", "pixels"], batch["t"] + batch["steps_to_next_obs"][:, 0]),
    ):
        wanted = 20 * batch["name"][:, None] + (t[:, None] + torch.arange(-2, 1)).clamp(min=0)
        assert (stack == wanted[..., None, None]).all()


def test_hindsight_relabels_only_its_own_member():
    def steps(name):
        rows = episode(name, 0, 10, 10)
        return rows.update({"achieved_goal": rows["obs"], "desired_goal": -torch.ones(10, 1)})

    her = HERReplayBuffer(
        lambda rows: rows["desired_goal"], her_ratio=1, strategy="final", storage=LazyTensorStorage(20)
    )
    (shown := buffer()).extend(steps(1))
    rb = OfflineToOnlineReplayBuffer(shown, online_buffer=her, offline_fraction=0.25)
    rb.extend(steps(2))
    batch = rb.sample(8)
    assert batch["desired_goal"].flatten().tolist() == [-1] * 2 + [2009] * 6
    assert batch["next", "reward"].flatten().tolist() == [1] * 2 + [2009] * 6


def test_each_line_has_whole_groups_and_prefetch_follows_a_members_version():
    grouped = [
        holding(buffer(12, sampler=PromptGroupSampler(num_groups=2)), number, 12, query=torch.arange(12) // 3)
        for number in (0, 1)
    ]
    groups = (ReplayBufferEnsemble(*grouped, num_buffer_sampled=5).sample(30)["x"] % 100 // 3).reshape(
        5, 2, 3
    )
    assert (groups == groups[..., :1]).all()
    assert (groups[:, 0] != groups[:, 1]).all()
    fresh = holding(
        buffer(sampler=StalenessAwareSampler(max_staleness=2)), 0, policy_version=torch.arange(10)
    )
    fresh.sampler.consumer_version = 9
    rb = ReplayBufferEnsemble(fresh, batch_size=30, prefetch=2)
    assert rb.sample()["x"].min() == 7
    fresh.sampler.consumer_version = 11
    assert rb.sample()["staleness"].unique().tolist() == [2]
    plain = holding(buffer(), 1, policy_version=torch.arange(10))
    assert ReplayBufferEnsemble(fresh, plain, sample_from_all=True).sample(2)["x"][0] == 9


def test_routed_rows_that_a_ranking_writer_leaves_out_have_no_slot():
    best = [buffer(2, writer=TensorDictMaxValueWriter("x", track_generations=True)) for _ in "ab"]
    rb = ReplayBufferEnsemble(*best, routing_dim=1)
    rb.extend(numbered(2, 6).reshape(2, 2))
    where = rb.extend(numbered(0, 10)[[0, 9]].reshape(1, 2))
    assert (where["index"][0], where["index_generation"][0]) == (-1, -1)
    assert set(rb.sample(400)["x"].flatten().tolist()) <= {2, 4, 5, 9}
    assert rb.keys() == ["x", ("next", "y")]


@pytest.mark.parametrize("options", [{"sample_from_all": True}, {"p": "sampleable", "num_buffer_sampled": 3}])
def test_queues_that_other_processes_write_give_each_row_once_and_in_order(options):
    def write(number):
        for start in range(1000 * number, 1000 * number + 180, 3):
            rb[number].extend(numbered(start, start + 3), timeout=60)

    rb = ReplayBufferEnsemble(*(buffer(9, sampler=QueueSampler()) for _ in "ab"), **options)
    writers, lines = [Child(write, number) for number in (0, 1)], rb.sampler.num_buffer_sampled
    seen = torch.cat([rb.sample(4 * lines, wait=True, timeout=60)["x"].flatten() for _ in range(90 // lines)])
    for number, writer in enumerate(writers):
        writer.result()
        assert seen[seen // 1000 == number].tolist() == list(range(1000 * number, 1000 * number + 180))


def test_a_queue_of_groups_beside_demonstrations_loses_no_group_to_a_short_batch():
    def rows(start, stop):
        return numbered(start, stop, group=torch.arange(start, stop) // 2)

    (shown := buffer()).extend(rows(100, 110))
    queue = buffer(sampler=QueueSampler(group_key="group", group_size=2))
    rb = OfflineToOnlineReplayBuffer(shown, online_buffer=queue, batch_size=8)
    assert (rb.sample()[IDS] == 0).all()
    rb.extend(rows(0, 8)[[0, 1, 2, 4]])  # Four rows, but one whole group.
    with pytest.raises(NothingToSampleError, match="online buffer"):
        rb.sample()
    assert not rb.can_sample()
    rb.extend(rows(3, 4))
    assert rb.sample()["x"][4:].tolist() == [0, 1, 2, 3]
    with pytest.raises(TimeoutError):
        rb.sample(wait=True, timeout=0.01)


def test_rows_that_are_used_up_come_so_often_and_no_more():
    used = holding(prioritized(consume_after_n_samples=2), 1)
    rb = ReplayBufferEnsemble(holding(buffer(), 0), used, sample_from_all=True, batch_size=2)
    seen = [int(rb.sample()["x"][1]) for _ in range(20)]
    assert sorted(seen) == sorted([*range(100, 110)] * 2)
    assert not rb.can_sample()


def test_a_slow_queue_keeps_its_share_of_the_lines():
    queue = buffer(sampler=QueueSampler())
    rb, ids = ReplayBufferEnsemble(holding(buffer(), 0), queue, num_buffer_sampled=4), []
    for _ in range(400):
        queue.extend(numbered(0, 1))
        with contextlib.suppress(NothingToSampleError):
            while True:
                ids.append(rb.sample(4)[IDS])
    assert torch.cat(ids).float().mean() == pytest.approx(0.5, abs=0.05)


def test_a_routed_write_waits_for_every_member_before_it_writes_to_one():
    members = [TensorDictReplayBuffer(storage=LazyTensorStorage(2), sampler=QueueSampler()) for _ in range(2)]
    rb = ReplayBufferEnsemble(*members, routing_key="to")
    rb.extend(numbered(0, 3, to=torch.tensor([0, 1, 1])))
    with pytest.raises(TimeoutError, match="Nothing was written"):
        rb.extend(numbered(3, 5, to=torch.tensor([0, 1])), timeout=0.01)
    assert [len(member) for member in members] == [1, 2]
