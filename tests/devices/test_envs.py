import io

import pytest
import torch
from tensordict import NonTensorData, TensorDict, lazy_stack

from rlrs.data import Categorical, Composite, MultiCategorical, OneHot
from rlrs.envs import GymEnv, ParallelEnv, SerialEnv, StepCounter, TransformedEnv, check_env_specs
from rlrs.envs._frames import moved
from rlrs.envs.llm import LLMEnv
from tests.devices.device import CPU, DEVICE, assert_on, copies, syncs
from tests.devices.worlds import Fleet, MaskedFleet, actor, assert_matches, pendulum, run
from tests.envs.toys import Chat


class OnHost(Fleet):
    """It computes on the host, wherever its outputs are to go."""

    def __init__(self, device):
        super().__init__()
        self.device = device

    def _reset(self, tensordict):
        return super()._reset(tensordict if tensordict is None else tensordict.to(CPU, non_blocking=False))

    def _step(self, tensordict):
        return super()._step(tensordict.to(CPU, non_blocking=False))


ENVS = {
    "gym": pendulum,
    "gym vector": lambda device: pendulum(device, num_envs=2),
    "gym by type": lambda device: pendulum(device and device.type),
    "gym moved": lambda device: pendulum().to(device),
    "own": Fleet,
    "own single": lambda device: Fleet(device, ()),
    "own grid": lambda device: Fleet(device, (2, 2)),
    "own by mask": MaskedFleet,
    "own single by mask": lambda device: MaskedFleet(device, ()),
    "own without a device": lambda device: Fleet(device, labelled=False),
    "own on the host": OnHost,
    "serial": lambda device: SerialEnv(2, pendulum, device=device),
    "serial without buffers": lambda device: SerialEnv(2, Fleet, device=device, use_buffers=False),
    "serial of devices": lambda device: SerialEnv(2, lambda: Fleet(device)),
    "serial of both": lambda device: SerialEnv(2, [Fleet, lambda: Fleet(device)], device=device),
}


@pytest.mark.parametrize("make", ENVS.values(), ids=ENVS)
def test_rollouts_are_those_of_the_host(make):
    env, on_host = make(DEVICE), make(None)
    for options in (
        {},
        {"break_when_any_done": True},
        {"break_when_any_done": None, "break_when_all_done": True},
        {"callback": lambda env, step: None},
    ):
        assert_matches(run(env, actor(DEVICE), 5, **options), run(on_host, actor(), 5, **options))


@pytest.mark.parametrize("name", [name for name in ENVS if "without a device" not in name])
def test_single_steps_and_random_actions(name):
    env = ENVS[name](DEVICE)
    assert env.device == DEVICE
    check_env_specs(env, seed=0, break_when_any_done=False)
    step, following = env.step_and_maybe_reset(env.rand_action(env.reset()))
    assert_on([step, following, env.fake_tensordict()])
    torch.save(step.to_dict(), io.BytesIO())


def test_discrete_actions_reach_a_simulator():
    def play(device, categorical):
        env = GymEnv("CartPole-v1", device=device, categorical_action_encoding=categorical)
        env.set_seed(0)
        actions = torch.tensor([0, 1, 1, 0])
        return env.rollout(4, actions=actions if categorical else torch.eye(2, dtype=torch.int64)[actions])

    for categorical in (True, False):
        assert_matches(play(DEVICE, categorical), play(None, categorical))


def test_workers_take_and_give_rows_of_a_device():
    on_host = run(SerialEnv(1, Fleet), actor())
    for make in (Fleet, lambda: Fleet(DEVICE)):
        env = ParallelEnv(1, make, device=DEVICE)
        try:
            assert_matches(run(env, actor(DEVICE)), on_host)
        finally:
            env.close()


def test_members_on_several_devices_need_one_for_the_batch():
    with pytest.raises(ValueError, match="Pass device="):
        SerialEnv(2, [Fleet, lambda: Fleet(DEVICE)])


