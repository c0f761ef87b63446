"""Modules that add randomness to a policy's action, and the policy that is all randomness."""

from __future__ import annotations

import math
from typing import Any

import torch
from tensordict import NestedKey, TensorDictBase, unravel_key
from tensordict.utils import expand_right
from torch import Tensor, nn

from rlrs._arguments import positive
from rlrs._transfer import beside
from rlrs.data.tensor_specs import Composite, TensorSpec
from rlrs.modules._base import HasSpec, ScheduledModule, required
from rlrs.modules._exploration_mode import ExplorationType, exploration_type

Device = torch.device | str | int | None


class _AnnealedExploration(HasSpec, ScheduledModule):
    """Perturbs the action, by an amount that falls linearly, when the mode is RANDOM or is not set."""

    def __init__(
        self,
        amount: str,
        start: float,
        end: float,
        annealing_num_steps: int,
        spec: TensorSpec | None,
        action_key: NestedKey,
        device: Device,
    ) -> None:
        super().__init__()
        if end > start or annealing_num_steps <= 0:
            raise ValueError(
                f"{type(self).__name__} needs {amount}_end <= {amount}_init and a positive "
                f"annealing_num_steps, but got {end}, {start} and {annealing_num_steps}."
            )
        self._amount, self.annealing_num_steps = amount, annealing_num_steps
        self.action_key = unravel_key(action_key)
        self.in_keys = self.out_keys = [self.action_key]
        device = getattr(spec, "device", None) if device is None else device
        for name, value in ((f"{amount}_init", start), (f"{amount}_end", end), (amount, start)):
            self.register_buffer(name, torch.tensor(float(value), device=device))
        self._set_spec(None if spec is None else spec.to(device))

    def step(self, frames: int = 1) -> None:
        """Move the schedule on by ``frames`` steps."""
        now, start, end = (getattr(self, self._amount + suffix) for suffix in ("", "_init", "_end"))
        now.sub_(start - end, alpha=frames / self.annealing_num_steps).clamp_(min=end)

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        mode = exploration_type()
        if mode is None or mode is ExplorationType.RANDOM:
            spec = self._spec[self.action_key]
            if spec is None:
                raise RuntimeError(f"{type(self).__name__} has no spec for {self.action_key!r}. Pass spec=.")
            action = required(tensordict, self.action_key, self)
            spec = spec._at_step(tensordict, action.shape)
            tensordict.set(self.action_key, self._perturb(action, spec, tensordict))
        return tensordict

    def _perturb(self, action: Tensor, spec: Any, tensordict: TensorDictBase) -> Tensor:
        raise NotImplementedError


class EGreedyModule(_AnnealedExploration):
    """With probability ``eps``, replaces a row's action by a random one. Call ``step`` to lower ``eps``.

    It acts when the exploration mode is RANDOM or is not set.

    Args:
        spec: The spec of the action, or a Composite that holds it.
        eps_init: The first ``eps``.
        eps_end: The last.
        annealing_num_steps: The number of steps from one to the other.
        action_key: Where the action is.
        action_mask_key: Where a bool mask is, whose false entries forbid actions.
        device: Where its state is kept; by default with the spec. It acts on actions wherever they are.

    >>> from rlrs.data import Categorical
    >>> greedy = EGreedyModule(Categorical(4), eps_init=1.0, eps_end=0.0, annealing_num_steps=100)
    >>> greedy.step(25)
    >>> greedy.eps
    tensor(0.7500)
    """

    def __init__(
        self,
        spec: TensorSpec | None,
        eps_init: float = 1.0,
        eps_end: float = 0.1,
        annealing_num_steps: int = 1000,
        *,
        action_key: NestedKey = "action",
        action_mask_key: NestedKey | None = None,
        device: Device = None,
    ) -> None:
        super().__init__("eps", eps_init, eps_end, annealing_num_steps, spec, action_key, device)
        self.action_mask_key = action_mask_key
        if action_mask_key is not None:
            self.in_keys = [self.action_key, action_mask_key]

    def _perturb(self, action: Tensor, spec: Any, tensordict: TensorDictBase) -> Tensor:
        key, shape = self.action_key, action.shape
        batch_dims = len(shape) - len(spec.shape)
        if batch_dims < 0 or shape[batch_dims:] != spec.shape:
            raise ValueError(
                f"The action has shape {list(shape)}, which does not end with its spec's, {list(spec.shape)}."
            )
        rows = (tensordict if isinstance(key, str) else tensordict.get(key[:-1])).batch_size
        draws = torch.rand(rows + (1,) * (len(shape) - len(rows)), device=action.device)
        explores = draws < beside(self.eps, action)
        if self.action_mask_key is None:
            random = spec.rand(shape[:batch_dims])
        else:
            mask = required(tensordict, self.action_mask_key, self)
            masked = spec.expand(shape).to(mask.device)
            masked.update_mask(mask)
            random = masked.rand()
        return torch.where(explores, beside(random, action), action)


