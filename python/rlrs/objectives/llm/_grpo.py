"""Group relative policy optimization (Shao et al., 2024)."""

from __future__ import annotations

import dataclasses
import math
from typing import Any

import torch
from tensordict import NestedKey, TensorDict, TensorDictBase
from torch import Tensor

from rlrs.objectives import functional as F
from rlrs.objectives.batches import lookup, next_key, read
from rlrs.objectives.common import LossModule, require_defaults


def group_relative_advantage(reward: Tensor, group: Tensor | None = None) -> Tensor:
    """``(r - mean) / std`` within each group of responses; 0 in a group whose rewards are all equal.

    Args:
        reward: ``[*batch, responses]``: the last dimension is a group.
        group: Or, integers of the shape of ``reward``, equal within a group.

    >>> group_relative_advantage(torch.tensor([[0.0, 1.0, 2.0], [5.0, 5.0, 5.0]]))
    tensor([[-1.,  0.,  1.],
            [ 0.,  0.,  0.]])
    """
    if group is None:
        if reward.ndim == 0 or reward.shape[-1] < 2:
            raise ValueError(
                f"The last dimension of reward is a group, but its shape is {list(reward.shape)}. "
                "Reshape it to [prompts, responses], or pass group."
            )
        index = torch.arange(reward.numel(), device=reward.device) // reward.shape[-1]
    elif group.shape != reward.shape:
        raise ValueError(f"group has shape {list(group.shape)}, but reward has {list(reward.shape)}.")
    else:
        # A group's first place in sorted order. Unlike ``unique``, this does not wait for a GPU.
        labels = (group if group.is_floating_point() else group.long()).flatten().contiguous()
        index = torch.searchsorted(labels.nan_to_num(math.inf, math.inf, -math.inf).sort().values, labels)
        # NaN equals nothing, so each is a group by itself.
        alone = labels.numel() - (labels != labels).cumsum(0)
        index = torch.where(labels == labels, index, alone)

    def over_group(values: Tensor, reduce: str) -> Tensor:
        return values.scatter_reduce(0, index, values, reduce, include_self=False)[index]

    rewards = reward.flatten().to(torch.promote_types(reward.dtype, torch.float32))
    # Measured from the group's least reward, equal rewards are exactly zero: no rounding error is magnified.
    rewards = rewards - over_group(rewards, "amin")
    centred = rewards - over_group(rewards, "mean")
    size = over_group(torch.ones_like(rewards), "sum")
    std = (over_group(centred.square(), "sum") / (size - 1).clamp(min=1)).sqrt()
    return (centred / std.clamp(min=1e-6)).reshape(reward.shape)


def _require_language_model(name: str, network: Any) -> None:
    if not (hasattr(network, "exchange") and hasattr(network, "score")):
        raise TypeError(
            f"{name} must come from from_hf_transformers or TransformersWrapper, but got "
            f"{type(network).__name__}."
        )


def _clip_sides(epsilon: Any) -> tuple[float, float]:
    low, high = epsilon if isinstance(epsilon, (tuple, list)) else (epsilon, epsilon)
    if not (0 <= low < 1 and high >= 0):
        raise ValueError(f"clip_epsilon must be at least 0, and less than 1 below, but got {epsilon}.")
    return float(low), float(high)


