"""Recurrent networks, episodes for them, and plain loops on torch's own layers to compare them with."""

import functools

import torch
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn

from rlrs.collectors import Collector
from rlrs.envs import InitTracker, SerialEnv, TransformedEnv
from rlrs.modules import GRUModule, LSTMModule, ProbabilisticActor, QValueModule
from tests.envs.toys import counter

close = functools.partial(torch.testing.assert_close, rtol=1e-4, atol=1e-5)
KINDS = {"lstm": LSTMModule, "gru": GRUModule}


def core(kind="lstm", name="", inputs=2, source="observation", **options):
    states = [f"{name}h", f"{name}c"] if kind == "lstm" else [f"{name}h"]
    written = [f"{name}features", *[("next", key) for key in states]]
    return KINDS[kind](inputs, 5, in_keys=[source, *states], out_keys=written, **options)


def head(outputs, key, name=""):
    return TensorDictModule(nn.Linear(5, outputs), [f"{name}features"], [key])


def actor(kind="lstm", **options):
    body = TensorDictSequential(core(kind, **options), head(3, "logits"))
    distribution = torch.distributions.Categorical
    return ProbabilisticActor(body, ["logits"], distribution_class=distribution, return_log_prob=True)


def critic(kind="lstm", **options):
    return TensorDictSequential(core(kind, "critic_", **options), head(1, "state_value", "critic_"))


def q_network(kind="lstm", **options):
    choice = QValueModule(action_space="categorical")
    return TensorDictSequential(core(kind, **options), head(3, "action_value"), choice)


def tracked(length=4, truncates=False):
    return TransformedEnv(counter(length, truncates), InitTracker())


def three_envs():
    """Episodes of 3, 4 and 7 steps. The first are terminated, and the others truncated."""
    return SerialEnv(3, [functools.partial(tracked, length, length > 3) for length in (3, 4, 7)])


def collected(policy, steps=10, batches=1, **options):
    """The last of some batches from ``three_envs``."""
    collector = Collector(three_envs(), policy, frames_per_batch=3 * steps, **options)
    return [collector.next() for _ in range(batches)][-1]


def layers_of(network):
    return next(each for each in network.modules() if isinstance(each, nn.RNNBase))


def advance(rnn, x, state):
    """One step of one sequence. A state is a list of ``[layers, size]``, or None for zeros."""
    if state is not None:
        state = tuple(state) if len(state) == 2 else state[0]
    y, state = rnn(x[None], state)
    return y[0], list(state) if isinstance(state, tuple) else [state]


def unrolled(network, steps):
    """The features of ``[rows, time]`` steps and of their next observations, and each step's next state."""
    module = next(each for each in network.modules() if isinstance(each, (LSTMModule, GRUModule)))
    rnn, (source, *keys, _) = layers_of(module), module.in_keys
    now, following, states = [], [], []
    for row in steps:
        for t, step in enumerate(row):
            if t == 0 or step["is_init"].all():
                state = [step[key] for key in keys] if keys[0] in step else None
            y, state = advance(rnn, step[source], state)
            now.append(y)
            states.append(state[0])
            following.append(advance(rnn, step["next", source], state)[0] if "next" in step else y)
    return [torch.stack(each).unflatten(0, steps.shape) for each in (now, following, states)]