class AdditiveGaussianModule(_AnnealedExploration):
    """Adds ``sigma * Normal(mean, std)`` to the action, and projects it onto its spec.

    It acts when the exploration mode is RANDOM or is not set. Call ``step`` to lower ``sigma``.

    Args:
        spec: The spec of the action, or a Composite that holds it. It may be assigned later.
        sigma_init: The first ``sigma``.
        sigma_end: The last.
        annealing_num_steps: The number of steps from one to the other.
        mean: The mean of the noise: a number, or a tensor with one for each element of the action.
        std: Its standard deviation, likewise.
        action_key: Where the action is.
        safe: Whether to project the action in the other modes too.
        device: Where its state is kept; by default with the spec. It acts on actions wherever they are.
    """

    def __init__(
        self,
        spec: TensorSpec | None = None,
        sigma_init: float = 1.0,
        sigma_end: float = 0.1,
        annealing_num_steps: int = 1000,
        mean: float | Tensor = 0.0,
        std: float | Tensor = 1.0,
        *,
        action_key: NestedKey = "action",
        safe: bool = False,
        device: Device = None,
    ) -> None:
        super().__init__("sigma", sigma_init, sigma_end, annealing_num_steps, spec, action_key, device)
        for name, value in (("mean", mean), ("std", std)):
            self.register_buffer(
                name, torch.as_tensor(value, dtype=self.sigma.dtype, device=self.sigma.device)
            )
        self._set_spec(self.spec, safe)

    def _perturb(self, action: Tensor, spec: Any, tensordict: TensorDictBase) -> Tensor:
        noise = torch.addcmul(beside(self.mean, action), torch.randn_like(action), beside(self.std, action))
        return spec.project(torch.addcmul(action, noise, beside(self.sigma, action)))


