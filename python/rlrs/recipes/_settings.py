"""The settings that all recipes share. A field's docstring is its option's help."""

from __future__ import annotations

import json
import math
import numbers
import re
import sys
from dataclasses import MISSING, dataclass, field, fields
from inspect import formatannotation, ismemberdescriptor
from pathlib import Path
from typing import Any, ClassVar, Literal, TypeVar

import torch
from tyro.conf import DisallowNone, Positional

MOST_COPIES, MOST_EPISODES = 2**16, 10**6
# What a table can hold, and what a batch of it can.
_MOST_ROWS = 2**31

_TARGETS = {"CartPole-v1": 475.0, "Pendulum-v1": -200.0, "Acrobot-v1": -100.0, "LunarLander-v3": 200.0}

_Self = TypeVar("_Self", bound="RunSettings")


class SettingsError(ValueError):
    """A run cannot start with these settings. The message is one line, for the user."""


def _plain(name: str, kind: str, value: Any) -> Any:
    """A setting as the type that its annotation ``kind`` names, so that settings.json can hold it."""
    if value is None and kind.endswith("| None"):
        return None
    if kind == "tuple[int, ...]":
        if not isinstance(value, (list, tuple)):
            raise SettingsError(f"{name} must be a tuple of whole numbers, but got {value!r}.")
        return tuple(_plain(name, "int", each) for each in value)
    if kind == "tuple[str, ...]":
        return (value,) if isinstance(value, str) else tuple(map(str, value))
    if kind in ("int", "float", "float | None"):
        if not (isinstance(value, numbers.Real) and (kind != "int" or value % 1 == 0)):
            raise SettingsError(f"{name} must be a {'whole ' * (kind == 'int')}number, but got {value!r}.")
        if isinstance(value, int) and abs(value) > sys.float_info.max:
            raise SettingsError(f"{name} must be less than {sys.float_info.max:.0e}.")
        return int(value) if kind == "int" else float(value)  # type: ignore[call-overload]
    if kind in ("bool", "DisallowNone[bool | None]") and isinstance(value, str):
        raise SettingsError(f"{name} must be true or false, but got the string {value!r}.")
    if kind in ("Path", "Path | None") and isinstance(value, str):
        return Path(value)
    return str(value) if kind in ("str", "Positional[str]") else value


def _as_json(keywords: Any) -> str:
    """Keyword arguments, from a dict or from JSON, in one spelling."""
    try:
        found = json.loads(keywords) if isinstance(keywords, str) else keywords
        text = json.dumps(found, sort_keys=True)
        reason = "" if isinstance(found, dict) else "it is no object"
    except (RecursionError, TypeError, ValueError) as error:
        reason = str(error)
    if reason:
        raise SettingsError(
            """env_kwargs must be a JSON object, such as '{"g": 9.8}', """
            f"but got {keywords!r:.200}: {reason}."
        )
    return text


def kinds_of(settings: Any) -> dict[str, str]:
    """Each setting's annotation as text, whether or not its file postpones annotations."""
    texts = {f.name: f.type if type(f.type) is str else formatannotation(f.type) for f in fields(settings)}
    return {name: re.sub(r"pathlib[\w.]*\.", "", text) for name, text in texts.items()}


@dataclass(frozen=True, kw_only=True)
class EnvSettings:
    """The settings that an environment is made from."""

    env: Positional[str] = field(kw_only=False)
    """A Gymnasium name, ALE/GAME-v5, or dm_control/DOMAIN-TASK."""
    env_kwargs: str = "{}"
    """The environment's keyword arguments, as a JSON object."""
    log_info: tuple[str, ...] = ()
    """Keys of info, whose values at the ends of training episodes go into the metrics."""
    recurrent: bool = False
    """Give the policy a memory: a GRU after its first hidden layer. For dqn and ppo."""
    hindsight: bool = False
    """Replay steps with goals that were reached later. For the recipes that have a table."""
    flat_images: DisallowNone[bool | None] = None
    """Flatten images into the vector, rather than convolve them. A new run of the command does not."""
    clip_rewards: DisallowNone[bool | None] = None
    """Clip rewards to ±1 for learning. By default only dqn does, where it sees nothing but images."""
    sticky_actions: float | None = None
    """Atari: the probability that a frame repeats the action before. By default the game's own."""
    noops: int = 0
    """Atari: start each game with up to this many steps of doing nothing."""
    max_pool: bool = False
    """Atari: observe the maximum of the last two of an action's four frames."""
    life_loss: bool = False
    """Atari: learn as if an episode ended with each life. Returns are still those of whole games."""

    def keywords(self) -> dict[str, Any]:
        """``env_kwargs`` as a dict."""
        return json.loads(self.env_kwargs)


