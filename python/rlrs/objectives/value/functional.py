"""Returns and advantages as functions of tensors.

All tensors of a call have one shape, ``[*batch, time, features]`` unless ``time_dim`` says otherwise, and
one device. ``done`` and ``terminated`` are bool; the others share a floating dtype. ``gamma``, ``lmbda``
and the V-trace ceilings are numbers, or tensors that expand to that shape.

In the equations, ``r[t]`` is ``reward``, ``V[t]`` is ``state_value``, and ``V'[t]`` is ``next_state_value``,
or zero where step ``t`` terminated, whatever stood there. A trace *ends* at a step that is ``done`` and at
the last step. ``terminated`` defaults to ``done``.
"""

from __future__ import annotations

from torch import Tensor

from rlrs._arguments import require_defaults

from ._operator import estimate

__all__ = [
    "generalized_advantage_estimate",
    "reward2go",
    "td0_advantage_estimate",
    "td0_return_estimate",
    "td1_advantage_estimate",
    "td1_return_estimate",
    "td_lambda_advantage_estimate",
    "td_lambda_return_estimate",
    "vec_generalized_advantage_estimate",
    "vec_td1_advantage_estimate",
    "vec_td1_return_estimate",
    "vec_td_lambda_advantage_estimate",
    "vec_td_lambda_return_estimate",
    "vtrace_advantage_estimate",
]


def generalized_advantage_estimate(
    gamma: float | Tensor,
    lmbda: float | Tensor,
    state_value: Tensor,
    next_state_value: Tensor,
    reward: Tensor,
    done: Tensor,
    terminated: Tensor | None = None,
    *,
    time_dim: int = -2,
) -> tuple[Tensor, Tensor]:
    """GAE (Schulman et al., 2015): the advantage ``A`` and the value target ``A + V``.

    ``A[t] = r[t] + gamma * V'[t] - V[t] + gamma * lmbda * A[t+1]``, without the last term where the trace
    ends.

    >>> import torch
    >>> zeros, done = torch.zeros(2, 1), torch.tensor([[False], [True]])
    >>> generalized_advantage_estimate(0.5, 0.5, zeros, zeros, torch.ones(2, 1), done)[0].tolist()
    [[1.25], [1.0]]
    """
    if terminated is None:
        terminated = done
    operands = (gamma, lmbda, 1.0, reward, done, terminated, state_value, next_state_value, None, None)
    advantage, target = estimate("gae", time_dim, operands)
    return advantage, target


def td0_return_estimate(
    gamma: float | Tensor,
    next_state_value: Tensor,
    reward: Tensor,
    terminated: Tensor | None = None,
    *,
    done: Tensor | None = None,
) -> Tensor:
    """One-step return: ``G[t] = r[t] + gamma * V'[t]``. A truncated step still bootstraps.

    The tensors need no time dimension. ``done`` stands in for ``terminated`` if that is not given.
    """
    if terminated is None:
        if done is None:
            raise TypeError("td0_return_estimate needs terminated, a bool tensor of the shape of reward.")
        terminated = done
    elif done is None:
        done = terminated
    operands = (gamma, 1.0, 1.0, reward, done, terminated, None, next_state_value, None, None)
    return estimate("td0", 0, operands)[0]


def td0_advantage_estimate(
    gamma: float | Tensor,
    state_value: Tensor,
    next_state_value: Tensor,
    reward: Tensor,
    done: Tensor,
    terminated: Tensor | None = None,
) -> Tensor:
    """The TD error: ``r[t] + gamma * V'[t] - V[t]``. The tensors need no time dimension."""
    if terminated is None:
        terminated = done
    operands = (gamma, 1.0, 1.0, reward, done, terminated, _given(state_value), next_state_value, None, None)
    return estimate("td0", 0, operands)[0]


def td1_return_estimate(
    gamma: float | Tensor,
    next_state_value: Tensor,
    reward: Tensor,
    done: Tensor,
    terminated: Tensor | None = None,
    rolling_gamma: bool | None = None,
    time_dim: int = -2,
) -> Tensor:
    """Monte Carlo return: ``G[t] = r[t] + gamma * G[t+1]``; ``V'[t]`` is ``G[t+1]`` at a trace's end."""
    return _td_lambda(gamma, 1.0, None, next_state_value, reward, done, terminated, rolling_gamma, time_dim)