class OrnsteinUhlenbeckProcessModule(_AnnealedExploration):
    """Adds ``eps * x`` to the action, where ``x += theta * (mu - x) * dt + sigma * sqrt(dt) * Normal(0, 1)``.

    It acts when the exploration mode is RANDOM or is not set. Call ``step`` to lower ``eps``. The state
    travels beside the action: ``x - x0`` as ``"_ou_prev_noise"``, and the episode's steps as ``"_ou_steps"``.
    It starts again where ``is_init_key`` is true. Without that entry it is written under ``"next"`` too, so
    that a reset clears it.

    Args:
        spec: The spec of the action, or a Composite that holds it.
        eps_init: The first ``eps``.
        eps_end: The last.
        annealing_num_steps: The number of steps from one to the other.
        theta: How fast ``x`` returns to ``mu``.
        mu: The mean of ``x``: a number, or a tensor with one for each element of the action.
        sigma: The scale of the randomness at an episode's start.
        dt: The time step.
        x0: The value of ``x`` before an episode's first step, like ``mu``; by default 0.
        sigma_min: If given, ``sigma`` falls linearly to it within each episode.
        n_steps_annealing: The number of steps that this takes.
        action_key: Where the action is.
        is_init_key: Where ``InitTracker`` marks the first step of an episode.
        safe: Whether to project the action onto its spec.
        device: Where its constants are kept; by default with the spec. It acts on actions wherever they are.
    """

    def __init__(
        self,
        spec: TensorSpec,
        eps_init: float = 1.0,
        eps_end: float = 0.1,
        annealing_num_steps: int = 1000,
        theta: float = 0.15,
        mu: float | Tensor = 0.0,
        sigma: float = 0.2,
        dt: float = 0.01,
        x0: Any = None,
        sigma_min: float | None = None,
        n_steps_annealing: int = 1000,
        *,
        action_key: NestedKey = "action",
        is_init_key: NestedKey = "is_init",
        safe: bool = True,
        device: Device = None,
    ) -> None:
        super().__init__("eps", eps_init, eps_end, annealing_num_steps, spec, action_key, device)
        if not dt > 0:
            raise ValueError(f"dt is a length of time, so it must be positive, but got {dt}.")
        self.is_init_key = unravel_key(is_init_key)
        group = () if isinstance(self.action_key, str) else self.action_key[:-1]
        # The constants of the process, under the names that they have in TorchRL's state_dict.
        ou: Any = nn.Module()
        ou.register_buffer("_empty_tensor_device", self.eps.new_zeros(0))
        ou.noise_key, ou.steps_key = (unravel_key((*group, name)) for name in ("_ou_prev_noise", "_ou_steps"))
        ou.dt, ou.sigma_min = dt, sigma_min
        ou.n_steps_annealing = positive("n_steps_annealing", n_steps_annealing)
        constants = {"theta": theta, "mu": mu, "sigma": sigma, "x0": 0.0 if x0 is None else x0}
        for name, value in constants.items():
            if isinstance(value, (int, float)):
                setattr(ou, name, value)
            else:
                ou.register_buffer(name, torch.as_tensor(value).to(self.eps), isinstance(value, Tensor))
        self.ou, self.out_keys = ou, [self.action_key, ou.noise_key, ou.steps_key]
        self._set_spec(self.spec, safe)

    def _perturb(self, action: Tensor, spec: Any, tensordict: TensorDictBase) -> Tensor:
        ou, key = self.ou, self.action_key
        rows = (tensordict if isinstance(key, str) else tensordict.get(key[:-1])).batch_size
        offset, steps = tensordict.get(ou.noise_key, None), tensordict.get(ou.steps_key, None)
        if offset is None or steps is None:
            offset, steps = torch.zeros_like(action), action.new_zeros(rows, dtype=torch.int64)
        is_init = tensordict.get(self.is_init_key, None)
        if is_init is not None:
            starts = is_init.bool()
            starts = starts.flatten(len(rows)).any(-1) if starts.ndim > len(rows) else starts
            offset = offset.masked_fill(expand_right(starts, offset.shape), 0)
            steps = steps.masked_fill(expand_right(starts, rows), 0)

        theta, mu, sigma, x0 = (beside(each, action) for each in (ou.theta, ou.mu, ou.sigma, ou.x0))
        if ou.sigma_min is not None:
            progress = expand_right(steps, action.shape).to(action.dtype) / ou.n_steps_annealing
            sigma = (sigma + progress * (ou.sigma_min - sigma)).clamp_min(ou.sigma_min)
        x = offset + x0
        x = x + (mu - x) * (theta * ou.dt) + torch.randn_like(action) * (sigma * math.sqrt(ou.dt))

        tensordict.set(ou.noise_key, x - x0).set(ou.steps_key, steps + 1)
        if is_init is None:  # A selection keeps a group's batch size.
            tensordict.update({"next": tensordict.select(ou.noise_key, ou.steps_key)})
        return torch.addcmul(action, x, beside(self.eps, action))


class RandomPolicy:
    """A policy that draws each action from its spec.

    Args:
        action_spec: The spec of the action, or a Composite of several. If None, a collector supplies its
            environment's.
        action_key: Where the action of a bare spec goes.

    >>> from tensordict import TensorDict
    >>> from rlrs.data import Bounded
    >>> RandomPolicy(Bounded(-1, 1, (2,)))(TensorDict())["action"].shape
    torch.Size([2])
    """

    def __init__(self, action_spec: TensorSpec | None = None, action_key: NestedKey = "action") -> None:
        self.action_spec = None if action_spec is None else action_spec.clone()
        self.action_key = action_key

    def set_action_spec_from_env(self, env: Any) -> None:
        """Take the environment's action spec, if this policy has none."""
        if self.action_spec is None:
            self.action_spec = env.full_action_spec.clone()

    def __call__(self, td: TensorDictBase) -> TensorDictBase:
        spec, batch = self.action_spec, td.batch_size
        if spec is None:
            raise RuntimeError(
                "RandomPolicy has no spec. Pass action_spec, or call set_action_spec_from_env."
            )
        # A spec that lacks the batch's dimensions describes one row.
        rows = torch.Size() if spec.shape[: len(batch)] == batch else batch
        spec, ndim = spec._at_step(td, rows + spec.shape), len(rows) + spec.ndim
        action = spec.rand(rows[: ndim - spec.ndim])
        return td.update(action) if isinstance(spec, Composite) else td.set(self.action_key, action)
