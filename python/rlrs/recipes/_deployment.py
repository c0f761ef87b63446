"""A run's policy for use elsewhere: as a callable, or as a file that needs torch alone."""

from __future__ import annotations

import io
import math
from pathlib import Path
from typing import Any

import torch
from gymnasium.spaces import Discrete
from torch import Tensor, nn

from rlrs._torch import tree_leaves, tree_map
from rlrs.envs._policy_state import state_in
from rlrs.recipes import _folder, _raw, _saved
from rlrs.recipes._observations import STACKED_FRAMES, Inputs
from rlrs.recipes._settings import SettingsError

_END_FLAGS = ("done", "terminated", "truncated")


class Agent(nn.Module):
    """Maps a batch of raw observations to actions; with a ``state_size``, a state to the next one too.

    A row of the state is zeros at an episode's start. Later it is a one, the policy's memory, and the
    earlier frames of each image.
    """

    def __init__(self, saved: _saved.Saved) -> None:
        super().__init__()
        saved.require_finite()
        self.policy = saved.policy.requires_grad_(False)
        self.observation_space, self.action_space = _raw.spaces_of(saved.settings)
        if not isinstance(self.action_space, _raw.ARRAYS):
            raise SettingsError(f"A policy to deploy has one array as its action, not {self.action_space}.")
        self.observation_space.seed(0)
        self.example = self.as_row(self.observation_space.sample())
        self.inputs = Inputs(self.observation_space, saved.settings.hindsight, saved.settings.flat_images)
        self._parts = dict(self.policy.memory)
        if kinds := {dtype for _, dtype in self._parts.values()} - {torch.float32, torch.bool}:
            raise SettingsError(f"A policy to deploy keeps its state in float32, not in {kinds.pop()}.")
        for key in self.inputs.images:
            channels, *sides = saved.interface[key]
            self._parts[key] = torch.Size([channels - channels // STACKED_FRAMES, *sides]), torch.uint8
        self._sizes = [1, *(math.prod(shape) for shape, _ in self._parts.values())]
        self.state_size = sum(self._sizes) if self._parts or "is_init" in saved.interface else 0
        self._for_one_row = self.policy.sized(1)

    def as_row(self, observation: Any) -> Any:
        return _raw.map_arrays(_raw.as_row, self.observation_space, observation)

    def forward(self, observation: Any, state: Tensor | None = None) -> Any:
        if torch.compiler.is_exporting():
            observation = _raw.map_arrays(_raw.checked_in_graph, self.observation_space, observation)
        for camera in self.inputs.cameras:
            _raw.refuse_bytes(camera, observation)
        inputs, rows = self.inputs(observation), tree_leaves(observation)[0].shape[0]
        inputs |= {key: torch.zeros(rows, 1, dtype=torch.bool) for key in _END_FLAGS}
        following = {}
        if state is not None:
            started, *parts = state.split(self._sizes, 1)
            inputs["is_init"] = started == 0
            for (key, (shape, dtype)), flat in zip(self._parts.items(), parts, strict=True):
                part = flat.reshape(rows, *shape).to(dtype).contiguous()
                if key in self.inputs.images:
                    frame = inputs[key]
                    first = frame.repeat(1, STACKED_FRAMES - 1, 1, 1)
                    part = torch.cat([first.where(inputs["is_init"][..., None, None], part), frame], 1)
                    following[key] = part[:, frame.shape[1] :]
                inputs[key] = part
        program = self.policy.sized(rows) if torch.compiler.is_exporting() or rows > 1 else self._for_one_row
        outputs = self.policy.run(program, inputs)
        action = _raw.as_action(self.action_space, outputs["action"])
        if state is None:
            return action
        following |= state_in(outputs)
        flats = (following[key].reshape(rows, -1).float() for key in self._parts)
        return action, torch.cat([torch.ones(rows, 1), *flats], 1)


class Policy:
    """What ``rlrs.load_policy`` returns: call it with the simulator's observation, to get its action.

    Attributes:
        observation_space: What it takes, as a Gymnasium space.
        action_space: What it returns.
    """

    def __init__(self, saved: _saved.Saved) -> None:
        self._agent, self._settings = Agent(saved), saved.settings
        self.observation_space, self.action_space = self._agent.observation_space, self._agent.action_space
        self._buffers = [(each, each.clone()) for each in saved.policy.buffers()]
        self.reset()

    def make_simulator(self) -> Any:
        """A new simulator as the run evaluated in it, with its arguments and an Atari game's wrappers."""
        return _raw.simulator_of(self._settings)

    def reset(self) -> None:
        """Forget the episode so far. A policy that is recurrent or stacks frames needs this at each start."""
        self._state = torch.zeros(1, self._agent.state_size)
        with torch.inference_mode():  # The policy may have been loaded in that mode.
            for buffer, saved in self._buffers:
                buffer.copy_(saved)

    @torch.no_grad()
    def __call__(self, observation: Any) -> Any:
        """The action without exploration. An observation that does not fit raises ``ValueError``."""
        row = self._agent.as_row(observation)
        if self._agent.state_size:
            action, self._state = self._agent(row, self._state)
        else:
            action = self._agent(row)
        return action.item() if isinstance(self.action_space, Discrete) else action.numpy()[0, ...].copy()


def export(run: Path, output: Path, last: bool = False, env: str | None = None) -> str:
    """Write the run's policy with ``torch.export``, for any batch size, and say how it is called."""
    if output.suffix.lower() != ".pt2":
        raise SettingsError(f"The output's name must end in .pt2, but got {str(output)!r}.")
    _folder.check_writable(output)
    agent = Agent(_saved.read(run, last, env))
    # torch takes a size of 1 for a constant.
    arguments = (tree_map(lambda row: torch.cat([row, row]), agent.example),)
    arguments += (torch.zeros(2, agent.state_size),) * bool(agent.state_size)
    batch = torch.export.Dim("batch")
    program = torch.export.export(agent, arguments, dynamic_shapes=tree_map(lambda _: {0: batch}, arguments))
    content = io.BytesIO()
    torch.export.save(program, content)
    _folder.replace(output, content.getbuffer())
    if agent.state_size:
        return f"action, state = policy(observation, state)  # from torch.zeros(batch, {agent.state_size})"
    return "action = policy(observation)"