class GRPOLoss(LossModule):
    """A clipped policy gradient over response tokens, with advantages relative to a group of responses.

    With ``ρ = π(token) / π_old(token)``, ``loss_objective = -min(ρ A, clip(ρ, 1 - ε, 1 + ε) A)``.

    ``A``, one for each response, is the batch's ``"advantage"``. If there is none, it is
    ``group_relative_advantage`` of ``("next", "reward")``, among the batch's rows that have the same prompt.
    Padding counts in no loss and no metric. The metrics are ``clip_fraction``, ``kl_approx`` and ``ESS``.

    Args:
        actor_network: A module from ``from_hf_transformers`` or a ``TransformersWrapper``, generating or
            scoring. It sets the keys of the tokens and old log-probabilities, and the temperature.
        clip_epsilon: ``ε``, or a pair of it for below and above. To schedule it, assign either to
            ``loss.clip_epsilon``. It is kept as ``loss.clip_epsilon_low`` and ``loss.clip_epsilon_high``.
        aggregation: "token_mean" weighs all tokens equally, "prompt_mean" all responses; "none" returns
            ``[*batch, tokens]``.
        entropy_bonus: Whether to add ``loss_entropy`` and ``entropy``.
        entropy_coeff: The weight of the entropy.
        kl_to_ref_coeff: The weight of ``loss_kl_to_ref``, the divergence from the reference model.
        kl_to_inference_coeff: The weight of ``loss_kl_to_inference``, that from the policy that generated.
        reference_network: A module like ``actor_network`` over the reference model. It is not trained, moved
            or saved with the loss. Without it, the batch must hold ``"ref_log_probs"``.
        device: Where the coefficients are kept.

    The other arguments are accepted at their defaults only.
    """

    @dataclasses.dataclass
    class _AcceptedKeys:
        advantage: NestedKey = "advantage"
        reward: NestedKey = "reward"
        # None is wherever the actor writes a response's log-probabilities.
        sample_log_prob: NestedKey | None = None
        ref_log_probs: NestedKey = "ref_log_probs"

    def __init__(
        self,
        actor_network: Any,
        *,
        clip_epsilon: float | tuple[float, float] = 0.2,
        kl_mask_threshold: float | None = None,
        aggregation: str | None = "token_mean",
        entropy_bonus: bool = True,
        samples_mc_entropy: int = 1,
        entropy_coeff: float = 0.01,
        gamma: float | None = None,
        reduction: str | None = None,
        clip_value: float | None = None,
        kl_to_ref_coeff: float | None = None,
        kl_to_inference_coeff: float | None = None,
        device: Any = None,
        masking_strategy: str = "sft",
        ref_log_prob_padding_side: str = "left",
        ref_log_prob_padding_value: float = 0.0,
        reference_network: Any = None,
    ) -> None:
        super().__init__()
        require_defaults(
            "GRPOLoss",
            kl_mask_threshold=(kl_mask_threshold, None),
            samples_mc_entropy=(samples_mc_entropy, 1),
            gamma=(gamma, None),
            reduction=(None if reduction == "mean" else reduction, None),
            clip_value=(clip_value, None),
            masking_strategy=(masking_strategy, "sft"),
            ref_log_prob_padding_side=(ref_log_prob_padding_side, "left"),
            ref_log_prob_padding_value=(ref_log_prob_padding_value, 0.0),
        )
        _require_language_model("actor_network", actor_network)
        if reference_network is not None:
            _require_language_model("reference_network", reference_network)
            if kl_to_ref_coeff is None:
                raise ValueError("Got a reference_network, and no kl_to_ref_coeff to weigh it by.")
        low, high = _clip_sides(clip_epsilon)
        self.aggregation = aggregation or "token_mean"
        if self.aggregation not in ("token_mean", "prompt_mean", "none"):
            raise ValueError(
                f"aggregation must be 'token_mean', 'prompt_mean' or 'none', got {aggregation!r}."
            )
        self.actor_network, self.entropy_bonus = actor_network, entropy_bonus
        self.__dict__["reference_network"] = reference_network
        self.register_coefficient("clip_epsilon_low", low, device)
        self.register_coefficient("clip_epsilon_high", high, device)
        self.entropy_coeff = entropy_coeff
        self.kl_to_ref_coeff, self.kl_to_inference_coeff = kl_to_ref_coeff, kl_to_inference_coeff

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "clip_epsilon":
            for side, epsilon in zip(("low", "high"), _clip_sides(value), strict=True):
                super().__setattr__(f"clip_epsilon_{side}", epsilon)
        else:
            super().__setattr__(name, value)

    def _per_response(self, tensordict: TensorDictBase, key: NestedKey) -> Tensor:
        values = read(tensordict, key)
        if math.prod(values.shape[tensordict.ndim :]) != 1:
            raise ValueError(
                f"{key!r} has shape {list(values.shape)}, but needs one value for each of the "
                f"{list(tensordict.batch_size)} responses."
            )
        return values.detach().flatten()

    def _advantage(self, tensordict: TensorDictBase, exchange: Any) -> Tensor:
        keys = self.tensor_keys
        if lookup(tensordict, keys.advantage) is not None:
            return self._per_response(tensordict, keys.advantage)
        reward, (tokens, mask) = self._per_response(tensordict, next_key(keys.reward)), exchange.prompt
        prompts, group = tokens.masked_fill(~mask, -1).unique(dim=0, return_inverse=True)
        if len(prompts) == len(group):
            raise ValueError(
                f"The batch has no {keys.advantage!r}, and no two of its rows share a prompt. Draw several "
                "responses to each prompt, and store their group_relative_advantage before sampling rows."
            )
        return group_relative_advantage(reward, group)

    @torch.no_grad()
    def _reference_log_probs(self, tensordict: TensorDictBase, exchange: Any) -> Tensor:
        if self.reference_network is None:
            return exchange.per_token(tensordict, self.tensor_keys.ref_log_probs)
        prompt, response, temperature = exchange.prompt, exchange.response, self.actor_network.temperature
        return self.reference_network.score(prompt, response, temperature=temperature).log_probs

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        actor = self.actor_network
        exchange = actor.exchange(tensordict)
        mask, lengths = exchange.response.mask, exchange.response.lengths
        padding, tokens = ~mask, lengths.sum()

        def token_mean(values: Tensor) -> Tensor:
            return values.masked_fill(padding, 0).sum() / tokens

        def aggregate(values: Tensor) -> Tensor:
            if self.aggregation == "token_mean":
                return token_mean(values)
            values = values.masked_fill(padding, 0)
            if self.aggregation == "none":
                return values.reshape(*tensordict.batch_size, values.shape[-1])
            return (values.sum(-1) / lengths.clamp(min=1)).sum() / (lengths > 0).sum()

        advantage = self._advantage(tensordict, exchange).unsqueeze(-1)
        old_key = self.tensor_keys.sample_log_prob or actor.response_log_prob_key
        old_log_probs = exchange.per_token(tensordict, old_key).detach()
        # All that checks the batch, and so waits for a GPU, comes before the pass that has gradients.
        penalties = []
        if self.kl_to_ref_coeff:
            penalties.append(("ref", self.kl_to_ref_coeff, self._reference_log_probs(tensordict, exchange)))
        log_probs, _, entropy = actor.score(exchange.prompt, exchange.response, entropy=self.entropy_bonus)

        log_ratio = log_probs - old_log_probs
        ratio = log_ratio.exp()
        low, high = self.clip_epsilon_low, self.clip_epsilon_high
        loss, clipped = F.clipped_surrogate_loss(ratio, advantage.expand_as(ratio), 1 - low, 1 + high)
        out = {"loss_objective": aggregate(loss)}

        if self.entropy_bonus:
            out["loss_entropy"] = -self.entropy_coeff * aggregate(entropy)
            out["entropy"] = token_mean(entropy.detach())
        if self.kl_to_inference_coeff is not None:
            penalties.append(("inference", self.kl_to_inference_coeff, old_log_probs))
        for name, coefficient, other in penalties:
            kl = F.kl_estimate(log_probs, other)
            out[f"loss_kl_to_{name}"] = coefficient * aggregate(kl)
            out[f"kl_to_{name}"] = token_mean(kl.detach())

        with torch.no_grad():
            out["clip_fraction"] = token_mean(clipped.float())
            out["kl_approx"] = token_mean(-log_ratio)
            out["ESS"] = token_mean(ratio).square() / token_mean(ratio.square())
        return TensorDict(out)
