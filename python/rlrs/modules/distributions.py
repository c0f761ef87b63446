"""Action distributions."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch
from tensordict.nn import NormalParamExtractor
from tensordict.nn.distributions import Delta as _Delta
from torch import Tensor, distributions
from torch.distributions import constraints
from torch.nn.functional import softplus

from rlrs import _torch
from rlrs._arguments import require_defaults
from rlrs._capture import is_recording
from rlrs._transfer import beside
from rlrs.modules._exploration_mode import ExplorationType, exploration_type
from rlrs.modules._masked import MaskedCategorical, MaskedOneHotCategorical

__all__ = [
    "Delta",
    "IndependentNormal",
    "MaskedCategorical",
    "MaskedOneHotCategorical",
    "NormalParamExtractor",
    "OneHotCategorical",
    "TanhDelta",
    "TanhNormal",
]

# The constant terms of the normal density and of tanh's log-derivative, with their sign reversed.
_LOG_CONSTANT = 0.5 * math.log(2 * math.pi) + 2 * math.log(2)
# How near to 1 a squashed value may come, and the argument of tanh that takes it there.
_LIMIT = {
    dtype: torch.tensor(1 - torch.finfo(dtype).resolution, dtype=dtype, device="cpu").item()
    for dtype in (torch.float16, torch.bfloat16, torch.float32, torch.float64)
}
_PREIMAGE_LIMIT = {dtype: math.atanh(limit) for dtype, limit in _LIMIT.items()}


def _clamp_keeping_gradient(x: Tensor, limit: float) -> Tensor:
    if not x.requires_grad:
        return x.clamp(-limit, limit)
    value = x.detach()
    return value.clamp(-limit, limit) + (x - value)


def _number_or_tensor(value: Any, like: Tensor) -> Any:
    if isinstance(value, (int, float)):
        return value
    if isinstance(value, Tensor):
        return value
    return torch.as_tensor(value, dtype=like.dtype, device="cpu")


def _check_radius(kind: type, radius: Any, low: Any, high: Any) -> None:
    if isinstance(radius, Tensor):
        # Reading the value would break a compiled graph, or make the host wait for a GPU.
        if torch.compiler.is_compiling() or not radius.is_cpu:
            return
        if is_recording() and _torch.is_all_true((radius > 0) & (radius < math.inf)):
            return  # As in torch's distributions, this is a check that each replay makes.
        least, most = map(Tensor.item, radius.aminmax())
    else:
        least = most = radius
    if not 0 < least <= most < math.inf:
        raise ValueError(f"{kind.__name__} needs finite bounds with low < high, but got {low} and {high}.")


def check_bounds_on_device(kind: type, low: Any, high: Any) -> None:
    """For whoever keeps the bounds of ``kind`` on a GPU to call once, since no distribution reads them."""
    tensors = [bound for bound in (low, high) if isinstance(bound, Tensor)]
    if not (all(bound.is_cpu for bound in tensors) or any(bound.is_meta for bound in tensors)):
        width = torch.as_tensor(high, device="cpu") - torch.as_tensor(low, device="cpu")
        _check_radius(kind, width, low, high)


def _interval(kind: type, low: Any, high: Any, loc: Tensor) -> tuple[Any, Any, Any]:
    """``low`` and ``high``, checked and beside ``loc``, and half the distance between them."""
    low, high = _number_or_tensor(low, loc), _number_or_tensor(high, loc)
    lower, upper = beside(low, loc), beside(high, loc)
    radius = (upper - lower) * 0.5
    was_on_host = not loc.is_cpu and getattr(low, "is_cpu", True) and getattr(high, "is_cpu", True)
    _check_radius(kind, high - low if was_on_host else radius, low, high)
    return lower, upper, radius


class TanhNormal(distributions.Distribution):
    """A normal distribution squashed into an interval.

    ``a = (high + low) / 2 + (high - low) / 2 * tanh(x)``, where ``x ~ Normal(loc, scale)``.

    Args:
        loc: The mean of ``x``, ``[*batch, actions]``.
        scale: Its standard deviation: a tensor, a number, or a function of ``loc``.
        upscale: With ``tanh_loc``, the largest size of ``loc``.
        low: The lower bound: a number, or a tensor that broadcasts to ``loc``.
        high: The upper bound.
        event_dims: Over how many last dimensions ``log_prob`` sums; by default one.
        tanh_loc: Use ``upscale * tanh(loc / upscale)`` in place of ``loc``.
        safe_tanh: Keep ``tanh(x)`` just inside (-1, 1), so that log-probabilities and their gradients
            are finite at the bounds.

    >>> dist = TanhNormal(torch.zeros(2), torch.ones(2), low=0.0, high=4.0)
    >>> dist.deterministic_sample
    tensor([2., 2.])
    >>> dist.log_prob(torch.tensor([0.0, 4.0])).isfinite()
    tensor(True)
    """

    arg_constraints: ClassVar = {"loc": constraints.real, "scale": constraints.positive}
    support = constraints.real
    has_rsample = True
    num_params = 2
    loc: Tensor
    scale: Tensor

    def __init__(
        self,
        loc: Tensor,
        scale: Tensor | float | Callable[[Tensor], Tensor],
        upscale: Tensor | float = 5.0,
        low: Tensor | float = -1.0,
        high: Tensor | float = 1.0,
        event_dims: int | None = None,
        tanh_loc: bool = False,
        safe_tanh: bool = True,
    ) -> None:
        if not isinstance(loc, Tensor):
            loc = torch.as_tensor(loc, dtype=torch.get_default_dtype())
        if not isinstance(scale, Tensor):
            scale = scale(loc) if callable(scale) else torch.full_like(loc, scale)
        self.low, self.high, self._radius = _interval(TanhNormal, low, high, loc)
        self.upscale, self.tanh_loc, self.safe_tanh = upscale, tanh_loc, safe_tanh
        self._centre = self.low + self._radius
        self._rescales = isinstance(self._radius, Tensor) or self._radius != 1 or self._centre != 0
        if tanh_loc:
            upscale = beside(upscale, loc)
            loc = (loc / upscale).tanh() * upscale
        scale = beside(_number_or_tensor(scale, loc), loc)
        if isinstance(self._radius, Tensor) and self._radius.shape != loc.shape[-1:]:
            loc = torch.broadcast_tensors(loc, self._radius)[0]
        self.loc, self.scale = (
            (loc, scale) if loc.shape == scale.shape else torch.broadcast_tensors(loc, scale)
        )
        shape = self.loc.shape
        cut = len(shape) - (min(1, len(shape)) if event_dims is None else event_dims)
        if not 0 <= cut <= len(shape):
            raise ValueError(f"TanhNormal got event_dims={event_dims} for parameters of shape {list(shape)}.")
        self._batch_shape, self._event_shape = shape[:cut], shape[cut:]
        self._event_dims = tuple(range(cut - len(shape), 0))

    @property
    def root_dist(self) -> distributions.Normal:
        """The distribution of each element of ``x``."""
        return distributions.Normal(self.loc, self.scale, validate_args=False)

    @property
    def base_dist(self) -> distributions.Distribution:
        """The distribution of ``x``."""
        return distributions.Independent(self.root_dist, len(self._event_dims), validate_args=False)

    @property
    def deterministic_sample(self) -> Tensor:
        """The action at ``x = loc``, which is the median."""
        return self._squash(self.loc)

    @property
    def mode(self) -> Tensor:
        raise NotImplementedError("TanhNormal's mode has no closed form. Use ExplorationType.DETERMINISTIC.")

    def _squash(self, x: Tensor) -> Tensor:
        y = (_clamp_keeping_gradient(x, _PREIMAGE_LIMIT[x.dtype]) if self.safe_tanh else x).tanh()
        return y * self._radius + self._centre if self._rescales else y

    def _draw(self, sample_shape: Sequence[int]) -> tuple[Tensor, Tensor]:
        noise = torch.randn((*sample_shape, *self.loc.shape), dtype=self.loc.dtype, device=self.loc.device)
        return torch.addcmul(self.loc, noise, self.scale), noise

    def _log_density(self, x: Tensor, noise: Tensor) -> Tensor:
        """``log N(x) - log da/dx``, where ``log(1 - tanh(x)²) = 2 log 2 + 2x - 2 softplus(2x)``."""
        scale = self.scale * self._radius if self._rescales else self.scale
        cost = torch.addcmul(scale.log(), noise, noise, value=0.5)
        cost = cost.add(x, alpha=2).sub(softplus(x, beta=2), alpha=4)
        log_density = -_LOG_CONSTANT - cost
        return log_density.sum(self._event_dims) if self._event_dims else log_density

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return self._squash(self._draw(sample_shape)[0])

    def rsample_and_log_prob(self, sample_shape: Sequence[int] = ()) -> tuple[Tensor, Tensor]:
        """A sample and its log-probability, which is exact even where tanh saturates.

        In ``ExplorationType.RANDOM`` and without a gradient, as in a collector, it is ``log_prob(sample)``
        instead: what a loss will find for the stored sample, which no longer tells what ``x`` was.
        """
        x, noise = self._draw(sample_shape)
        action = self._squash(x)
        if not x.requires_grad and exploration_type() is ExplorationType.RANDOM:
            return action, self.log_prob(action)
        return action, self._log_density(x, noise)

    def sample_and_log_prob(self, sample_shape: Sequence[int] = ()) -> tuple[Tensor, Tensor]:
        """A sample, held constant in the gradient, and its exact log-probability."""
        x = self._draw(sample_shape)[0].detach()
        return self._squash(x), self._log_density(x, (x - self.loc) / self.scale)

    def log_prob(self, value: Tensor) -> Tensor:
        if value.shape[value.ndim - len(self._event_dims) :] != self._event_shape:
            raise ValueError(
                f"TanhNormal got a value of shape {list(value.shape)}, which does not end with its event "
                f"shape, {list(self._event_shape)}."
            )
        y = (value - self._centre) / self._radius if self._rescales else value
        x = (_clamp_keeping_gradient(y, _LIMIT[y.dtype]) if self.safe_tanh else y).atanh()
        return self._log_density(x, (x - self.loc) / self.scale)


@distributions.register_kl(TanhNormal, TanhNormal)
def _kl_between_tanh_normals(p: TanhNormal, q: TanhNormal) -> Tensor:
    # One bijection applied to both leaves the divergence as it was.
    for ours, theirs in ((p.low, q.low), (p.high, q.high)):
        if ours is not theirs and not _torch.is_all_true(torch.as_tensor(ours == theirs)):
            raise NotImplementedError("The KL divergence of two TanhNormals needs equal bounds.")
    return distributions.kl_divergence(p.base_dist, q.base_dist)


class IndependentNormal(distributions.Independent):
    """A normal distribution with independent elements, and one log-probability for each action.

    Args:
        loc, scale, upscale, tanh_loc: As in ``TanhNormal``.
        event_dim: Over how many last dimensions ``log_prob`` sums.
        **kwargs: ``validate_args``. On a GPU that is a wait, so there it is off unless it is given.

    >>> IndependentNormal(torch.zeros(5, 2), 1.0).entropy().shape
    torch.Size([5])
    """

    num_params = 2

    def __init__(
        self,
        loc: Tensor,
        scale: Tensor | float | Callable[[Tensor], Tensor],
        upscale: Tensor | float = 5.0,
        tanh_loc: bool = False,
        event_dim: int = 1,
        **kwargs: Any,
    ) -> None:
        self.upscale, self.tanh_loc = upscale, tanh_loc
        if not isinstance(scale, Tensor):
            scale = scale(loc) if callable(scale) else torch.full_like(loc, scale)
        if tanh_loc:
            upscale = beside(upscale, loc)
            loc = (loc / upscale).tanh() * upscale
        if not loc.is_cpu:
            kwargs.setdefault("validate_args", False)
        super().__init__(distributions.Normal(loc, beside(scale, loc), **kwargs), event_dim)

    @property
    def deterministic_sample(self) -> Tensor:
        return self.mean


class Delta(_Delta):
    """tensordict's distribution with all its mass on ``param``, whose ``log_prob`` is ``inf`` or ``-inf``.

    >>> Delta(torch.ones(2)).expand((3,)).sample().shape
    torch.Size([3, 2])
    """

    has_rsample = True

    def expand(self, batch_shape: Sequence[int], _instance: Any = None) -> Delta:
        param = self.param.expand(*batch_shape, *self.event_shape)
        return Delta(param, self.atol, self.rtol, torch.Size(batch_shape), self.event_shape)

    def log_prob(self, value: Tensor) -> Tensor:
        is_equal = (value - self.param).abs() < self.atol + self.rtol * self.param.abs()
        for _ in self.event_shape:
            is_equal = is_equal.all(-1)
        return torch.where(is_equal, math.inf, -math.inf).to(value.dtype)


class TanhDelta(Delta):
    """All the mass on ``(high + low) / 2 + (high - low) / 2 * tanh(param)``: a bounded deterministic action.

    Args:
        param, low, high, event_dims, safe: As ``loc``, the bounds, ``event_dims`` and ``safe_tanh`` are in
            ``TanhNormal``.
        atol, rtol: How near to the action ``log_prob`` wants a value.

    >>> TanhDelta(torch.zeros(2), low=0.0, high=4.0).sample()
    tensor([2., 2.])
    """

    def __init__(
        self,
        param: Tensor,
        low: Tensor | float = -1.0,
        high: Tensor | float = 1.0,
        event_dims: int = 1,
        atol: float = 1e-6,
        rtol: float = 1e-6,
        safe: bool = True,
    ) -> None:
        if not 0 <= event_dims <= param.ndim:
            raise ValueError(
                f"TanhDelta got event_dims={event_dims} for a param of shape {list(param.shape)}."
            )
        self.low, self.high, self._radius = _interval(TanhDelta, low, high, param)
        self.safe, cut = safe, param.ndim - event_dims
        super().__init__(param, atol, rtol, param.shape[:cut], param.shape[cut:])

    def update(self, param: Tensor) -> None:
        x = _clamp_keeping_gradient(param, _PREIMAGE_LIMIT[param.dtype]) if self.safe else param
        self.param = x.tanh() * self._radius + (self.low + self._radius)


class OneHotCategorical(distributions.Categorical):
    """A categorical distribution whose samples are one-hot int64 vectors.

    Args:
        logits: Unnormalized log-probabilities, ``[*batch, n]``.
        probs: Or probabilities.
        grad_method: Not implemented: ``rsample`` always passes the gradient straight to the probabilities.
        validate_args: Whether to check the parameters and values, as in ``torch.distributions``. On a GPU
            that is a wait, so by default only ``sample`` and ``mode`` check there, and parameters that are
            not valid make the other results NaN.

    >>> OneHotCategorical(logits=torch.tensor([0.0, 2.0, 1.0])).mode
    tensor([0, 1, 0])
    """

    num_params = 1
    _checks_actions = False

    def __init__(
        self,
        logits: Tensor | None = None,
        probs: Tensor | None = None,
        grad_method: None = None,
        validate_args: bool | None = None,
    ) -> None:
        if grad_method is not None:
            require_defaults("OneHotCategorical", grad_method=(grad_method, None))
        given = logits if probs is None else probs
        if validate_args is None and not getattr(given, "is_cpu", True):
            self._checks_actions, validate_args = self._validate_args and not given.is_meta, False  # type: ignore[union-attr]
            probs = None if probs is None else torch.where(probs >= 0, probs, math.nan)
        super().__init__(probs=probs, logits=logits, validate_args=validate_args)

    def _check_before_acting(self) -> None:
        if torch.compiler.is_compiling():
            return
        if not _torch.is_all_true(self._param == self._param):
            raise ValueError(
                "OneHotCategorical needs logits that are not NaN, or probabilities of 0 or more."
            )

    def _one_hot(self, index: Tensor) -> Tensor:
        return torch.nn.functional.one_hot(index, self._num_events)

    @property
    def mode(self) -> Tensor:
        if self._checks_actions:
            self._check_before_acting()
        return self._one_hot(self._param.argmax(-1))

    @property
    def deterministic_sample(self) -> Tensor:
        return self.mode

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        if self._checks_actions:
            self._check_before_acting()
        return self._one_hot(super().sample(torch.Size(sample_shape)))

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        """A sample, as floats, with the gradient of the probabilities."""
        if not self._checks_actions:
            return self.sample(sample_shape) + (self.probs - self.probs.detach())
        # A draw from NaN would be an assertion on the device. Such a row is NaN all the same.
        drawable = distributions.Categorical(self.probs.detach().nan_to_num(1.0), validate_args=False)
        return self._one_hot(drawable.sample(torch.Size(sample_shape))) + (self.probs - self.probs.detach())

    def log_prob(self, value: Tensor) -> Tensor:
        if value.shape[-1:] != (self._num_events,):
            raise ValueError(
                f"OneHotCategorical expects one-hot vectors of length {self._num_events}, but got shape "
                f"{list(value.shape)}. For indices, use torch.distributions.Categorical."
            )
        return super().log_prob((value.long() if value.dtype == torch.bool else value).argmax(-1))
