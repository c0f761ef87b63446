"""Hindsight. An achieved goal here is ``[episode, step]``, so each new goal shows which row it came from."""

import contextlib
import copy
import gc
import json
import multiprocessing
import pickle
import random
import runpy
import signal
import time
import weakref
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from tensordict import TensorDict

import rlrs
from rlrs import data
from rlrs.data import HERReplayBuffer, HindsightStrategy, LazyTensorStorage
from tests.data.replay.damage import patch
from tests.data.replay.rows import Child, in_child

STRATEGIES = ["future", "final", "episode", "random"]
ARRIVED = ("next", "achieved_goal")
STORED_REWARD = -7.0
GOAL_AND_GOT = {"goal_key": "goal", "achieved_goal_key": "got", "strategy": "final", "her_ratio": 1}


def episode(name, length, start=0, stop=None, **extra):
    t = torch.arange(start, length if stop is None else stop)
    achieved, desired = torch.stack([torch.full_like(t, name), t], 1).float(), torch.full((len(t), 2), -1.0)
    following = {
        "achieved_goal": achieved + torch.tensor([0, 1]),
        "desired_goal": desired.clone(),
        "reward": torch.full((len(t), 1), STORED_REWARD),
        "done": (t == length - 1)[:, None],
    }
    rows = {"at": achieved.long(), "achieved_goal": achieved, "desired_goal": desired, "next": following}
    return TensorDict(rows | extra, [len(t)])


def reward(steps):
    """It depends on the step and on both copies of the goal."""
    return 100 * steps["desired_goal"][:, 1] + steps["next"]["desired_goal"][:, 1] - steps["at"][:, 1] / 2


def buffer(lengths=(), capacity=100, reward_fn=reward, **kwargs):
    kwargs.setdefault("storage", LazyTensorStorage(capacity))
    rb = HERReplayBuffer(reward_fn, **kwargs)
    for name, length in enumerate(lengths):
        rb.extend(episode(name, length))
    return rb


def is_relabelled(batch):
    return batch["desired_goal"][..., 0] >= 0


def pairs(batch):
    """For each relabelled row, its episode and step and those of its goal, after checking all the rest."""
    goals, changed = batch["desired_goal"], is_relabelled(batch)
    assert torch.equal(goals, batch["next", "desired_goal"])
    expected = torch.where(changed, 101 * goals[..., 1] - batch["at"][..., 1] / 2, STORED_REWARD)
    assert torch.equal(batch["next", "reward"][..., 0], expected)
    return list(map(tuple, torch.cat([batch["at"], goals.long()], -1)[changed].tolist()))


def allowed(stored, strategy):
    """Every pair that the strategy can make of these (episode, step)s."""
    last = {name: max(t for own, t in stored if own == name) for name, _ in stored}
    fits = {
        "future": lambda name, t, own, u: own == name and u >= t,
        "final": lambda name, t, own, u: own == name and u == last[name],
        "episode": lambda name, t, own, u: own == name,
        "random": lambda *_: True,
    }[strategy]
    return {(*row, *goal) for row in stored for goal in stored if fits(*row, *goal)}


def stored(rb):
    return list(map(tuple, rb.storage[:]["at"].tolist()))


