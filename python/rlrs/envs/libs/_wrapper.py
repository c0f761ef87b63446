"""An environment that holds a simulator."""

from __future__ import annotations

from typing import Any

from rlrs.envs.common import EnvBase

_READ_HOOKS = ("read_action", "read_obs", "read_reward", "read_done", "_output_transform", "_build_env")


class Wrapper(EnvBase):
    """Holds a simulator as ``_env``, whose public attributes it shows as its own."""

    def __init__(self, env: Any, shape: tuple[int, ...], batch_size: Any = None, **kwargs: Any) -> None:
        if batch_size is not None and tuple(batch_size) != shape:
            raise ValueError(f"This simulator has batch size {list(shape)}, but got batch_size={batch_size}.")
        for name in _READ_HOOKS:
            if hasattr(type(self), name):
                raise NotImplementedError(
                    f"{type(self).__name__} defines {name}, which rlrs never calls. Wrap the simulator, "
                    "override _step and _reset, or use a Transform."
                )
        super().__init__(batch_size=shape, **kwargs)
        self.__dict__["_env"] = env

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name.startswith("_") or not hasattr(self.__dict__.get("_env"), name):
                raise
            return getattr(self.__dict__["_env"], name)

    def close(self, *, raise_if_closed: bool = True) -> None:
        if not self.is_closed:
            self.is_closed = True
            self._env.close()
