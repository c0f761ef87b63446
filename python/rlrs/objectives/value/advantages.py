"""The estimators as TensorDict modules.

Each takes the options of ``ValueEstimatorBase`` besides its own. ``functional`` has the equations.
"""

from __future__ import annotations

import dataclasses
from typing import Any

import torch
from tensordict import TensorDictBase, is_tensor_collection
from tensordict.nn import CompositeDistribution
from tensordict.utils import NestedKey, expand_right
from torch import Tensor

from rlrs.modules._recurrent_mode import set_recurrent_mode
from rlrs.objectives._memory import as_sequences

from ._base import ValueEstimatorBase, entry, promoted, standardized
from ._checks import MismatchError
from ._networks import held_out
from .functional import (
    generalized_advantage_estimate,
    td0_return_estimate,
    td1_return_estimate,
    td_lambda_return_estimate,
    vtrace_advantage_estimate,
)

__all__ = ["GAE", "TD0Estimator", "TD1Estimator", "TDLambdaEstimator", "VTrace", "ValueEstimatorBase"]


class _ReturnEstimator(ValueEstimatorBase):
    """An estimator whose target needs only the next values. The advantage is the target less the value."""

    _min_reward_std = 1e-5

    def __init__(self, gamma: float | Tensor, average_rewards: bool, **options: Any) -> None:
        super().__init__(**options)
        self._add_constant("gamma", gamma)
        self.average_rewards = average_rewards

    def value_estimate(
        self,
        tensordict: TensorDictBase,
        target_params: TensorDictBase | None = None,
        next_value: Tensor | None = None,
        time_dim: int | None = None,
    ) -> Tensor:
        """The value target, from ``next_value`` or else from the network's values of the ``next`` entry."""
        reward_key = ("next", self.tensor_keys.reward)
        reward = entry(tensordict, reward_key)
        if self.average_rewards:
            reward = standardized(reward, self._min_reward_std)
            tensordict.set(reward_key, reward)
        if next_value is None and self.value_network is None:
            next_value = entry(tensordict, ("next", self.tensor_keys.value))
        elif next_value is None:
            next_value = self._next_values(tensordict, target_params, time_dim)
        reward, next_value = promoted(reward, next_value)
        return self._returns(tensordict, self._discount(tensordict, reward), next_value, reward, time_dim)

    def _estimate(
        self, tensordict: TensorDictBase, value: Tensor, next_value: Tensor, dim: int
    ) -> tuple[Tensor, Tensor]:
        target = self.value_estimate(tensordict, next_value=next_value, time_dim=dim)
        if value.shape != target.shape:
            raise MismatchError(
                f"{self.tensor_keys.value!r} has shape {list(value.shape)}, but the reward has shape "
                f"{list(target.shape)}. They must be the same: nothing is broadcast."
            )
        return target - value, target

    def _returns(
        self, tensordict: TensorDictBase, gamma: Tensor, next_value: Tensor, reward: Tensor, dim: int | None
    ) -> Tensor:
        raise NotImplementedError


class TD0Estimator(_ReturnEstimator):
    """One-step returns, ``r + gamma * V(next)``. The batch needs no time dimension, unless ``shifted``.

    ``average_rewards`` standardises the batch's rewards first, and writes them back.
    """

    def __init__(
        self, *, gamma: float | Tensor, value_network: Any, average_rewards: bool = False, **options: Any
    ) -> None:
        super().__init__(gamma, average_rewards, value_network=value_network, **options)

    def _returns(
        self, tensordict: TensorDictBase, gamma: Tensor, next_value: Tensor, reward: Tensor, dim: int | None
    ) -> Tensor:
        done, terminated = self._flags(tensordict)
        return td0_return_estimate(gamma, next_value, reward, terminated, done=done)


class TD1Estimator(_ReturnEstimator):
    """Monte Carlo returns, ``G[t] = r[t] + gamma * G[t+1]``, which bootstrap only where a trajectory is cut.

    ``time_dim`` is a batch dimension: by default the one named "time", or else the last.
    """

    def __init__(
        self,
        *,
        gamma: float | Tensor,
        value_network: Any,
        average_rewards: bool = False,
        time_dim: int | None = None,
        **options: Any,
    ) -> None:
        super().__init__(gamma, average_rewards, value_network=value_network, **options)
        self.time_dim = time_dim

    def _returns(
        self, tensordict: TensorDictBase, gamma: Tensor, next_value: Tensor, reward: Tensor, dim: int | None
    ) -> Tensor:
        dim = self._time_dim(tensordict, dim)
        done, terminated = self._trace_flags(tensordict, dim)
        return td1_return_estimate(gamma, next_value, reward, done, terminated, time_dim=dim)


