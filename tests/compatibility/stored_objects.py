"""Objects pickled whole. ``python -m tests.compatibility.stored_objects FILE`` writes them.

Beside each pickle is what the release made of the object that it loaded from it.
"""

import copy
import gzip
import pickle
import sys

import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule

from rlrs import data, envs, modules
from rlrs.envs import transforms
from rlrs.objectives import SoftUpdate
from rlrs.objectives.value import GAE
from tests.compatibility.stored import row
from tests.objectives.algorithms import FIRST, make_batch, make_loss


def filled(cls, **options):
    rb = cls(storage=data.LazyTensorStorage(8), batch_size=4, **options)
    for number in range(11):
        rb.add(row("fixed", number).exclude("frame", ("next", "frame")).set("x", torch.ones(1) * number))
    rb.sample()
    return rb


def buffers():
    plain, scaled = (
        data.TensorDictReplayBuffer,
        transforms.Compose(transforms.RewardScaling(1, 2, in_keys=["x"]), copy.copy),
    )
    return {
        "prioritized": filled(data.TensorDictPrioritizedReplayBuffer, alpha=0.5, beta=0.25),
        "epoch": filled(plain, sampler=data.SamplerWithoutReplacement(), prefetch=2),
        "slices": filled(plain, sampler=data.PrioritizedSliceSampler(8, 1, 1, slice_len=2)),
        "slice epoch": filled(plain, sampler=data.SliceSamplerWithoutReplacement(slice_len=2)),
        "steps": filled(plain, n_step=2, gamma=0.5, frame_stack={"x": 2}, generator=torch.Generator()),
        "limiter": filled(plain, rate_limiter=data.RateLimiter(1, 2, slack=20)),
        "cap": filled(data.RateLimitedReplayBuffer, samples_per_insert=0.8),
        "transform": filled(plain, transform=scaled),
    }


def use_buffer(rb):
    batch, ready = rb.sample(), torch.tensor(rb.can_sample())
    return batch.auto_batch_size_(0).set("ready", ready).set("slot", torch.tensor(rb.add(rb[0])))


def environments():
    steps = transforms.Compose(
        transforms.ObservationNorm(1.0, 2.0, in_keys=["observation"]),
        transforms.CatFrames(2, dim=-1, in_keys=["observation"]),
        transforms.RewardScaling(0, 2),
        transforms.RewardClipping(-9, 9),
        transforms.RewardSum(),
        transforms.StepCounter(3),
        transforms.InitTracker(),
        transforms.DoubleToFloat(),
        transforms.RenameTransform(["observation"], ["copy"], create_copy=True),
        transforms.CatTensors(["copy"], "joined"),
        transforms.VecNorm(["joined"]),
    )
    return {
        "gym": envs.GymEnv("CartPole-v1"),
        "transformed": envs.TransformedEnv(envs.GymEnv("Pendulum-v1"), steps),
    }


def use_environment(env):
    env.set_seed(0)
    return env.rollout(5, break_when_any_done=False)


def policies():
    box, choice = data.Bounded(-1, 2, [2]), data.OneHot(2)
    head = torch.nn.Sequential(modules.MLP(3, 4, num_cells=[4]), modules.NormalParamExtractor())
    actor = modules.ProbabilisticActor(
        TensorDictModule(head, ["observation"], ["loc", "scale"]),
        ["loc", "scale"],
        spec=box,
        distribution_class=modules.TanhNormal,
        return_log_prob=True,
    )
    critic = modules.ValueOperator(modules.MLP(3, 1, num_cells=[4]))
    trunk = TensorDictModule(torch.nn.Linear(3, 3), ["observation"], ["observation"])
    return {
        "shared": modules.ActorValueOperator(trunk, actor, critic),
        "greedy": modules.QValueActor(modules.MLP(3, 2, num_cells=[4]), spec=choice),
        "epsilon": modules.EGreedyModule(box, eps_init=0.5),
        "noise": modules.AdditiveGaussianModule(box),
        "bounds": modules.TanhModule(["action"], spec=box),
        "estimator": GAE(gamma=0.9, lmbda=0.8, value_network=critic),
    }


def use_policy(policy):
    after = {"observation": torch.rand(4, 3), "reward": torch.rand(4, 1), "done": torch.rand(4, 1) < 0.3}
    with envs.set_exploration_type(envs.ExplorationType.RANDOM):
        return policy(
            TensorDict(observation=torch.rand(4, 3), action=torch.rand(4, 2), next=after, batch_size=4)
        )


def losses():
    made = {name: make_loss(name).make_value_estimator(gamma=0.9) for name in FIRST}
    return {
        name: (name, loss, SoftUpdate(loss, tau=0.5) if name == "sac" else None)
        for name, loss in made.items()
    }


def use_loss(parts):
    name, loss, updater = parts
    if updater is not None:
        updater.step()
    return loss(make_batch(name))


KINDS = {
    "buffer": (buffers, use_buffer),
    "environment": (environments, use_environment),
    "policy": (policies, use_policy),
    "loss": (losses, use_loss),
}


def result(kind, pickled):
    loaded = pickle.loads(pickled.numpy().tobytes())
    torch.manual_seed(0)
    return KINDS[kind][1](loaded).detach().to_dict()


def write(file):
    stored = {}
    for kind, (make, _) in KINDS.items():
        for name, made in make().items():
            pickled = torch.frombuffer(bytearray(pickle.dumps(made)), dtype=torch.uint8)
            stored[f"{kind}: {name}"] = kind, pickled, result(kind, pickled)
    with gzip.GzipFile(file, "wb", mtime=0) as opened:
        torch.save(stored, opened, _use_new_zipfile_serialization=False)


if __name__ == "__main__":
    write(sys.argv[1])
