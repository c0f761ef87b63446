"""Making an environment, here or in a worker."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from rlrs.envs.common import EnvBase, TransformedEnv
from rlrs.envs.transforms import VecNorm

__all__ = ["EnvCreator"]


def make_env(maker: Any, kwargs: Mapping[str, Any] | None = None) -> EnvBase:
    """The environment that ``maker`` is, or returns."""
    if isinstance(maker, EnvBase):
        if kwargs:
            raise ValueError(
                "create_env_kwargs are for a function that makes an environment, but got one made."
            )
        return maker
    is_function = isinstance(maker, type) or (callable(maker) and not hasattr(maker, "reset"))
    env = maker(**(kwargs or {})) if is_function else maker
    if not isinstance(env, EnvBase):
        raise TypeError(
            "Expected an environment from rlrs.envs, or a function that makes one, but got "
            f"{type(env).__module__}.{type(env).__name__}. Wrap a Gymnasium environment in GymWrapper."
        )
    return env


def one_each(name: str, value: Any, count: int) -> list[Any]:
    """``value`` for each of ``count`` workers, unless it is a list with an item for each."""
    if not isinstance(value, Sequence) or isinstance(value, str):
        return [value] * count
    if len(value) != count:
        raise ValueError(f"{name} has {len(value)} items, but there are {count} workers.")
    return list(value)


def _running_statistics(env: EnvBase) -> list[VecNorm]:
    return [module for module in env.modules() if isinstance(module, VecNorm)]


class EnvCreator:
    """Makes environments that agree with each other, in any process.

    It makes one at once. The later ones start from that one's ``state_dict``, such as the statistics of an
    ``ObservationNorm``.

    Args:
        create_env_fn: A function that makes an environment. A lambda will do.
        create_env_kwargs: Its arguments, as are ``**kwargs``.
        share_memory: All the environments update the same ``VecNorm`` statistics.
    """

    def __init__(
        self,
        create_env_fn: Callable[..., EnvBase],
        create_env_kwargs: Mapping[str, Any] | None = None,
        share_memory: bool = True,
        **kwargs: Any,
    ) -> None:
        self.create_env_fn = create_env_fn
        self.create_env_kwargs = {**(create_env_kwargs or {}), **kwargs}
        first = make_env(create_env_fn, self.create_env_kwargs)
        try:
            self._shared = [norm._share() for norm in _running_statistics(first)] if share_memory else []
            self._state = first.state_dict()
        finally:
            first.close()

    def __call__(self, **kwargs: Any) -> EnvBase:
        env = make_env(self.create_env_fn, {**self.create_env_kwargs, **kwargs})
        if self._state:
            env.load_state_dict(self._state, strict=False)
        for norm, shared in zip(_running_statistics(env), self._shared, strict=False):
            norm._attach(*shared)
        return env

    def state_dict(self) -> dict[str, Any]:
        """That of an environment made now, in TorchRL's layout. Shared statistics are not copied."""
        with contextlib.closing(self()) as env:
            state = env.state_dict()
        for name, module in env.named_modules():
            if isinstance(module, VecNorm):
                state[f"{name}._extra_state"] = module._named_sums()
        prefix = "transform." if isinstance(env, TransformedEnv) else ""
        return {key.removeprefix(prefix): value for key, value in state.items()}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Start later environments from it. Shared statistics change in those that exist, too."""
        with contextlib.closing(self()) as env:
            env.load_state_dict(state_dict)
            self._state = env.state_dict()