class TDLambdaEstimator(_ReturnEstimator):
    """λ-returns, ``G[t] = r[t] + gamma * ((1 - lmbda) * V(next) + lmbda * G[t+1])``.

    ``time_dim`` is as in ``TD1Estimator``. ``vectorized`` has no effect: the scan always is.
    """

    _min_reward_std = 1e-4

    def __init__(
        self,
        *,
        gamma: float | Tensor,
        lmbda: float | Tensor,
        value_network: Any,
        average_rewards: bool = False,
        vectorized: bool = True,
        time_dim: int | None = None,
        **options: Any,
    ) -> None:
        super().__init__(gamma, average_rewards, value_network=value_network, **options)
        self._add_constant("lmbda", lmbda)
        self.vectorized = vectorized
        self.time_dim = time_dim

    def _returns(
        self, tensordict: TensorDictBase, gamma: Tensor, next_value: Tensor, reward: Tensor, dim: int | None
    ) -> Tensor:
        lmbda, dim = self._constant("lmbda", reward), self._time_dim(tensordict, dim)
        done, terminated = self._trace_flags(tensordict, dim)
        return td_lambda_return_estimate(gamma, lmbda, next_value, reward, done, terminated, time_dim=dim)


class _AdvantageEstimator(ValueEstimatorBase):
    """An estimator whose target needs the values of the steps themselves too."""

    def value_estimate(
        self,
        tensordict: TensorDictBase,
        params: TensorDictBase | None = None,
        target_params: TensorDictBase | None = None,
        time_dim: int | None = None,
        *,
        next_value: Tensor | None = None,
    ) -> Tensor:
        """The value target. ``next_value``, if given, replaces the network's values of the ``next`` entry."""
        dim = self._time_dim(tensordict, time_dim)
        if next_value is None:
            value, next_value = self._values(tensordict, params, target_params, dim)
        elif self.value_network is None:
            value = entry(tensordict, self.tensor_keys.value)
        else:
            inputs = as_sequences(self.value_network, tensordict, tensordict.exclude("next"), dim)
            with set_recurrent_mode(True):
                value = self._run(inputs, None if params is None else params.detach())
        return self._estimate(tensordict, value, next_value, dim)[1]