@pytest.mark.parametrize("achieved_key", ["achieved_goal", ARRIVED])
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_goals_and_rewards_have_torchrls_distribution(strategy, achieved_key):
    theirs = pytest.importorskip("torchrl.data")
    found = []
    for library in (data, theirs):
        seen = []
        rb = library.HERReplayBuffer(
            lambda steps, seen=seen: seen.append(steps) or reward(steps)[:, None],
            storage=library.LazyTensorStorage(20),
            strategy=strategy,
            achieved_goal_key=achieved_key,
        )
        rb.extend(torch.cat([episode(0, 3), episode(1, 1), episode(2, 9, stop=2)]))
        torch.manual_seed(0)
        batch = rb.sample(20_001)
        shapes = [
            {key: (each.shape, each.dtype) for key, each in td.items(True, True)}
            for td in (batch, seen[0].exclude("index"))
        ]
        found.append((shapes, Counter(pairs(batch))))
    (our_shapes, ours), (their_shapes, theirs) = found
    assert our_shapes == their_shapes
    assert (set(ours), ours.total()) == (set(theirs), 16_000)
    assert all(abs(ours[pair] - count) < 5 * (2 * count) ** 0.5 for pair, count in theirs.items())


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("kind", [LazyTensorStorage, data.ListStorage])
def test_goals_follow_interleaved_open_and_overwritten_episodes(strategy, kind):
    chance, rb = random.Random(1), buffer(storage=kind(14), strategy=strategy, her_ratio=1)
    torch.manual_seed(0)
    # Each environment's episode, its length and its next step. The first never ends.
    envs, names = [[0, 10**6, 0], [1, 3, 0], [2, 7, 0]], iter(range(3, 10**6))
    for turn in range(25):
        for _ in range(chance.choice([1, 1, 3, 20])):
            name, length, t = envs[env := chance.randrange(3)]
            rb.extend(episode(name, length, t, stop := min(length, t + chance.randint(1, 2))), stream=env)
            envs[env] = [name, length, stop] if stop < length else [next(names), chance.randint(1, 9), 0]
        before = rb.storage[:].clone()
        assert set(pairs(rb.sample(3000))) == allowed(stored(rb), strategy)
        assert (rb.storage[:] == before).all()
        if turn == 12:
            rb.empty()


def test_evicted_rows_give_no_goals():
    rb = buffer(storage=data.ListStorage(1000, max_bytes=2000), strategy="episode", her_ratio=1)
    for t in range(0, 30, 3):
        rb.extend(episode(0, 99, t, t + 3))
        assert set(pairs(rb.sample(2000))) == allowed(stored(rb), "episode")
    assert len(rb) < 15


def test_a_batch_of_environments_has_an_episode_for_each():
    rb = buffer(storage=LazyTensorStorage(100, ndim=2), her_ratio=1)
    for t in (0, 2):
        rb.extend(torch.stack([episode(env, 4, t, t + 2) for env in range(3)]))
    assert set(pairs(rb.sample(2000))) == allowed(stored(rb), "future")


def test_an_episode_that_never_ends_gives_goals_from_all_over_it():
    rb = buffer(capacity=50_000, her_ratio=1)
    for start in range(0, 120_000, 20_000):
        rb.extend(episode(0, 10**9, start, start + 20_000))
        t, goal = np.array(pairs(rb.sample(4000))).T[1::2]
        share = (goal - t + 0.5) / (start + 20_000 - t)
        assert ((share > 0) & (share < 1)).all()
        assert np.histogram(share, 4, (0, 1))[0].min() > 850


def test_every_position_of_an_ordered_epoch_is_as_likely_to_be_relabelled():
    rb = buffer([10], sampler=data.SamplerWithoutReplacement(shuffle=False), batch_size=7, her_ratio=0.5)
    torch.manual_seed(0)
    epochs = [list(rb) for _ in range(300)]
    assert {tuple(len(pairs(batch)) for batch in epoch) for epoch in epochs} == {(3, 1)}
    assert torch.cat(epochs[0])["index"].tolist() == list(range(10))
    shares = torch.stack([is_relabelled(epoch[0]) for epoch in epochs]).float().mean(0)
    assert (shares - 3 / 7).abs().max() < 0.11


def test_a_share_too_small_for_a_row_leaves_the_batch_alone():
    rb = buffer([5], reward_fn=lambda steps: 1 / 0, her_ratio=0.2)
    assert pairs(rb.sample(4)) == []