@pytest.mark.parametrize(
    ("kind", "options", "waits"),
    [(Fleet, {}, 1 + 9), (MaskedFleet, {}, 1 + 1), (MaskedFleet, {"allow_done_after_reset": True}, 0)],
)
@pytest.mark.parametrize("is_random", [False, True])
def test_only_flags_leave_the_device(kind, options, waits, is_random):
    env = TransformedEnv(kind(DEVICE, **options), StepCounter(3))
    policy = None if is_random else actor(DEVICE)
    run(env, policy)
    with copies() as crossed, syncs() as found:
        steps = run(env, policy, 9, set_truncated=True)
    assert_on(steps)
    assert len(found) == waits
    assert crossed["to host"] <= waits
    assert not crossed["to device"]


@pytest.mark.parametrize("kind", [Fleet, MaskedFleet])
def test_an_episode_that_ends_at_a_later_reset_is_refused(kind):
    class Stillborn(kind):
        def _reset(self, tensordict):
            fresh = super()._reset(tensordict)
            return fresh if tensordict is None else fresh.set("done", tensordict["_reset"].clone())

    with pytest.raises(RuntimeError, match="ended at its reset"):
        run(Stillborn(DEVICE), actor(DEVICE), 3)
    options = {"allow_done_after_reset": True}
    assert_matches(run(Stillborn(DEVICE, **options), actor(DEVICE)), run(Stillborn(**options), actor()))


def test_an_overridden_reset_is_called():
    class Counting(MaskedFleet):
        resets = 0

        def reset(self, *args, **kwargs):
            self.resets += 1
            return super().reset(*args, **kwargs)

    env, on_host = Counting(DEVICE), Counting()
    assert_matches(run(env, actor(DEVICE)), run(on_host, actor()))
    assert env.resets == on_host.resets > 1


def test_a_simulator_on_the_host_costs_one_transfer_each_way():
    env, policy = pendulum(num_envs=2), actor(DEVICE)
    with copies() as crossed, syncs() as found:
        steps = run(env, policy, auto_cast_to_device=True)
    assert_matches(steps, run(pendulum(num_envs=2), actor()), CPU)
    assert (crossed, len(found)) == ({"to device": 7, "to host": 7}, 7)


def test_gradients_cross_to_a_policy_on_the_device():
    def gradient(device):
        policy = actor(device)
        pendulum().rollout(3, policy, auto_cast_to_device=True)["score"].sum().backward()
        return policy.module.weight.grad.cpu()

    torch.testing.assert_close(gradient(DEVICE), gradient(CPU))


@pytest.mark.parametrize(("made", "stored"), [(DEVICE, CPU), (None, DEVICE)])
def test_a_rollout_is_stored_elsewhere(made, stored):
    on_host = run(Fleet(), actor())
    assert_matches(run(Fleet(made), actor(made), storing_device=stored), on_host, stored)
    out = on_host.to(stored).clone().zero_()
    assert_matches(run(Fleet(made), actor(made), out=out), on_host, stored)


@pytest.mark.parametrize("spec", [Categorical(3, (3,)), OneHot(3, (3, 3)), MultiCategorical([3], (3, 1))])
def test_random_actions_obey_a_mask_on_the_device(spec):
    env = Fleet(DEVICE)
    env.action_spec = spec
    step = TensorDict(action_mask=torch.eye(3, dtype=torch.bool), batch_size=[3], device=DEVICE)
    action = env.rand_action(step)["action"]
    assert_on(action)
    assert env.action_spec.to_numpy(action).flatten().tolist() == [0, 1, 2]


def test_groups_that_end_apart_reset_apart():
    class Teams(Fleet):
        def __init__(self, device):
            super().__init__(device)
            flags = Composite(done=Categorical(2, (3, 1), dtype=torch.bool), shape=(3,))
            self.done_spec = Composite(team=flags, shape=(3,))

        def _reset(self, tensordict):
            fresh = super()._reset(None if tensordict is None else tensordict["team"])
            return fresh.set(("team", "age"), self.age.clone())

        def _step(self, tensordict):
            after = super()._step(tensordict).rename_key_("terminated", ("team", "terminated"))
            return after.set(("team", "age"), self.age.clone())

    assert_matches(run(Teams(DEVICE), actor(DEVICE)), run(Teams(None), actor()))