def env_settings(env: str | EnvSettings) -> EnvSettings:
    """Those of a name, or of a recipe's settings: an actor need not know the recipe's class."""
    if not isinstance(env, EnvSettings):
        return EnvSettings(env)
    return EnvSettings(**{each.name: getattr(env, each.name) for each in fields(EnvSettings)})


@dataclass(frozen=True, kw_only=True)
class RunSettings(EnvSettings):
    """What every recipe needs. A subclass is a frozen dataclass too, and each field is an option."""

    #: The recipe's name, which its runs' folders get.
    algorithm: ClassVar[str] = "recipe"
    #: The settings that a resumed run must keep, because its checkpoint or its table was made from them.
    kept_on_resume: ClassVar[tuple[str, ...]] = ("env", "env_kwargs", "seed", "hidden", "gamma", "lr")
    kept_on_resume += ("recurrent", "hindsight", "clip_rewards", "sticky_actions", "noops", "max_pool")
    kept_on_resume += ("life_loss",)
    #: Which of "recurrent" and "hindsight" the recipe implements. ``sized_env`` refuses the others.
    implements: ClassVar[tuple[str, ...]] = ()
    #: The options that each ``--preset`` stands for.
    presets: ClassVar[dict[str, dict[str, Any]]] = {}

    seed: int = 0
    """Seeds the networks, the environments and the sampling."""
    frames: int = 100_000
    """The environment steps to train on, rounded up to whole batches."""
    actors: int = 0
    """The number of actor processes. With 0 the learner acts too, and a run repeats exactly."""
    device: str = "cpu"
    """Where the networks learn."""
    act_on: Literal["auto", "cpu", "device"] = "auto"
    """Where the policy acts. With auto, on the CPU in actor processes, and wherever it is small."""
    threads: int = 1
    """The learner's number of torch threads."""
    capture: bool = True
    """Replay the updates and the policy's steps with rlrs.capture, rather than run them in Python."""
    folder: Path | None = None
    """The run's folder. By default a new one under runs/."""
    resume: bool = False
    """Continue the run in the folder; by default the newest of this algorithm, environment and seed."""
    logger: Literal["tensorboard", "wandb"] | None = None
    """Where to send the metrics, besides metrics.csv."""
    progress: bool = True
    """Show a progress bar."""
    target: float | None = None
    """Stop once the mean return is this much, with three standard errors to spare."""
    eval_every: int = 1_000
    """The frames between evaluations. Each one saves a checkpoint."""
    eval_episodes: int = 10
    """The episodes of an evaluation."""
    final_episodes: int = 100
    """The episodes that confirm the target, and those of the final evaluation."""
    eval_steps: int = 10_000
    """An evaluation episode is cut off at this length."""
    hidden: tuple[int, ...] = (64, 64)
    """The sizes of the hidden layers."""
    lr: float = 1e-3
    """Adam's learning rate."""
    gamma: float = 0.99
    """The discount."""
    batch_size: int = 128
    """The rows of one update."""
    frames_per_batch: int = 32
    """The frames that are collected at once, with one version of the weights."""

    @classmethod
    def for_env(cls: type[_Self], env: str, *, preset: str | None = None, **options: Any) -> _Self:
        """The settings that suit ``env``, with any usual target; then the ``preset``; then ``options``."""
        # Arguments make another task, in which the usual target could end a run before it has learned.
        target = _TARGETS.get(env) if _as_json(options.get("env_kwargs", {})) == "{}" else None
        usual = {"env": env, "target": target, **cls.defaults_for(env)}
        if options.get("hindsight") and issubclass(cls, ReplaySettings):
            # The later steps of a window were taken for another goal, which makes its return too low.
            usual["n_step"] = 1
        return cls(**usual | cls.preset_for(preset) | options)

    @classmethod
    def preset_for(cls, name: str | None) -> dict[str, Any]:
        """The options that a preset stands for. None stands for none."""
        if name is None:
            return {}
        if (found := cls.presets.get(str(name).lower())) is None:
            known = " and ".join(cls.presets) or "none"
            raise SettingsError(f"{cls.algorithm} has no --preset {name}. It has {known}.")
        return dict(found)

    @classmethod
    def defaults_for(cls, env: str) -> dict[str, Any]:
        """Where the settings for ``env`` differ from the defaults."""
        return {}

    def require(self, low: float, high: float, *names: str) -> None:
        """Raise ``SettingsError`` unless each of these settings is from ``low`` to ``high``."""
        for name in names:
            value = getattr(self, name)
            for number in value if isinstance(value, tuple) else (value,):
                if not (low <= number <= high and math.isfinite(number)):
                    only_low = high == math.inf or (number < low and high > 1)
                    span = f"{low} or more" if only_low else f"from {low} to {high}"
                    raise SettingsError(f"{name} must be {span}, but got {value}.")

    def require_with(self, flag: str, *names: str) -> None:
        """Raise ``SettingsError`` if one of these settings is not its default, although ``flag`` is off."""
        for name in names:
            if not getattr(self, flag) and getattr(self, name) != getattr(type(self), name):
                raise SettingsError(f"--{name} has no effect without --{flag}.".replace("_", "-"))

    def __post_init__(self) -> None:
        for each in fields(self):
            written = getattr(type(self), each.name, MISSING)
            if not (each.default is MISSING or written is each.default or ismemberdescriptor(written)):
                raise SettingsError(
                    f"{type(self).__name__} sets {each.name}, but that would be ignored. Annotate it, as in "
                    "`lr: float = 3e-4`, and decorate the class with @dataclass(frozen=True, kw_only=True)."
                )
        object.__setattr__(self, "env_kwargs", _as_json(self.env_kwargs))
        for name, kind in kinds_of(self).items():
            object.__setattr__(self, name, _plain(name, kind, getattr(self, name)))
        self.require(0, 2**32 - 1, "seed")
        self.require(0, math.inf, "lr")
        self.require(0, 1, "gamma")
        self.require(0, 1024, "actors", "noops")
        if self.sticky_actions is not None:
            self.require(0, 1, "sticky_actions")
        if self.recurrent and self.hindsight:
            raise SettingsError("--recurrent and --hindsight do not combine: a memory holds the old goal.")
        self.require(1, 1024, "threads")
        self.require(1, 2**24, "hidden")
        self.require(1, _MOST_ROWS, "frames_per_batch")
        self.require(1, MOST_EPISODES, "eval_episodes", "final_episodes")
        self.require(1, math.inf, "frames", "batch_size", "eval_every", "eval_steps")
        if self.target is not None and not math.isfinite(self.target):
            raise SettingsError(f"target must be a finite number or None, but got {self.target}.")
        if self.logger not in (None, "tensorboard", "wandb"):
            raise SettingsError(f"logger must be 'tensorboard', 'wandb' or None, but got {self.logger!r}.")
        if self.act_on not in ("auto", "cpu", "device"):
            raise SettingsError(f"act_on must be 'auto', 'cpu' or 'device', but got {self.act_on!r}.")
        try:
            torch.zeros(1, device=self.device).item()
        except (AssertionError, ImportError, RuntimeError) as error:
            reason = str(error).splitlines()[0].split(". ")[0]
            raise SettingsError(f"Cannot use the device {self.device!r} ({reason}). Try 'cpu'.") from error


@dataclass(frozen=True, kw_only=True)
class ReplaySettings(RunSettings):
    """What the recipes that learn from a replay table need."""

    kept_on_resume = (*RunSettings.kept_on_resume, "capacity", "random_frames", "samples_per_frame", "n_step")
    implements: ClassVar[tuple[str, ...]] = ("hindsight",)

    capacity: int = 100_000
    """The rows that the table holds."""
    random_frames: int = 1_000
    """Act at random for this many frames, and only then start to learn."""
    samples_per_frame: float = 128
    """The rows sampled for each row written. Actors and learner wait for each other to keep to it."""
    n_step: int = 3
    """The steps of reward in a target."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require(1, _MOST_ROWS, "capacity", "batch_size", "random_frames")
        self.require(1, 2**16, "n_step")
        self.require(1e-3, 2**24, "samples_per_frame")
        # With fewer rows, none might have a whole n-step window, and the learner would never start.
        self.require(self.n_step * max(self.actors, 1), math.inf, "random_frames")
        self.require(self.random_frames + self.frames_per_batch * max(self.actors, 1), math.inf, "capacity")