def test_priorities_belong_to_the_drawn_rows():
    rb = buffer([4, 4], capacity=8, sampler=data.PrioritizedSampler(8, alpha=1, beta=1, eps=0))
    batch = rb.sample(200)
    assert torch.equal(batch["at"], rb.storage[batch["index"]]["at"])
    rb.extend(episode(2, 2))
    rb.update_tensordict_priority(batch.set("td_error", (batch["index"] == 5) * 3.0))
    assert rb.sampler.priorities.tolist() == [1, 1, 0, 0, 0, 3, 0, 0]
    drawn = {pair for pair in allowed(stored(rb), "future") if pair[0] == 2 or pair[:2] == (1, 1)}
    assert set(pairs(rb.sample(1000))) == drawn


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("kind", [LazyTensorStorage, data.ListStorage])
@pytest.mark.parametrize("shape", [{}, {"pad_output": True}, {"output_layout": "batch_time"}], ids=str)
def test_a_slice_has_one_goal_which_is_chosen_from_its_last_step(strategy, kind, shape):
    sampler = data.SliceSampler(slice_len=3, strict_length=False, **shape)
    rb = buffer([5, 2, 3], storage=kind(20), sampler=sampler, strategy=strategy, her_ratio=0.5)
    torch.manual_seed(0)
    batch = rb.sample(3000).reshape(-1)
    pairs(batch)
    rows, found, slices = torch.cat([batch["at"], batch["desired_goal"].long()], 1).tolist(), set(), 0
    while rows:
        length = 2 if rows[0][0] == 1 and not shape else 3
        steps, rows = rows[:length], rows[length:]
        assert len({tuple(step[2:]) for step in steps}) == 1
        if steps[-1][2] >= 0:
            found, slices = found | {tuple(steps[-1])}, slices + 1
    ends = {(0, 2), (0, 3), (0, 4), (1, 1), (2, 2)}
    assert (found, slices) == ({pair for pair in allowed(stored(rb), strategy) if pair[:2] in ends}, 500)


def test_a_slice_across_episodes_has_a_goal_in_each():
    sampler = data.SliceSampler(slice_len=4, across_episodes=True, output_layout="batch_time")
    rb = buffer([3, 1, 5, 2], sampler=sampler, her_ratio=0.5)
    batch = rb.sample(2000)
    assert set(pairs(batch)) <= allowed(stored(rb), "future")
    assert Counter(is_relabelled(batch).sum(1).tolist()) == {0: 250, 4: 250}
    batch = batch[is_relabelled(batch)[:, 0]]
    goes_on = batch["at"][..., 0].diff() == 0
    assert torch.equal((batch["desired_goal"].diff(dim=1) == 0).all(-1), goes_on)
    assert not goes_on.all()


def test_rows_that_were_written_without_links_give_goals_too():
    plain = data.TensorDictReplayBuffer(storage=LazyTensorStorage(12))
    both = torch.stack([episode(name, 9, episode=torch.full((9,), name)) for name in range(2)], 1)
    plain.extend(both[:4].reshape(-1))
    rb = buffer(storage=plain.storage)
    assert set(pairs(rb.sample(2000))) == allowed(stored(rb), "future")
    plain.extend(both[4:].reshape(-1))
    assert set(pairs(rb.sample(2000))) == allowed(stored(rb), "future")


def test_an_achieved_goal_that_has_been_updated_is_the_one_given():
    rb = buffer([4], strategy="final", her_ratio=1)
    assert {goal for *_, goal in pairs(rb.sample(9))} == {3}
    rb.set_at_("achieved_goal", torch.tensor([[0.0, 8.0]]), torch.tensor([3]))
    assert {goal for *_, goal in pairs(rb.sample(9))} == {8}


def test_a_batch_of_one_slice_is_relabelled_as_often_as_asked():
    rb = buffer([9], sampler=data.SliceSampler(num_slices=1))
    torch.manual_seed(0)
    assert 210 < sum(bool(pairs(rb.sample(4))) for _ in range(300)) < 270


@pytest.mark.parametrize("sampler", [None, lambda: data.SliceSampler(slice_len=2)])
@pytest.mark.parametrize("once", [None, ["achieved_goal", "desired_goal"]])
def test_an_n_step_return_is_summed_again_for_the_new_goal(sampler, once):
    lengths, settings = [7, 2, 1], {"n_step": 3, "gamma": 0.5, "store_once": once, "sampler": sampler}
    rb = buffer(lengths, achieved_goal_key=ARRIVED, **settings)
    batch = rb.sample(300)
    assert is_relabelled(batch).sum() == 240
    assert torch.equal(batch["desired_goal"], batch["next", "desired_goal"])
    columns = batch["at"], batch["desired_goal"], batch["next", "reward"], batch["next", "achieved_goal"]
    for (name, t), (own, goal), (found,), arrived in zip(*(each.tolist() for each in columns), strict=True):
        window = range(t, min(t + 3, lengths[name]))
        rewards = [STORED_REWARD if own < 0 else 101 * goal - step / 2 for step in window]
        assert found == sum(0.5**k * each for k, each in enumerate(rewards))
        assert arrived == [name, window[-1] + 1]
        assert own < 0 or (own == name and t < goal <= lengths[name])


