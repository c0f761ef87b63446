"""The transform that adds what an environment renders to its observations."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from tensordict import NonTensorData
from torch import Tensor

from rlrs.data.tensor_specs import Composite, NonTensor, Unbounded
from rlrs.envs import Transform
from rlrs.envs._frames import as_keys


class PixelRenderTransform(Transform):
    """Calls the environment's ``render`` after each reset and step, and stores the image.

    Args:
        out_keys: One key; by default, "pixels".
        preproc: A function of what was rendered, whose result is stored instead.
        as_non_tensor: Store it as non-tensor data, of any shape. By default that is done if a batch renders
            a single image.
        render_method: The name of the method.
        pass_tensordict: Give the method the step's outputs, as an environment without state needs.
        **kwargs: Go to the method.
    """

    def __init__(
        self,
        out_keys: Any = None,
        preproc: Callable[[Any], Any] | None = None,
        as_non_tensor: bool | None = None,
        render_method: str = "render",
        pass_tensordict: bool = False,
        **kwargs: Any,
    ) -> None:
        keys = as_keys("pixels" if out_keys is None else out_keys)
        if len(keys) != 1:
            raise RuntimeError(f"PixelRenderTransform writes one entry, but got out_keys={keys}.")
        super().__init__([], keys)
        self.preproc, self.as_non_tensor, self.kwargs = preproc, as_non_tensor, kwargs
        self.render_method, self.pass_tensordict = render_method, pass_tensordict
        self._enabled = True
        self._image_spec: Any = None

    @property
    def enabled(self) -> bool:
        return self._enabled

    def switch(self, mode: str | bool | None = None) -> None:
        """Turn rendering "on" or "off"; by default, the other way. While it is off, there is no entry."""
        if not (mode in (None, "on", "off") or isinstance(mode, bool)):
            raise ValueError(f'mode must be "on", "off" or a bool, but got {mode!r}.')
        self._enabled = not self._enabled if mode is None else mode in ("on", True)
        self._specs_changed()

    def set_container(self, container: Any) -> None:
        super().set_container(container)
        self._image_spec = None

    def _render(self, outputs: Any) -> Any:
        if self.parent is None:
            raise RuntimeError("PixelRenderTransform works only inside a TransformedEnv.")
        method = getattr(self.parent, self.render_method, None)
        if not callable(method):
            raise ValueError(f"The environment has no method {self.render_method!r}. Pass render_method.")
        image = method(outputs, **self.kwargs) if self.pass_tensordict else method(**self.kwargs)
        if image is None or (isinstance(image, (list, tuple)) and any(each is None for each in image)):
            raise ValueError(
                f'{self.render_method} returned None. Make the simulator with render_mode="rgb_array".'
            )
        return image if self.preproc is None else self.preproc(image)

    def _call(self, next_tensordict: Any) -> Any:
        if not self._enabled:
            return next_tensordict
        image, size = self._render(next_tensordict), next_tensordict.batch_size
        if not self.as_non_tensor and isinstance(image, (list, tuple)):
            image = torch.stack(list(image)) if isinstance(image[0], Tensor) else np.array(image)
        if self.as_non_tensor is None:
            self.as_non_tensor = bool(size) and image.ndim == 3 and image.shape[-1] == 3
        # Copies, since a renderer may draw the next image in the same memory.
        if self.as_non_tensor:
            return next_tensordict.set(self.out_keys[0], NonTensorData(copy.deepcopy(image), batch_size=size))
        image = image.clone() if isinstance(image, Tensor) else torch.from_numpy(np.array(image, order="C"))
        if image.shape[: len(size)] != size:
            raise RuntimeError(
                f"The image has shape {list(image.shape)}, which does not begin with the batch size, "
                f"{list(size)}. Reshape it with preproc, or pass as_non_tensor=True."
            )
        if self._image_spec is None:
            shape = self.parent.batch_size + image.shape[len(size) :]
            self._image_spec = Unbounded(shape, image.device, image.dtype)
        return next_tensordict.set(self.out_keys[0], image)

    def _reset(self, tensordict: Any, tensordict_reset: Any) -> Any:
        return self._call(tensordict_reset)

    def _knows_spec(self) -> bool:
        return bool(self.as_non_tensor) or self._image_spec is not None

    def transform_observation_spec(self, observation_spec: Composite) -> Composite:
        if not self._enabled:
            return observation_spec
        if not (self._knows_spec() or self.pass_tensordict):
            # An environment that has been seeded or started is left where it is. Others cannot render yet.
            with contextlib.suppress(Exception):
                self._call(observation_spec.empty().zero())
        if not self._knows_spec():
            self._call(self.parent.reset())
        spec = NonTensor(observation_spec.shape) if self.as_non_tensor else self._image_spec
        return observation_spec.update({self.out_keys[0]: spec})