def test_text_and_growing_entries_follow_the_device():
    steps = Chat(2).to(DEVICE).rollout(5, break_when_any_done=False)
    assert [step["next", "text"] for step in steps] == ["<x", "<xx", "<x", "<xx", "<x"]
    assert [len(step["next", "tokens"]) for step in steps] == [2, 3, 2, 3, 2]
    assert_on(list(steps))


def test_prompts_of_tokens():
    def play(device):
        env = LLMEnv(
            [[1, 2, 3], [4]],
            lambda prompt, response: len(prompt) + response.sum(),
            batch_size=2,
            from_text=False,
            device=device,
        )
        return run(env, lambda td: td.set("tokens_response", td["tokens"][:, -1:] * 2), 2)

    assert_matches(play(DEVICE), play(None))


def test_prompts_of_text():
    env = LLMEnv(["a", "bc"], lambda prompt, response: len(prompt + response), batch_size=2, device=DEVICE)
    steps = run(env, None, 2)
    assert_on(steps)
    assert steps["text"] == [["a", "a"], ["bc", "bc"]]
    assert steps["next", "reward"].flatten().tolist() == [5, 5, 6, 6]


def assorted():
    numbers = torch.arange(24).reshape(2, 3, 4)
    dtypes = (torch.bool, torch.float64, torch.uint8, torch.bfloat16, torch.int32, torch.complex64)
    entries = {str(dtype): numbers.to(dtype)[:, :, 1::2] for dtype in dtypes}
    group = TensorDict(
        turned=numbers.transpose(1, 2), wide=numbers[:, :1, :1].expand(2, 4, 5), batch_size=[2, 4]
    )
    entries |= {"empty": torch.zeros(2, 0), "group": group}
    return TensorDict(entries, [2], names=["time"])


def test_entries_cross_together_and_own_their_memory():
    given = assorted().exclude("empty")
    with copies() as crossed:
        there = moved(given, DEVICE)
        back = moved(there, CPU)
    assert crossed == {"to device": 1, "to host": 1}
    assert_matches(there, given)
    assert_matches(back, given, CPU)
    assert all(each.untyped_storage().nbytes() == each.nbytes for each in back.values(True, True))


def test_any_entry_crosses():
    given = assorted().set("text", NonTensorData("a", batch_size=[2]))
    given["ragged"] = lazy_stack([TensorDict(a=torch.ones(size)) for size in (1, 2)])
    there = moved(given, DEVICE)
    assert (there["group"].batch_size, there["empty"].shape) == ((2, 4), (2, 0))
    assert_on([there.exclude("ragged"), *there["ragged"]])
    back = moved(there, CPU)
    assert (back[1]["text"], back["ragged"][1]["a"].tolist()) == ("a", [1, 1])
    assert_on([back.exclude("ragged"), *back["ragged"]], CPU)


def keep_busy():
    square = torch.ones(4096, 4096, device=DEVICE)
    for _ in range(20):
        square = square @ square / 4096
    return square[0, 0]


@pytest.mark.cuda
@pytest.mark.parametrize("size", [4, 2**20])
def test_host_memory_can_be_reused_while_the_gpu_is_busy(size):
    given = TensorDict(a=torch.ones(size).pin_memory(), b=torch.ones(size))
    keep_busy()
    there = moved(given, DEVICE)
    given.zero_()
    assert there["a"].min().item() == there["b"].min().item() == 1


@pytest.mark.cuda
def test_rows_are_whole_when_they_reach_the_host():
    one = keep_busy()
    back = moved(TensorDict(a=one * 2, b=one * 3, large=one.expand(2**20) * 4), CPU)
    assert [each.numpy().min() for each in back.values()] == [2, 3, 4]


@pytest.mark.cuda
def test_a_seeded_check_repeats_and_restores_the_generator():
    state = torch.cuda.get_rng_state()
    first, second = Fleet(DEVICE), Fleet(DEVICE)
    check_env_specs(first, seed=1)
    assert torch.equal(torch.cuda.get_rng_state(), state)
    torch.rand(3, device=DEVICE)
    check_env_specs(second, seed=1)
    assert torch.equal(first.position, second.position)