def test_a_stacked_goal_has_the_new_one_in_every_frame():
    def of_stacks(steps):
        assert torch.equal(steps["achieved_goal"][:, 0, 1], (steps["at"][:, 1] - 1).clamp(min=0).float())
        return steps["desired_goal"].sum((1, 2))

    stacks = {"desired_goal": 3, "achieved_goal": 2}
    rb = buffer([4], reward_fn=of_stacks, frame_stack=stacks, strategy="final", her_ratio=1)
    batch = rb.sample(20)
    assert (batch["desired_goal"] == torch.tensor([0, 3])).all()
    assert batch["next", "desired_goal"].tolist() == [[[0, 3]] * 3] * 20
    assert batch["next", "reward"].tolist() == [[9]] * 20


def test_keys_may_be_nested_and_a_goal_may_be_a_group():
    plain = episode(0, 5)
    group = lambda goal: {"name": goal[:, 0].long(), "step": goal[:, 1:].double()}  # noqa: E731
    seen = {"got": group(plain["achieved_goal"]), "want": group(plain["desired_goal"])}
    flags = {"over": torch.tensor([0, 1, 0, 0, 0]).bool(), "terminated": torch.tensor([0, 0, 0, 1, 0]).bool()}
    rb = buffer(
        reward_fn=lambda steps: steps["seen", "want", "step"].repeat(1, 2),
        goal_key=["seen", "want"],
        achieved_goal_key=(("seen",), "got"),
        reward_key="r",
        end_key=("flags", "over"),
        strategy="FINAL",
        her_ratio=np.float32(1),
    )
    rb.extend(TensorDict({"t": torch.arange(5), "seen": seen, "flags": flags, "r": torch.zeros(5, 2)}, [5]))
    batch = rb.sample(50)
    last = torch.tensor([1, 1, 3, 3, 4])[batch["t"], None]
    assert torch.equal(batch["seen", "want", "step"], last.double())
    assert torch.equal(batch["r"], last.repeat(1, 2).float())
    assert not batch["seen", "want", "name"].any()
    assert "next" not in batch


@pytest.mark.parametrize("layout", [None, "padded", "jagged"])
@pytest.mark.parametrize("kind", [data.ListStorage, data.LazyStackStorage])
def test_rows_that_differ_are_relabelled_in_any_layout(kind, layout):
    rb = buffer(storage=kind(20))
    for name in range(3):
        rb.extend(episode(name, 3, tokens=torch.full((3, name + 1), name)))
    batch = rb.sample(500, layout=layout)
    if layout == "jagged":
        keys = "at", "desired_goal", ("next", "desired_goal"), ("next", "reward")
        dense = {key: torch.stack(batch[key].unbind()) for key in keys}
        batch = TensorDict(dense, [500])
    found = pairs(batch)
    assert (set(found), len(found)) == (
        allowed([(name, t) for name in range(3) for t in range(3)], "future"),
        400,
    )


def test_episodes_may_have_goals_of_their_own_size():
    rb = buffer(storage=data.ListStorage(9), reward_fn=lambda steps: steps["goal"].sum(1), **GOAL_AND_GOT)
    for size in (1, 3):
        for t in range(2):
            done = {"done": torch.tensor(t == 1), "reward": torch.zeros(1)}
            rb.add({"goal": torch.zeros(size), "got": torch.full((size,), t + 1.0), "next": done})
    for row in rb.sample(30):
        assert row["goal"].tolist() == [2] * len(row["got"])
        assert row["next"]["reward"].tolist() == [2 * len(row["got"])]


def test_numpy_batches_have_a_numpy_reward_function():
    def of_arrays(steps):
        assert type(steps["next"]["desired_goal"]) is np.ndarray
        return reward(steps)

    batch = buffer([3, 3], reward_fn=of_arrays, output="numpy").sample(500)
    assert type(batch["next"]["reward"]) is np.ndarray
    assert len(pairs(TensorDict(batch, [500]))) == 400


