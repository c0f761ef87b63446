"""Layers that torch lacks: noisy linear ones, and batch renormalization."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import torch
from tensordict.utils import expand_right
from torch import Tensor, nn
from torch.nn.modules.lazy import LazyModuleMixin

from rlrs._arguments import positive
from rlrs.modules._exploration_mode import ExplorationType, exploration_type

Device = torch.device | str | int | None


class NoisyLinear(nn.Linear):
    """A linear layer with ``weight = mu + sigma * epsilon``, and a bias likewise (Fortunato et al., 2018).

    ``mu`` and ``sigma`` are trained. The factorized noise ``epsilon`` stays as it is until ``reset_noise``.

    Args:
        in_features, out_features, bias, device, dtype: As in ``nn.Linear``.
        std_init: The first ``sigma``, times the square root of the layer's size.
        use_exploration_type: Add the noise in ``ExplorationType.RANDOM`` alone. With False, add it in
            training mode, and so in a loss too, which then trains ``sigma``.

    >>> network = nn.Sequential(NoisyLinear(3, 2), nn.ReLU())
    >>> network.apply(reset_noise)(torch.zeros(3)).shape
    torch.Size([2])
    """

    weight_mu: Any
    weight_sigma: Any
    weight_epsilon: Any
    bias_mu: Any
    bias_sigma: Any
    bias_epsilon: Any

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: Device = None,
        dtype: torch.dtype | None = None,
        std_init: float = 0.5,
        use_exploration_type: bool | None = True,
    ) -> None:
        nn.Module.__init__(self)  # nn.Linear would make a weight of its own.
        self.in_features, self.out_features, self.std_init = int(in_features), int(out_features), std_init
        self.use_exploration_type = use_exploration_type is None or use_exploration_type
        for name, shape in self._shapes().items():
            for part in ("mu", "sigma", "epsilon"):
                tensor = self._blank(shape, part, device, dtype) if bias or name == "weight" else None
                (self.register_buffer if part == "epsilon" else self.register_parameter)(
                    f"{name}_{part}", tensor
                )
        self.reset_parameters()
        self.reset_noise()

    def _shapes(self) -> dict[str, tuple[int, ...]]:
        return {"weight": (self.out_features, self.in_features), "bias": (self.out_features,)}

    def _blank(self, shape: tuple[int, ...], part: str, device: Device, dtype: torch.dtype | None) -> Any:
        tensor = torch.empty(shape, device=device, dtype=dtype)
        return tensor if part == "epsilon" else nn.Parameter(tensor)

    def reset_parameters(self) -> None:
        if not self.in_features:
            return
        bound = 1 / math.sqrt(self.in_features)
        nn.init.uniform_(self.weight_mu, -bound, bound)
        nn.init.constant_(self.weight_sigma, self.std_init * bound)
        if self.bias_mu is not None:
            nn.init.uniform_(self.bias_mu, -bound, bound)
            nn.init.constant_(self.bias_sigma, self.std_init / math.sqrt(self.out_features))

    def reset_noise(self) -> None:
        """Draw another ``epsilon``."""
        if not self.in_features:
            return
        draws = [torch.randn(n, device=self.weight_mu.device) for n in (self.in_features, self.out_features)]
        of_inputs, of_outputs = (draw.sign() * draw.abs().sqrt() for draw in draws)
        self.weight_epsilon.copy_(of_outputs.unsqueeze(-1) * of_inputs)
        if self.bias_mu is not None:
            self.bias_epsilon.copy_(of_outputs)

    def _is_noisy(self) -> bool:
        wanted = exploration_type() is ExplorationType.RANDOM if self.use_exploration_type else self.training
        return wanted and self.in_features > 0

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        return (
            self.weight_mu + self.weight_sigma * self.weight_epsilon if self._is_noisy() else self.weight_mu
        )

    @property
    def bias(self) -> Tensor | None:  # type: ignore[override]
        is_noisy = self.bias_mu is not None and self._is_noisy()
        return self.bias_mu + self.bias_sigma * self.bias_epsilon if is_noisy else self.bias_mu


class _LazyNoise(nn.UninitializedBuffer):
    """torch's class cannot be copied, as a loss does to make a target network."""

    def __deepcopy__(self, memo: Any) -> _LazyNoise:
        kind: Any = type(self)
        return kind(device=self.device, dtype=self.dtype)


class NoisyLazyLinear(LazyModuleMixin, NoisyLinear):
    """A ``NoisyLinear`` that takes ``in_features`` from its first call."""

    cls_to_become = NoisyLinear

    def __init__(
        self,
        out_features: int,
        bias: bool = True,
        device: Device = None,
        dtype: torch.dtype | None = None,
        std_init: float = 0.5,
        use_exploration_type: bool | None = True,
    ) -> None:
        super().__init__(0, out_features, bias, device, dtype, std_init, use_exploration_type)

    def _blank(self, shape: tuple[int, ...], part: str, device: Device, dtype: torch.dtype | None) -> Any:
        kind: Any = _LazyNoise if part == "epsilon" else nn.UninitializedParameter
        return kind(device=device, dtype=dtype)

    def initialize_parameters(self, input: Tensor) -> None:
        if not self.has_uninitialized_params():  # A state_dict has been loaded.
            self.in_features = self.weight_mu.shape[-1]
            return
        self.in_features = input.shape[-1]
        for name, tensor in (*self.named_parameters(), *self.named_buffers()):
            tensor.materialize(self._shapes()[name.partition("_")[0]])  # type: ignore[attr-defined]
        self.reset_parameters()
        self.reset_noise()