def td1_advantage_estimate(
    gamma: float | Tensor,
    state_value: Tensor,
    next_state_value: Tensor,
    reward: Tensor,
    done: Tensor,
    terminated: Tensor | None = None,
    rolling_gamma: bool | None = None,
    time_dim: int = -2,
) -> Tensor:
    """``G[t] - V[t]``, with ``G`` from ``td1_return_estimate``."""
    value = _given(state_value)
    return _td_lambda(gamma, 1.0, value, next_state_value, reward, done, terminated, rolling_gamma, time_dim)


def td_lambda_return_estimate(
    gamma: float | Tensor,
    lmbda: float | Tensor,
    next_state_value: Tensor,
    reward: Tensor,
    done: Tensor,
    terminated: Tensor | None = None,
    rolling_gamma: bool | None = None,
    *,
    time_dim: int = -2,
) -> Tensor:
    """λ-return: ``G[t] = r[t] + gamma * ((1 - lmbda) * V'[t] + lmbda * G[t+1])``.

    Where the trace ends, ``G[t] = r[t] + gamma * V'[t]``.
    """
    return _td_lambda(gamma, lmbda, None, next_state_value, reward, done, terminated, rolling_gamma, time_dim)


def td_lambda_advantage_estimate(
    gamma: float | Tensor,
    lmbda: float | Tensor,
    state_value: Tensor,
    next_state_value: Tensor,
    reward: Tensor,
    done: Tensor,
    terminated: Tensor | None = None,
    rolling_gamma: bool | None = None,
    time_dim: int = -2,
) -> Tensor:
    """``G[t] - V[t]``, with ``G`` from ``td_lambda_return_estimate``."""
    value = _given(state_value)
    return _td_lambda(
        gamma, lmbda, value, next_state_value, reward, done, terminated, rolling_gamma, time_dim
    )


def vtrace_advantage_estimate(
    gamma: float | Tensor,
    log_pi: Tensor,
    log_mu: Tensor,
    state_value: Tensor,
    next_state_value: Tensor,
    reward: Tensor,
    done: Tensor,
    terminated: Tensor | None = None,
    rho_thresh: float | Tensor = 1.0,
    c_thresh: float | Tensor = 1.0,
    time_dim: int = -2,
) -> tuple[Tensor, Tensor]:
    """V-trace (Espeholt et al., 2018): the advantage ``A`` and the value target ``vs``.

    ``log_pi`` and ``log_mu`` are the log-probabilities of the action taken, under the policy being learnt
    and under the one that acted. With ``rho`` and ``c`` their ratio, cut at ``rho_thresh`` and ``c_thresh``::

        vs[t] = V[t] + rho[t] * (r[t] + gamma * V'[t] - V[t]) + gamma * c[t] * (vs[t+1] - V[t+1])
        A[t] = rho[t] * (r[t] + gamma * vs[t+1] - V[t])

    Where the trace ends, ``vs`` has no last term and ``A`` has ``V'[t]`` for ``vs[t+1]``.
    """
    if terminated is None:
        terminated = done
    steps = (reward, done, terminated, state_value, next_state_value, log_pi, log_mu)
    advantage, target = estimate("vtrace", time_dim, (gamma, c_thresh, rho_thresh, *steps))
    return advantage, target


def reward2go(reward: Tensor, done: Tensor, gamma: float | Tensor, *, time_dim: int = -2) -> Tensor:
    """The episode's remaining reward: ``G[t] = r[t] + gamma * G[t+1]``, or ``r[t]`` where the trace ends."""
    operands = (gamma, 1.0, 1.0, reward, done, done, None, None, None, None)
    return estimate("reward_to_go", time_dim, operands)[0]


def _given(state_value: Tensor | None) -> Tensor:
    """Without a value the back ends give the return, which must not pass for an advantage."""
    if state_value is None:
        raise TypeError("state_value must be a tensor, but got None.")
    return state_value


def _td_lambda(
    gamma: float | Tensor,
    lmbda: float | Tensor,
    value: Tensor | None,
    next_value: Tensor,
    reward: Tensor,
    done: Tensor,
    terminated: Tensor | None,
    rolling_gamma: bool | None,
    time_dim: int,
) -> Tensor:
    if rolling_gamma is not None and not rolling_gamma:
        require_defaults("TD(λ)", rolling_gamma=(rolling_gamma, None))
    if terminated is None:
        terminated = done
    operands = (gamma, lmbda, 1.0, reward, done, terminated, value, next_value, None, None)
    return estimate("td_lambda", time_dim, operands)[0]


vec_generalized_advantage_estimate = generalized_advantage_estimate
vec_td1_return_estimate = td1_return_estimate
vec_td1_advantage_estimate = td1_advantage_estimate
vec_td_lambda_return_estimate = td_lambda_return_estimate
vec_td_lambda_advantage_estimate = td_lambda_advantage_estimate