@pytest.mark.parametrize("sampler", [None, lambda: data.SliceSampler(slice_len=2)])
def test_a_batch_is_relabelled_in_out(sampler):
    rb = buffer([4, 6], sampler=sampler)
    out = rb.sample(40)
    torch.manual_seed(0)
    expected, memory = rb.sample(40), out["next", "reward"].data_ptr()
    torch.manual_seed(0)
    assert (rb.sample(40, out=out) == expected).all()
    assert (len(pairs(out)), out["next", "reward"].data_ptr()) == (32, memory)


@pytest.mark.parametrize("kind", [LazyTensorStorage, data.ListStorage])
def test_compressed_goals_are_read_and_replaced(kind):
    once = {"store_once": ["achieved_goal"]} if kind is LazyTensorStorage else {}
    keys = ["achieved_goal", "desired_goal"]
    rb = buffer([5, 4, 6], storage=kind(12), compress=keys, achieved_goal_key=ARRIVED, **once)
    arrived = {(*rest, goal + 1) for *rest, goal in allowed(stored(rb), "future")}
    assert set(pairs(rb.sample(3000))) == arrived


@pytest.mark.parametrize(
    "sampler",
    [
        lambda: data.PromptGroupSampler(num_groups=1, group_key="number"),
        lambda: data.StalenessAwareSampler(version_key="number"),
    ],
    ids=["groups", "staleness"],
)
def test_rows_that_are_chosen_by_their_entries_are_relabelled(sampler):
    rb = buffer(sampler=sampler, her_ratio=0.5, strategy="final")
    rb.extend(episode(0, 4, number=torch.zeros(4, dtype=torch.int64)))
    assert [goal for *_, goal in pairs(rb.sample(4))] == [3, 3]


def test_a_queue_gives_each_row_once_and_a_failed_reward_uses_none():
    rb = buffer([5, 3], capacity=8, sampler=data.QueueSampler(), strategy="final", her_ratio=1)
    rb.reward_fn = lambda steps: 1 / 0
    with pytest.raises(ZeroDivisionError):
        rb.sample(4)
    rb.reward_fn = reward
    assert pairs(rb.sample(4)) == [(0, t, 0, 4) for t in range(4)]
    rb.extend(episode(2, 4))
    lasts = [(0, 4, 0, 4), *((1, t, 1, 2) for t in range(3)), *((2, t, 2, 3) for t in range(4))]
    assert pairs(rb.sample(8)) == lasts


@pytest.mark.parametrize("settings", [{"consume_after_n_samples": 1}, {"sampler": data.ConsumingSampler}])
def test_rows_that_are_consumed_get_goals_of_their_episodes(settings):
    rb = buffer(capacity=12, strategy="episode", her_ratio=1, **settings)
    for first in range(0, 20, 2):
        for name in (first, first + 1):
            rb.extend(episode(name, 4))
        found = pairs(rb.sample(4)) + pairs(rb.sample(4))
        assert sorted(pair[:2] for pair in found) == [(first + k, t) for k in range(2) for t in range(4)]
        assert all(name == own for name, _, own, _ in found)


def test_a_member_of_an_ensemble_relabels_its_own_rows():
    members = buffer([4], her_ratio=1), buffer([4], her_ratio=0)
    batch = data.ReplayBufferEnsemble(*members, sample_from_all=True).sample(20)
    assert [len(pairs(part)) for part in batch.reshape(2, 10)] == [10, 0]