class GAE(_AdvantageEstimator):
    """Generalised advantage estimation: ``A[t] = r[t] + gamma * V(next) - V[t] + gamma * lmbda * A[t+1]``.

    The value target is ``A + V``. Rewards, flags, values and outputs are ``[*batch, time, features]``.

    Args:
        average_gae: standardise the advantages over the batch.
        time_dim: a batch dimension: by default the one named "time", or else the last.
        auto_reset_env: the final observation of an episode was lost to a reset, so a step that is
            ``("next", "truncated")`` bootstraps from its own value.
        vectorized: no effect: the scan always is.

    After ``set_keys(valid=key)``, steps that are false under ``key`` are padding: they cut the trace, count
    in no average, and get outputs of zero.

    >>> from tensordict import TensorDict
    >>> zeros, done = torch.zeros(2, 1), torch.tensor([[False], [True]])
    >>> after = {"state_value": zeros, "reward": torch.ones(2, 1), "done": done}
    >>> batch = TensorDict({"state_value": zeros, "next": after}, batch_size=[2])
    >>> GAE(gamma=0.5, lmbda=0.5, value_network=None)(batch)["advantage"].tolist()
    [[1.25], [1.0]]
    """

    @dataclasses.dataclass
    class _AcceptedKeys(ValueEstimatorBase._AcceptedKeys):
        valid: NestedKey | None = None

    default_keys = _AcceptedKeys

    def __init__(
        self,
        *,
        gamma: float | Tensor,
        lmbda: float | Tensor,
        value_network: Any,
        average_gae: bool = False,
        vectorized: bool | None = None,
        time_dim: int | None = None,
        auto_reset_env: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(value_network=value_network, **options)
        self._add_constant("gamma", gamma)
        self._add_constant("lmbda", lmbda)
        self.average_gae = average_gae
        self.vectorized = vectorized
        self.time_dim = time_dim
        self.auto_reset_env = auto_reset_env

    def _in_keys(self) -> list[NestedKey]:
        valid = self.tensor_keys.valid
        return super()._in_keys() + ([] if valid is None else [valid])

    def _valid(self, tensordict: TensorDictBase, shape: torch.Size) -> Tensor | None:
        key = self.tensor_keys.valid
        if key is None:
            return None
        valid = entry(tensordict, key)
        if valid.dtype != torch.bool:
            raise TypeError(f"The valid mask {key!r} has dtype {valid.dtype}, but must be torch.bool.")
        return expand_right(valid, shape)

    def _trace_flags(self, tensordict: TensorDictBase, dim: int) -> tuple[Tensor, Tensor]:
        done, terminated = super()._trace_flags(tensordict, dim)
        if self.auto_reset_env:
            terminated = self._flags(tensordict)[0]
        valid = self._valid(tensordict, done.shape)
        if valid is None:
            return done, terminated
        return done | ~valid | ~valid.roll(-1, dim), terminated | ~valid

    def _estimate(
        self, tensordict: TensorDictBase, value: Tensor, next_value: Tensor, dim: int
    ) -> tuple[Tensor, Tensor]:
        reward = entry(tensordict, ("next", self.tensor_keys.reward))
        reward, value, next_value = promoted(reward, value, next_value)
        gamma, lmbda = self._discount(tensordict, reward), self._constant("lmbda", reward)
        done, terminated = self._trace_flags(tensordict, dim)
        if self.auto_reset_env:
            truncated = entry(tensordict, ("next", "truncated"))
            reward = td0_return_estimate(gamma, value, reward, ~truncated)
        advantage, target = generalized_advantage_estimate(
            gamma, lmbda, value, next_value, reward, done, terminated, time_dim=dim
        )
        valid = self._valid(tensordict, reward.shape)
        if valid is not None:
            advantage, target = torch.where(valid, advantage, 0), torch.where(valid, target, 0)
        return standardized(advantage, 1e-4, valid) if self.average_gae else advantage, target


class VTrace(_AdvantageEstimator):
    """V-trace, for steps collected by an earlier policy.

    The batch holds the actions taken and, under the ``sample_log_prob`` key, their log-probabilities then.

    Args:
        actor_network: the policy being learnt, with a ``get_dist`` method. It gets no gradient.
        rho_thresh, c_thresh: the ceilings on the importance ratio, in the TD error and in the trace.
        average_adv: standardise the advantages over the batch.
        time_dim: a batch dimension: by default the one named "time", or else the last.
    """

    def __init__(
        self,
        *,
        gamma: float | Tensor,
        actor_network: Any,
        value_network: Any,
        rho_thresh: float | Tensor = 1.0,
        c_thresh: float | Tensor = 1.0,
        average_adv: bool = False,
        time_dim: int | None = None,
        **options: Any,
    ) -> None:
        super().__init__(value_network=value_network, **options)
        self._add_constant("gamma", gamma)
        self._add_constant("rho_thresh", rho_thresh)
        self._add_constant("c_thresh", c_thresh)
        self.actor_network = actor_network
        self.average_adv = average_adv
        self.time_dim = time_dim

    def _in_keys(self) -> list[NestedKey]:
        actor, log_prob_key = self.actor_network, self.tensor_keys.sample_log_prob
        keys = [*super()._in_keys(), log_prob_key, *actor.in_keys, *actor.dist_sample_keys]
        return list(dict.fromkeys(keys))

    def _log_probs(self, tensordict: TensorDictBase, dim: int) -> tuple[Tensor, Tensor]:
        """Of the stored actions: under the actor, and under the policy that took them."""
        actor, key = self.actor_network, self.tensor_keys.sample_log_prob
        inputs = as_sequences(actor, tensordict, tensordict.select(*actor.in_keys, strict=False), dim)
        with held_out(actor, inputs), set_recurrent_mode(True):
            dist = actor.get_dist(inputs)
            if isinstance(dist, CompositeDistribution):
                log_pi = dist.log_prob(tensordict.select(*actor.dist_sample_keys).detach())
            else:
                log_pi = dist.log_prob(entry(tensordict, actor.dist_sample_keys[0]).detach())
        log_mu = tensordict.select(*key) if isinstance(key, list) else entry(tensordict, key)
        return _joint(log_pi), _joint(log_mu).detach()

    def _estimate(
        self, tensordict: TensorDictBase, value: Tensor, next_value: Tensor, dim: int
    ) -> tuple[Tensor, Tensor]:
        # Distributions give no trailing dimension of size 1, as values have.
        log_probs = [x.unsqueeze(-1) if x.ndim < value.ndim else x for x in self._log_probs(tensordict, dim)]
        reward = entry(tensordict, ("next", self.tensor_keys.reward))
        log_pi, log_mu, value, next_value, reward = promoted(*log_probs, value, next_value, reward)
        gamma, (done, terminated) = self._discount(tensordict, reward), self._trace_flags(tensordict, dim)
        rho_max, c_max = self._constant("rho_thresh", reward), self._constant("c_thresh", reward)
        advantage, target = vtrace_advantage_estimate(
            gamma, log_pi, log_mu, value, next_value, reward, done, terminated, rho_max, c_max, dim
        )
        return standardized(advantage, 1e-5) if self.average_adv else advantage, target


def _joint(log_prob: Any) -> Tensor:
    """The log-probability of a whole action, which may come as one for each of its parts."""
    return log_prob.sum(dim="feature", reduce=True) if is_tensor_collection(log_prob) else log_prob