def reset_noise(layer: nn.Module) -> None:
    """Have a layer draw new noise, if it has any. For a network, call ``network.apply(reset_noise)``."""
    if hasattr(layer, "reset_noise"):
        layer.reset_noise()  # type: ignore[operator]


class BatchRenorm1d(nn.Module):
    """Batch renormalization (Ioffe, 2017) of ``[batch, features, ...]``.

    In training mode, ``y = weight * ((x - mean) / std * r + d) + bias``, with the batch's ``mean`` and
    ``std``. The constants ``r`` and ``d`` make that what the running statistics would give, within limits.
    In evaluation mode those are used alone.

    Args:
        num_features: The size of dimension 1.
        momentum: The share of each batch in the running statistics.
        eps: Added to each variance.
        max_r: ``r`` stays from ``1 / max_r`` to ``max_r``.
        max_d: ``d`` stays within ``±max_d``.
        warmup_steps: For this many batches it is plain batch normalization: ``r = 1`` and ``d = 0``.
        smooth: Bring ``r`` and ``d`` in linearly over those batches instead.
    """

    running_mean: Tensor
    running_var: Tensor
    num_batches_tracked: Tensor
    _rows: Tensor | None = None  # See ``counting_only``.

    def __init__(
        self,
        num_features: int,
        *,
        momentum: float = 0.01,
        eps: float = 1e-5,
        max_r: float = 3.0,
        max_d: float = 5.0,
        warmup_steps: int = 10000,
        smooth: bool = False,
    ) -> None:
        super().__init__()
        if not (max_r >= 1 and max_d >= 0):
            raise ValueError(f"BatchRenorm1d needs max_r >= 1 and max_d >= 0, but got {max_r} and {max_d}.")
        self.num_features = num_features = positive("num_features", num_features)
        self.momentum, self.eps, self.max_r, self.max_d = momentum, eps, max_r, max_d
        self.warmup_steps, self.smooth = warmup_steps, smooth
        self.weight, self.bias = (
            nn.Parameter(torch.ones(num_features)),
            nn.Parameter(torch.zeros(num_features)),
        )
        self.register_buffer("running_mean", torch.zeros(num_features))
        self.register_buffer("running_var", torch.ones(num_features))
        self.register_buffer("num_batches_tracked", torch.tensor(0))

    def forward(self, x: Tensor) -> Tensor:
        if x.shape[1:2] != (self.num_features,):
            raise ValueError(
                f"BatchRenorm1d expects [batch, {self.num_features}, ...], but got shape {list(x.shape)}."
            )
        x = x.movedim(1, -1)
        running_std = (self.running_var + self.eps).sqrt()
        x = self._renormalized(x, running_std) if self.training else (x - self.running_mean) / running_std
        return torch.addcmul(self.bias, self.weight, x).movedim(-1, 1)

    def _renormalized(self, x: Tensor, running_std: Tensor) -> Tensor:
        count, dims = x.numel() // self.num_features, tuple(range(x.ndim - 1))
        if count < 2:
            raise ValueError(
                f"BatchRenorm1d needs two or more values of each feature to train, but got {count}. "
                "To act on one observation, call eval() first."
            )
        correction: Tensor | float
        if self._rows is None:
            mean = x.mean(dims)
            centred = x - mean
            variance, correction = centred.square().mean(dims), count / (count - 1)
        else:
            if self._rows.shape != x.shape[:1]:
                raise ValueError(
                    f"BatchRenorm1d got {len(x)} rows, but the batch's mask has {len(self._rows)}. Remove "
                    "the masked rows from the batch, or set loss.loss_mask_key = None to count them."
                )
            real = expand_right(self._rows, x.shape)
            counted = real.sum(dims).clamp_min(1)
            mean = torch.where(real, x, 0.0).sum(dims) / counted
            centred = x - mean
            variance = torch.where(real, centred, 0.0).square().sum(dims) / counted
            correction = counted / (counted - 1).clamp_min(1)
        std = (variance + self.eps).sqrt()
        with torch.no_grad():
            r = (std / running_std).clamp(1 / self.max_r, self.max_r)
            d = ((mean - self.running_mean) / running_std).clamp(-self.max_d, self.max_d)
            if self.warmup_steps > 0:
                seen, steps = self.num_batches_tracked, self.warmup_steps
                share = (seen / steps).clamp_max(1) if self.smooth else seen >= steps
                r, d = 1 + (r - 1) * share, d * share
            self.running_mean.add_(mean - self.running_mean, alpha=self.momentum)
            self.running_var.add_(variance * correction - self.running_var, alpha=self.momentum)
            self.num_batches_tracked.add_(1)
        return torch.addcmul(d, centred, r / std)


@contextlib.contextmanager
def counting_only(rows: Tensor | None, network: nn.Module) -> Iterator[None]:
    """A context in which each ``BatchRenorm1d`` of ``network`` takes its statistics where ``rows`` is true.

    ``rows`` has one bool for each row of such a layer's input, in any shape. With None, all of them count.
    """
    layers = [] if rows is None else [each for each in network.modules() if isinstance(each, BatchRenorm1d)]
    try:
        for layer in layers:
            layer._rows = rows.reshape(-1)  # type: ignore[union-attr]
        yield
    finally:
        for layer in layers:
            del layer._rows