def test_damaged_links_give_an_error_or_some_stored_goal(tmp_path):
    rb = buffer([5, 6, 4], storage=data.LazyMemmapStorage(12, scratch_dir=tmp_path), strategy="episode")
    goals, chance, file = set(stored(rb)), random.Random(0), tmp_path / "table.rlrs"
    whole = file.read_bytes()
    start = whole.rindex(b'{"settings"')
    layout = json.JSONDecoder().raw_decode(whole[start:].decode("latin-1"))[0]["layout"]
    body = -(-whole.index(b"\0", start) // 4096) * 4096
    found = set()
    for _ in range(100):
        place = body + chance.randrange(12) * layout["stride"] + chance.choice([8, layout["check"] + 4])
        patch(tmp_path, place, chance.choice([0, 1, 2, 3, 11, 2**31, 2**32 - 1]).to_bytes(4, "little"))
        with contextlib.suppress(data.DamagedTableError, data.NothingToSampleError):
            found.update(pairs(rlrs.open(tmp_path, reward_fn=reward).sample(50)))
        if chance.random() < 0.2:
            patch(tmp_path, body, whole[body:])
    assert {pair[2:] for pair in found} == goals
    assert any(name != own for name, _, own, _ in found), "no link was damaged"


def test_transforms_see_the_new_goal_and_reward():
    def join(batch):
        return batch.set("both", torch.cat([batch["desired_goal"], batch["next", "reward"]], 1))

    batch = buffer([5], transform=join).sample(50)
    assert len(pairs(batch)) == 40
    assert torch.equal(batch["both"], join(batch.clone())["both"])


def test_seeded_draws_repeat_with_prefetch_and_differ_from_each_other():
    def draws(**kwargs):
        rb = buffer([9, 9], batch_size=50, generator=torch.Generator().manual_seed(3), **kwargs)
        return [pairs(rb.sample()) for _ in range(5)]

    assert draws() == draws() == draws(prefetch=3)
    assert len(set(map(tuple, draws()))) == 5


class First(data.Sampler):
    def sample(self, storage, batch_size):
        return torch.zeros(batch_size, dtype=torch.int64), {}


def test_the_rows_of_a_users_sampler_get_new_goals_at_each_draw():
    rb = buffer([9], sampler=First(), her_ratio=1)
    torch.manual_seed(0)
    assert {pairs(rb.sample(1))[0] for _ in range(100)} == {(0, 0, 0, goal) for goal in range(9)}


def test_settings_can_change_between_batches():
    rb = buffer([4], batch_size=100, prefetch=2)
    assert len(pairs(rb.sample())) == 80
    rb.her_ratio, rb.strategy = 0.5, "final"
    assert [goal for *_, goal in pairs(rb.sample())] == [3] * 50
    rb.reward_fn = lambda steps: torch.ones(len(steps), dtype=torch.bool)
    assert rb.sample()["next", "reward"].unique().tolist() == [STORED_REWARD, 1]
    with pytest.raises(ValueError, match="her_ratio"):
        rb.her_ratio = 4
    assert (rb.her_ratio, rb.strategy, f"{rb.strategy}") == (0.5, HindsightStrategy.FINAL, "final")


def test_a_buffer_whose_reward_function_leads_to_it_is_collected():
    class Agent:
        def reward(self, steps):
            return reward(steps)

    agent = Agent()
    agent.rb = buffer([3], reward_fn=agent.reward)
    assert pairs(agent.rb.sample(5))
    alive = weakref.ref(agent)
    del agent
    gc.collect()
    assert alive() is None


@pytest.mark.parametrize("way", ["dumps", "state_dict", "pickle", "deepcopy", "set_storage"])
def test_a_restored_buffer_finds_the_goals_of_its_new_rows(way, tmp_path):
    source, rb = buffer([5, 6, 4], capacity=12, her_ratio=1), buffer([12], capacity=12, her_ratio=1)
    assert pairs(source.sample(9)) != pairs(rb.sample(9))
    if way == "dumps":
        source.dumps(tmp_path)
        rb.loads(tmp_path)
    elif way == "state_dict":
        rb.load_state_dict(source.state_dict())
    elif way == "set_storage":
        rb.set_storage(source.storage)
    else:
        rb = copy.deepcopy(source) if way == "deepcopy" else pickle.loads(pickle.dumps(source))
    assert set(pairs(rb.sample(3000))) == allowed(stored(source), "future")


def test_open_needs_the_reward_function_and_remembers_the_rest(tmp_path):
    storage = data.LazyMemmapStorage(20, scratch_dir=tmp_path)
    buffer([4], storage=storage, strategy="final", her_ratio=0.5, achieved_goal_key=ARRIVED, batch_size=10)
    with pytest.raises(TypeError, match=r"stores no code. Pass reward_fn="):
        rlrs.open(tmp_path)
    rb = rlrs.open(tmp_path, reward_fn=reward)
    assert (type(rb), [goal for *_, goal in pairs(rb.sample())]) == (HERReplayBuffer, [4] * 5)
    assert len(pairs(rlrs.open(tmp_path, reward_fn=reward, her_ratio=1).sample())) == 10


def write_and_sample(rb):
    rb.extend(episode(1, 3))
    return set(pairs(rb.sample(1000)))


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_another_process_writes_and_samples(method):
    rb = buffer()
    rb.extend(episode(0, 9, stop=2))
    rb.sample(5)
    found = in_child(write_and_sample, rb, context=multiprocessing.get_context(method))
    assert found == allowed(stored(rb), "future") == set(pairs(rb.sample(1000)))


def write_for_ever(rb, first):
    """Two environments in turn. A goal is wide, and the same throughout, so that a torn one shows."""
    for name in range(first, first + 10**5, 2):
        both = torch.stack([episode(name, 12), episode(name + 1, 12)], 1)
        both["got"] = (both["at"] @ torch.tensor([16, 1]))[..., None].repeat(1, 1, 256)
        both["goal"] = torch.full_like(both["got"], -1)
        for t in range(0, 12, 4):
            rb.extend(both[t : t + 4].reshape(-1), stream=torch.arange(8) % 2)


@pytest.mark.parametrize(
    ("kind", "strategy", "once"),
    [
        (LazyTensorStorage, "episode", None),
        (LazyTensorStorage, "future", ["achieved_goal"]),
        (data.ListStorage, "episode", None),
    ],
)
def test_goals_are_whole_and_true_beside_writers_that_are_stopped_and_killed(kind, strategy, once):
    settings = GOAL_AND_GOT | {"strategy": strategy, "store_once": once}
    rb = buffer(storage=kind(48), reward_fn=lambda steps: steps["goal"][:, 0] % 16, **settings)

    def check(size):
        batch = rb.sample(size, wait=True, timeout=60)
        goal, (name, t) = batch["goal"][:, 0], batch["at"].T
        assert (batch["goal"] == goal[:, None]).all()
        assert ((goal < 0) | ((goal // 16 == name) & ((goal % 16 >= t) | (strategy != "future")))).all()
        assert torch.equal(batch["next", "reward"][:, 0], torch.where(goal < 0, STORED_REWARD, goal % 16))
        return int((goal >= 0).sum())

    relabelled = 0
    for turn in range(3):
        writers = [Child(write_for_ever, rb, (2 * turn + each) * 10**5) for each in range(2)]
        try:
            written, deadline = rb.write_count, time.monotonic() + 60
            while rb.write_count < written + 1500:
                relabelled += check(256)
                assert time.monotonic() < deadline
            writers[0].signal(signal.SIGSTOP)
            relabelled += sum(check(256) for _ in range(10))
        finally:
            for writer in writers:
                writer.kill()
    assert relabelled > 1000
    assert check(500) == 500


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"reward_fn": None}, TypeError, "reward_fn must be a function"),
        ({"her_ratio": 1.5}, ValueError, "from 0 to 1"),
        ({"her_ratio": float("nan")}, ValueError, "from 0 to 1"),
        ({"her_ratio": "0.5"}, TypeError, "must be a number"),
        ({"strategy": "past"}, ValueError, "one of.*future"),
        ({"goal_key": 3}, TypeError, "A key is"),
        ({"goal_key": "achieved_goal"}, ValueError, "two entries"),
        ({"reward_key": "reward", "n_step": 2, "gamma": 1}, ValueError, "n_step sums only"),
        ({"goal_key": "goal"}, ValueError, 'needs "goal" in its rows.*Nothing was written'),
        ({"end_key": "over"}, ValueError, 'needs "over" in its rows'),
        ({"reward_fn": lambda steps: None}, TypeError, "returned NoneType"),
        ({"reward_fn": lambda steps: torch.tensor(1.0)}, ValueError, r"shape \[\] for 8 steps.*\[8, 1\]"),
        ({"reward_fn": lambda steps: torch.ones(8, 8)}, ValueError, r"shape \[8, 8\] for 8 steps"),
        ({"reward_fn": lambda steps: torch.ones(1, 8)}, ValueError, r"shape \[1, 8\] for 8 steps"),
        ({"reward_fn": lambda steps: torch.ones(8) * 1j}, ValueError, "real numbers"),
        ({"reward_fn": lambda steps: steps["absent"]}, KeyError, "absent"),
        ({"reward_key": ("next", "done")}, ValueError, "cannot hold: it is bool"),
        ({"reward_key": "next"}, ValueError, "no tensor there"),
        ({"achieved_goal_key": ("next", "reward")}, ValueError, "must have one shape"),
    ],
)
def test_bad_input_is_named(arguments, error, message):
    with pytest.raises(error, match=message):
        buffer([5], **arguments).sample(10)


