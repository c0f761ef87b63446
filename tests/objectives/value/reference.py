"""The estimators as plain float64 loops, and random cases to try a back end on."""

import math

import numpy as np
import torch
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st

from rlrs.objectives.value._equations import Operands

KINDS = ["gae", "td0", "td_lambda", "vtrace", "reward_to_go"]
TOLERANCE = {torch.float64: 1e-11, torch.float32: 5e-5, torch.float16: 2e-3, torch.bfloat16: 1e-2}


def seeded(examples):
    return settings(
        max_examples=examples,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )


def _one_lane(kind, gamma, trace, rho_max, reward, done, terminated, value, next_value, log_pi, log_mu):
    steps = len(reward)
    out, target = [0.0] * steps, [0.0] * steps
    for t in reversed(range(steps)):
        goes_on = t + 1 < steps and not done[t]
        g, r, v = gamma[t], reward[t], value[t]
        n = 0.0 if terminated[t] else next_value[t]
        if kind == "reward_to_go":
            out[t] = r + (g * out[t + 1] if goes_on else 0)
        elif kind == "gae":
            out[t] = r + g * n - v + (g * trace[t] * out[t + 1] if goes_on else 0)
            target[t] = out[t] + v
        elif kind == "vtrace":
            ratio = math.exp(log_pi[t] - log_mu[t])
            rho, c = min(ratio, rho_max[t]), min(ratio, trace[t])
            target[t] = v + rho * (r + g * n - v) + (g * c * (target[t + 1] - value[t + 1]) if goes_on else 0)
            out[t] = rho * (r + g * (target[t + 1] if goes_on and not terminated[t] else n) - v)
        else:
            mixed = kind == "td_lambda" and goes_on
            target[t] = r + g * ((1 - trace[t]) * n + trace[t] * target[t + 1] if mixed else n)
            out[t] = target[t] - v
    return out, target


def plain_loop(kind, dim, operands):
    shape = operands.reward.shape
    full = [torch.as_tensor(0 if x is None else x, dtype=torch.float64).cpu().expand(shape) for x in operands]
    arrays = [x.detach().movedim(dim, -1).numpy() for x in full]
    results = np.zeros((2, *arrays[0].shape))
    for lane in np.ndindex(arrays[0].shape[:-1]):
        results[0][lane], results[1][lane] = _one_lane(kind, *(x[lane].tolist() for x in arrays))
    return [torch.from_numpy(x).movedim(-1, dim) for x in results[: 2 if kind in ("gae", "vtrace") else 1]]


def random_operands(kind, shape, dtype=torch.float32, *, seed=0, ends=0.1, factors="number", device="cpu"):
    generator = torch.Generator().manual_seed(seed)

    def uniform(low, high, shape=shape):
        values = torch.rand(shape, generator=generator, dtype=torch.float64)
        return (low + (high - low) * values).to(device, dtype)

    def factor(low, high):
        if factors == "number":
            return uniform(low, high, ()).item()
        return uniform(low, high, {"tensor": (), "per step": shape, "per feature": shape[-1:]}[factors])

    done = uniform(0, 1) < ends
    return Operands(
        gamma=factor(0.8, 1),
        trace=factor(0.7, 1),
        rho_max=factor(0.8, 1.3),
        reward=uniform(-1, 1),
        done=done,
        terminated=done & (uniform(0, 1) < 0.5),
        value=None if kind == "reward_to_go" or (kind.startswith("td") and seed % 2) else uniform(-1, 1),
        next_value=None if kind == "reward_to_go" else uniform(-1, 1),
        log_pi=uniform(-1, 0) if kind == "vtrace" else None,
        log_mu=uniform(-1, 0) if kind == "vtrace" else None,
    )


@st.composite
def cases(draw, longest=70, device="cpu"):
    """``(kind, time_dim, operands)``, with NaN wherever the next value must not be read."""
    kind = draw(st.sampled_from(KINDS))
    before = draw(st.lists(st.integers(1, 3), max_size=2))
    after = draw(st.sampled_from([[1], [1], [], [2], [9], [2, 2]]))
    shape = [*before, draw(st.integers(1, longest)), *after]
    operands = random_operands(
        kind,
        shape,
        draw(st.sampled_from([torch.float32, *TOLERANCE])),
        seed=draw(st.integers(0, 10_000)),
        ends=draw(st.sampled_from([0.1, 0, 0.5, 1])),
        factors=draw(st.sampled_from(["number", "tensor", "per step", "per feature"])),
        device=device,
    )
    if operands.next_value is not None:
        operands.next_value[operands.terminated] = math.nan
    if draw(st.booleans()):
        # This one must spoil the earlier steps of its own episode, and no others.
        operands.reward.view(-1)[draw(st.integers(0, math.prod(shape) - 1))] = math.nan
    if draw(st.booleans()):
        operands = Operands(*(torch.stack([x, x], -1)[..., 0] if torch.is_tensor(x) else x for x in operands))
    return kind, len(before) - draw(st.sampled_from([0, len(shape)])), operands


def assert_agrees(outputs, kind, dim, operands):
    dtype = operands.reward.dtype
    for got, expected in zip(outputs, plain_loop(kind, dim, operands), strict=True):
        assert got.dtype == dtype
        assert got.is_contiguous()
        tolerance = TOLERANCE[dtype]
        torch.testing.assert_close(
            got.cpu().double(), expected, rtol=tolerance, atol=tolerance, equal_nan=True
        )
