"""What takes stored steps for a sequence never joins two that do not follow each other."""

import pytest
import torch
from tensordict import TensorDict

from rlrs.collectors import Collector
from rlrs.collectors.utils import split_trajectories
from rlrs.data import (
    LazyTensorStorage,
    PrioritizedSampler,
    ReplayBuffer,
    SamplerWithoutReplacement,
    SliceSampler,
    TensorDictReplayBuffer,
)
from rlrs.envs import CatFrames, Compose, RewardSum, SerialEnv, TransformedEnv
from tests.data.replay.test_links import env

KINDS = pytest.mark.parametrize("kind", [ReplayBuffer, TensorDictReplayBuffer])
STEP = torch.tensor([0, 1])


def collector(envs=2, steps=3, length=1000, **options):
    return Collector(SerialEnv(envs, lambda: env(length)), frames_per_batch=envs * steps, **options)


def stack():
    return CatFrames(2, -1, ["observation"], ["stack"])


def filled(kind, rows, transform=None, **options):
    generator = torch.Generator().manual_seed(0)
    rb = kind(storage=LazyTensorStorage(500), transform=transform or stack(), generator=generator, **options)
    rb.extend(rows)
    return rb


def stacked(batch):
    """How many stacks hold the step before. All the others must repeat their own."""
    change = batch["stack"][..., 2:] - batch["stack"][..., :2]
    follows = (change == STEP).all(-1)
    assert (follows | (change == 0).all(-1)).all()
    return int(follows.sum())


@KINDS
@pytest.mark.parametrize("length", [9, 1000])
@pytest.mark.parametrize("absent", [(), ("collector",), ("collector", ("next", "observation"))])
def test_cat_frames_refuses_rows_that_were_drawn_one_by_one(kind, length, absent):
    rows = collector(1, 200, length).next()[0].exclude(*absent)
    for options in [
        {},
        {"sampler": SamplerWithoutReplacement()},
        {"sampler": PrioritizedSampler(500, 0.5, 0.5)},
        {"transform": Compose(lambda batch: batch, stack())},
        {"transform": lambda batch: stack()(batch)},
    ]:
        with pytest.raises(ValueError, match="frame_stack"):
            filled(kind, rows, **options).sample(32)


def test_cat_frames_refuses_such_rows_when_it_is_called_by_hand():
    rb = filled(TensorDictReplayBuffer, collector(1, 200).next()[0], lambda batch: batch)
    for batch in (rb.sample(32), rb.sample(32).reshape(4, 8), rb[torch.tensor([7, 3, 90, 41])]):
        with pytest.raises(ValueError, match="frame_stack"):
            stack()(batch)


@KINDS
def test_cat_frames_stacks_rows_that_are_consecutive(kind):
    steps = collector(4, 50).next()
    rows = steps.reshape(-1)
    assert stacked(filled(kind, rows)[:]) == stacked(filled(kind, rows.exclude("collector"))[:]) == 4 * 49
    assert stacked(filled(kind, rows.exclude(("next", "observation")))[:]) == 4 * 49
    assert stacked(filled(kind, steps).sample(3)) == 3 * 49
    assert stacked(filled(kind, rows, sampler=SamplerWithoutReplacement(shuffle=False)).sample(20)) == 19
    for layout in ("flat", "batch_time"):
        sampler = SliceSampler(slice_len=4, output_layout=layout)
        assert stacked(filled(kind, rows, sampler=sampler).sample(64)) >= 48


@pytest.mark.parametrize("layout", ["flat", "batch_time"])
@pytest.mark.parametrize("strict", [True, False])
def test_cat_frames_stacks_slices_of_interleaved_rows_without_next_values(layout, strict):
    rows = collector(3, 40, 7).next().transpose(0, 1).reshape(-1).exclude(("next", "observation"))
    sampler = SliceSampler(slice_len=4, output_layout=layout, strict_length=strict)
    assert stacked(filled(TensorDictReplayBuffer, rows, sampler=sampler).sample(64)) == 48


