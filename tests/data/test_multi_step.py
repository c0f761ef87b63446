import itertools

import pytest
import torch
from tensordict import TensorDict

from rlrs.collectors import Collector
from rlrs.data import LazyTensorStorage, MultiStep, TensorDictReplayBuffer
from tests.envs.toys import Chat, assert_same, counter

FLAGS = [("next", name) for name in ("done", "terminated", "truncated")]


def random_steps(seed, shape):
    torch.manual_seed(seed)
    terminated, truncated = torch.rand(2, *shape, 1) < 0.15
    following = {
        "observation": torch.randn(*shape, 2),
        "reward": torch.randn(*shape, 1),
        "terminated": terminated,
        "truncated": truncated,
        "done": terminated | truncated,
    }
    return TensorDict(observation=torch.randn(*shape, 2), next=following, batch_size=shape)


@pytest.mark.parametrize(("seed", "n_steps"), list(enumerate([1, 2, 3, 5, 10**9])))
def test_windows_are_those_of_a_plain_loop(seed, n_steps):
    steps = random_steps(seed, (3, 12))
    steps["next", "agents"] = TensorDict(reward=torch.randn(3, 12, 2, 1), batch_size=[3, 12, 2])
    steps["next", "reward"][0, 5] = torch.nan
    steps["collector", "traj_ids"] = ids = (torch.rand(3, 12) < 0.1).cumsum(1)
    steps["collector", "mask"] = mask = torch.arange(12) < torch.tensor([[12], [7], [1]])
    before = steps.clone()
    found = MultiStep(0.9, n_steps)(steps)
    assert_same(steps, before, rtol=0, atol=0, equal_nan=True)
    for row, t in itertools.product(range(3), range(12)):
        last, own = t, steps[row]["next"]
        while last - t + 1 < n_steps and last < 11 and not own["done"][last]:
            if ids[row, last] != ids[row, last + 1] or not mask[row, last + 1]:
                break
            last += 1
        expected = own[last].clone()
        for group in [(), ("agents",)]:
            rewards = own[(*group, "reward")]
            expected[(*group, "original_reward")] = rewards[t]
            expected[(*group, "reward")] = sum(0.9 ** (k - t) * rewards[k] for k in range(t, last + 1))
        assert_same(found[row, t]["next"], expected, rtol=1e-5, atol=1e-6, equal_nan=True)
        assert found["steps_to_next_obs"][row, t] == last - t + 1


@pytest.mark.parametrize("shape", [(20,), (2, 3, 9)])
def test_all_but_the_end_flags_are_torchrls(shape):
    theirs = pytest.importorskip("torchrl.data").MultiStep(0.8, 4)(random_steps(0, shape))
    ours = MultiStep(0.8, 4)(random_steps(0, shape))
    assert_same(ours.exclude(*FLAGS), theirs.exclude(*FLAGS), rtol=1e-5, atol=1e-6)


def test_a_collectors_windows_are_those_of_an_n_step_buffer():
    def batch(**options):
        torch.manual_seed(0)
        return Collector(counter, frames_per_batch=8, **options).next()

    buffer = TensorDictReplayBuffer(storage=LazyTensorStorage(8), n_step=3, gamma=0.5)
    buffer.extend(batch())
    drawn, found = buffer.sample(64), batch(postproc=MultiStep(0.5, 3))
    assert found.names == ["time"]
    assert_same(found[drawn["index"]]["next"].exclude("original_reward"), drawn["next"])


def test_time_may_come_first_and_text_moves_with_its_step():
    steps = random_steps(1, (2, 6))
    steps["next", "words"] = [[f"{row} {t}" for t in range(6)] for row in range(2)]
    steps.names = [None, "time"]
    expected = MultiStep(0.9, 3)(steps)
    last = (torch.arange(6) + expected["steps_to_next_obs"][1] - 1).tolist()
    assert expected[1]["next", "words"] == [f"1 {t}" for t in last]
    assert_same(MultiStep(0.9, 3)(steps.transpose(0, 1)), expected.transpose(0, 1))


def test_bad_input_is_refused():
    steps, multi_step = random_steps(0, (4,)), MultiStep(0.9, 2)
    for given, error, message in [
        (steps[0], ValueError, "batch size"),
        (multi_step(steps), ValueError, "already"),
        (steps.exclude(("next", "done")), KeyError, "done"),
        (steps.exclude(("next", "reward")), KeyError, "reward"),
        (steps.clone().set(("next", "done"), torch.zeros(4, 2)), ValueError, r"\[4, 2\]"),
    ]:
        with pytest.raises(error, match=message):
            multi_step(given)
    for arguments, message in [((0, 2), "gamma"), ((3, 0.9), "gamma"), ((0.9, 0), "n_steps")]:
        with pytest.raises(ValueError, match=message):
            MultiStep(*arguments)


def test_steps_may_be_ragged():
    steps = MultiStep(0.9, 2)(Chat(3).rollout(4, break_when_any_done=False))
    assert [len(step["next", "tokens"]) for step in steps] == [3, 4, 4, 2]