def test_goals_and_rewards_are_converted_only_where_they_fit():
    weight = torch.ones(1, requires_grad=True)
    for form in (lambda r: r.double(), lambda r: r.numpy(), lambda r: r.tolist(), lambda r: r * weight):
        rb = buffer(reward_fn=lambda steps, form=form: form(reward(steps)), achieved_goal_key="at")
        rb.extend(episode(0, 5))
        assert len(pairs(rb.sample(10))) == 8
    rb = buffer(goal_key="at")
    rb.extend(episode(0, 5, achieved_goal=torch.full((5, 2), 0.5)))
    with pytest.raises(ValueError, match="float32 that int64 cannot hold"):
        rb.sample(10)


def test_rows_that_show_no_end_of_an_episode_are_refused():
    rb = buffer()
    rb.extend(episode(0, 5).rename_key_(("next", "done"), "done"))
    with pytest.raises(ValueError, match=r"Cannot tell this buffer's episodes apart.*end_key"):
        rb.sample(10)


def test_parts_that_cannot_give_true_goals_are_refused():
    class Own(data.ListStorage):
        def __len__(self):
            return 0

    class Slices(data.SliceSampler):
        def sample(self, storage, batch_size):
            return super().sample(storage, batch_size)

    with pytest.raises(NotImplementedError, match="HERReplayBuffer needs rows in a table"):
        buffer(storage=Own(5))
    with pytest.raises(NotImplementedError, match="HERReplayBuffer gives a slice one goal"):
        buffer(sampler=Slices(slice_len=2))
    with pytest.raises(NotImplementedError, match=r"rules out.*hindsight"):
        buffer(writer=data.TensorDictMaxValueWriter(rank_key="at"))
    with pytest.raises(NotImplementedError, match="hindsight, where it has a group_key"):
        buffer(sampler=data.QueueSampler(group_key="episode", group_size=4))