def test_reward_sum_on_stored_steps_equals_the_live_one():
    base = SerialEnv(2, [lambda: env(3), lambda: env(7)])
    live = TransformedEnv(base, RewardSum()).rollout(17, break_when_any_done=False)
    offline, expected = RewardSum([("next", "reward")], ["sum"]), live["next", "episode_reward"]
    assert torch.equal(offline(live.copy())["sum"], expected)
    assert torch.equal(offline(live.transpose(0, 1))["sum"], expected.transpose(0, 1))
    with pytest.raises(ValueError, match="consecutive"):
        filled(ReplayBuffer, live.reshape(-1), lambda rows: offline(rows.refine_names("time"))).sample(32)


def assert_whole(split):
    steps = split["observation"].diff(dim=1)
    assert (steps[split["collector", "mask"][:, 1:]] == STEP).all()


@pytest.mark.parametrize("options", [{}, {"set_truncated": True}])
@pytest.mark.parametrize("steps", [1, 3])
def test_the_pieces_of_a_trajectory_come_together(options, steps):
    source = collector(steps=steps, **options)
    batches = [source.next(), source.next()]
    expected = torch.cat(batches, 1)["observation"]
    for joined in (torch.cat([batch.reshape(-1) for batch in batches]), torch.cat(batches)):
        split = split_trajectories(joined)
        if steps > 1 or not options:
            assert torch.equal(split["observation"], expected)
        assert_whole(split)


def test_ids_alone_bring_them_together_in_the_order_of_their_first_steps():
    split = split_trajectories(TensorDict(traj_ids=[7, 7, 2, 7, 5, 2], t=torch.arange(1, 7), batch_size=6))
    assert split["t"].tolist() == [[1, 2, 4], [3, 6, 0], [5, 0, 0]]


@pytest.mark.parametrize("join", [torch.cat, torch.stack, lambda parts: torch.cat(parts, -1)])
def test_equal_ids_of_two_collectors_stay_apart(join):
    split = split_trajectories(join([collector().next(), collector().next()]))
    assert split.shape == (4, 3)
    assert_whole(split)


def test_environments_without_ids_stay_apart_when_flattened_or_transposed():
    steps = collector(track_traj_ids=False).next()
    for batch in (steps.reshape(-1), steps.transpose(0, 1)):
        assert torch.equal(split_trajectories(batch)["observation"], steps["observation"])


def test_a_plain_buffers_slices_of_rows_without_next_values_are_stacked_each_by_itself():
    rb = ReplayBuffer(
        storage=LazyTensorStorage(50),
        sampler=SliceSampler(slice_len=3),
        transform=CatFrames(2, -1, in_keys=["t"]),
    )
    done = torch.zeros(50, 1, dtype=torch.bool)
    rb.extend(TensorDict(t=torch.arange(50.0)[:, None], next={"done": done}, batch_size=50))
    assert rb.sample(30)["t"].diff().reshape(10, 3).tolist() == [[0, 1, 1]] * 10


@pytest.mark.parametrize("size", [1, 2, 64])
def test_no_uniform_draw_passes_for_a_slice(size):
    rb = TensorDictReplayBuffer(storage=LazyTensorStorage(50), transform=CatFrames(2, -1, in_keys=["t"]))
    t, ends = torch.arange(50.0)[:, None], torch.arange(50)[:, None] % 2 == 1
    rb.extend(TensorDict(t=t, next={"t": t + 1, "done": ends, "truncated": ends}, batch_size=50))
    for _ in range(30):
        with pytest.raises(ValueError, match="frame_stack"):
            rb.sample(size)


def test_an_entry_that_is_derived_anew_for_each_batch_splits_no_trajectory():
    t = torch.arange(12.0)[:, None]
    after = {"observation": t + 1, "latent": (t + 1) * (t // 4 + 1), "done": t < 0}
    steps = TensorDict(observation=t, latent=t * (t // 4 + 1), traj_ids=[0] * 12, next=after, batch_size=12)
    assert split_trajectories(steps).shape == (1, 12)
