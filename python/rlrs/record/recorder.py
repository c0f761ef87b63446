"""The transform that records an environment's pixels."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from rlrs.envs import ObservationTransform
from rlrs.envs.transforms._images import LONGEST_SIDE
from rlrs.record.loggers.common import _grid

__all__ = ["VideoRecorder"]


def _channels_first(image: Tensor) -> Tensor:
    """``[..., 3, height, width]``; or ``[1, height, width]`` of an image that has no channel dimension."""
    if image.ndim == 2:
        return image.unsqueeze(0)
    if image.ndim > 2 and image.shape[-1] in (1, 3):
        image = image.movedim(-1, -3)
    if image.ndim < 2 or image.shape[-3] not in (1, 3):
        raise ValueError(
            f"A frame needs 1 or 3 channels, before or after its two sides, but got {list(image.shape)}."
        )
    return image.expand(*image.shape[:-3], 3, -1, -1)


def _middle(image: Tensor, size: int) -> Tensor:
    """A square from the middle, with black where the image is smaller."""
    margins = []
    for side in (image.shape[-1], image.shape[-2]):
        before = -round((side - size) / 2) if side > size else (size - side) // 2
        margins += [before, size - side - before]
    return pad(image, margins)


class VideoRecorder(ObservationTransform):
    """Keeps the frames that pass through it, with values from 0 to 255, until ``dump`` logs them as a video.

    Args:
        logger: Anything with ``log_video``, or None to only keep the frames in ``obs``.
        tag: The video's name.
        in_keys: By default, "pixels".
        skip: Keep one frame in this many: by default 2 in an environment without a batch, and otherwise 1.
        center_crop: Keep a square of this size.
        make_grid: Tile a batch's frames into one, which is the default in an environment. Otherwise they
            follow each other.
        out_keys: Where the input is passed on, unchanged.
        fps: The video's frames a second.
        max_frames: Keep no more than this many between dumps.
        dump_on_done: Dump after a step that ends every episode.
        **kwargs: Go to ``log_video``.
    """

    def __init__(
        self,
        logger: Any,
        tag: str | None,
        in_keys: Any = None,
        skip: int | None = None,
        center_crop: int | None = None,
        make_grid: bool | None = None,
        out_keys: Any = None,
        fps: int | None = None,
        max_frames: int | None = None,
        dump_on_done: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(["pixels"] if in_keys is None else in_keys, out_keys)
        for name, value in (("skip", skip), ("max_frames", max_frames), ("center_crop", center_crop or None)):
            if value is not None and value < 1:
                raise ValueError(f"{name} must be 1 or more, but got {value}.")
        if center_crop and center_crop > LONGEST_SIDE:
            raise ValueError(f"center_crop can be at most {LONGEST_SIDE}, but got {center_crop}.")
        self.logger, self.tag, self.skip, self.center_crop = logger, tag, skip, center_crop
        self.make_grid, self.max_frames, self.dump_on_done = make_grid, max_frames, dump_on_done
        self.video_kwargs = kwargs if fps is None else kwargs | {"fps": fps}
        self.obs: list[Tensor] = []
        self.count = self.iter = 0

    def _apply_transform(self, observation: Any) -> Any:
        env = self.container
        self.count += 1
        skip = self.skip or (2 if env is not None and not env.batch_size else 1)
        if self.count % skip or len(self.obs) == self.max_frames:
            return observation
        # A renderer may put its array in a NonTensorData.
        image = observation if isinstance(observation, Tensor) else torch.tensor(observation.data)
        image = _channels_first(image.detach().to("cpu", torch.uint8, copy=True))
        if self.center_crop:
            image = _middle(image, self.center_crop)
        frames = image.reshape(-1, *image.shape[-3:])
        tiles = env is not None if self.make_grid is None else self.make_grid
        self.obs.extend([_grid(frames)] if tiles else frames)
        if self.max_frames is not None:
            del self.obs[self.max_frames :]
        return observation

    def _reset(self, tensordict: Any, tensordict_reset: Any) -> Any:
        return self._call(tensordict_reset)

    def _step(self, tensordict: Any, next_tensordict: Any) -> Any:
        next_tensordict = self._call(next_tensordict)
        if self.dump_on_done:
            keys = [key for key in self.parent.done_keys if key == "done" or key[-1] == "done"]
            if all(next_tensordict[key].all() for key in keys):
                self.dump()
        return next_tensordict

    def dump(self, suffix: str | None = None, step: int | None = None) -> None:  # type: ignore[override]
        """Log the frames as ``TAG`` or ``TAG_SUFFIX``, and start again. ``step`` counts dumps by default."""
        if self.obs and self.logger is not None:
            name = self.tag if suffix is None else f"{self.tag}_{suffix}"
            video, step = torch.stack(self.obs).unsqueeze(0), self.iter if step is None else step
            self.logger.log_video(name=name, video=video, step=step, **self.video_kwargs)
        # In place: wrapping a TransformedEnv clones its recorder, and the clone fills this same list.
        self.obs.clear()
        self.count, self.iter = 0, self.iter + 1