@pytest.mark.long
def test_the_example_learns_with_hindsight_and_runs_without():
    main = runpy.run_path(str(Path(__file__).parents[3] / "examples" / "hindsight.py"))["main"]
    with torch.random.fork_rng():
        (learnt,), (untrained,) = main(["--frames=6400"]), main(["--frames=320", "--no-hindsight"])
    assert learnt > 0.2 > 0.05 > untrained


def test_a_goal_key_under_next_replaces_the_goal_at_the_root_too():
    rb = buffer([9], goal_key=("next", "desired_goal"), her_ratio=1)
    batch = rb.sample(20)
    assert is_relabelled(batch).all()
    assert batch["desired_goal"].equal(batch["next", "desired_goal"])


def test_no_single_relabelled_row_is_written_back_but_rows_read_by_index_are():
    rb = buffer([9], her_ratio=1)
    row = rb.sample(2)[0]
    with pytest.raises(ValueError, match="hindsight"):
        rb[row["index"]] = row
    some = rb[[1, 2]]
    some["next", "reward"] += 5
    rb[[1, 2]] = some
    assert rb[1:3]["next", "reward"].equal(some["next", "reward"])


def test_repr_shows_each_option_once():
    shown = repr(buffer([9], her_ratio=0, compress=["desired_goal"]))
    assert shown.endswith("\n)")
    assert [shown.count(words) for words in ("her_ratio=0.0", "compress=['desired_goal']")] == [1, 1]
