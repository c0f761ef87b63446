"""The Ornstein-Uhlenbeck process, whose state travels in the steps."""

import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictSequential

from rlrs.collectors import Collector
from rlrs.data import Bounded
from rlrs.envs import ExplorationType, GymEnv, InitTracker, SerialEnv, TransformedEnv, set_exploration_type
from rlrs.modules import Actor, OrnsteinUhlenbeckProcessModule


@pytest.mark.parametrize("shape", [(), (1,), (3,), (3, 2)])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"safe": False, "theta": 2.0, "mu": 0.5, "dt": 0.1, "sigma_min": 0.05, "n_steps_annealing": 3},
        {"x0": torch.tensor([0.3, -0.2]), "sigma": 3.0, "eps_init": 0.8, "annealing_num_steps": 4},
    ],
    ids=["defaults", "annealed", "shifted"],
)
def test_the_process_is_torchrls(same_as_torchrl, shape, options):
    def run(modules, data):
        module = modules.OrnsteinUhlenbeckProcessModule(data.Bounded(-1, 1, (2,)), **options)
        step, found = TensorDict(batch_size=shape), []
        for _ in range(8):
            step.update({"action": torch.randn(*shape, 2), "is_init": torch.rand(*shape, 1) < 0.2})
            found.append(module(step).clone().to_dict())
            module.step()
        with set_exploration_type(ExplorationType.DETERMINISTIC):
            return (
                found,
                module(step.set("action", torch.randn(*shape, 2))).to_dict(),
                dict(module.state_dict()),
            )

    same_as_torchrl(run)


class Stepped(GymEnv):
    def _step(self, tensordict):
        return super()._step(tensordict)


def pendulum(steps=3, kind=GymEnv, **options):
    return kind("Pendulum-v1", max_episode_steps=steps, **options)


ENVS = {
    "single": pendulum,
    "vector": lambda: pendulum(num_envs=2),
    "uneven": lambda: SerialEnv(2, [pendulum, lambda: pendulum(5)]),
    "tensordicts": lambda: SerialEnv(2, [lambda: pendulum(3, Stepped), lambda: pendulum(5, Stepped)]),
}


@pytest.mark.parametrize("kind", ENVS)
@pytest.mark.parametrize("tracked", [True, False])
@pytest.mark.parametrize("random_frames", [0, 1])
def test_each_episode_starts_afresh_and_a_batchs_end_changes_nothing(kind, tracked, random_frames):
    env = TransformedEnv(ENVS[kind](), InitTracker()) if tracked else ENVS[kind]()
    # Without randomness, the noise is a function of the episode's steps alone.
    noise = OrnsteinUhlenbeckProcessModule(env.action_spec, theta=0.5, mu=1.0, sigma=0.0, dt=1.0)
    policy = TensorDictSequential(Actor(lambda observation: 0 * observation[..., :1]), noise)
    frames = 7 * env.numel()
    collector = Collector(env, policy, frames_per_batch=frames, init_random_frames=random_frames * frames)
    steps = torch.cat([collector.next().reshape(-1, 7) for _ in range(4)], 1)[:, 7 * random_frames :]
    for row in steps:
        count = 0
        for step in row:
            count += 1
            assert step["action"].item() == pytest.approx(1 - 0.5**count)
            count *= not step["next", "done"]


def test_each_group_of_agents_has_its_own_state():
    spec, groups = Bounded(-9, 9, (2,)), {"red": 2, "blue": 3}
    policy = TensorDictSequential(
        *(OrnsteinUhlenbeckProcessModule(spec, action_key=(name, "action")) for name in groups)
    )
    step = TensorDict(
        {name: TensorDict(action=torch.zeros(2, n, 2), batch_size=[2, n]) for name, n in groups.items()}, [2]
    )
    untracked = policy(step.clone())
    assert [untracked["next", name].batch_size for name in groups] == [(2, 2), (2, 3)]
    policy(policy(step.set("is_init", torch.tensor([[True], [False]]))))
    for name, agents in groups.items():
        assert step[name, "_ou_steps"].tolist() == [[1] * agents, [2] * agents]
