"""A run's bookkeeping: evaluations, the best policy, checkpoints, metrics and the progress bar."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import functools
import importlib
import math
import sys
import time
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from tqdm import tqdm

import rlrs
from rlrs.recipes import _folder, _operations
from rlrs.recipes._acting import HOST, acts_as_copy, learns_on_host, on_host
from rlrs.recipes._divergence import DivergedError, has_diverged
from rlrs.recipes._evaluation import Player, mean_and_std
from rlrs.recipes._settings import RunSettings, SettingsError, kinds_of
from rlrs.record.loggers import get_logger

# Each use of randomness has seeds of its own, so the final episodes played no part in choosing the policy.
_PURPOSES = ("collecting", "learning", "evaluation", "confirmation", "final")
_STANDARD_ERRORS = 3
_WAY_OUT = "Start anew with a lower --lr, or smaller rewards and observations."


@dataclasses.dataclass(frozen=True)
class Result:
    """How a run ended. ``mean_return`` is that of the best policy, over ``episodes`` new episodes.

    ``last_mean_return`` is that of the policy as training left it, over the same episodes.
    """

    folder: Path
    mean_return: float
    std_return: float
    episodes: int
    frames: int
    updates: int
    seconds: float
    last_mean_return: float | None = None
    last_std_return: float | None = None


def _refuse_diverged(path: Path, parts: Iterable[Any]) -> None:
    if has_diverged(parts):
        raise SettingsError(
            f"{str(path)!r} has diverged: it holds NaN or infinity. Start a new run, or delete it."
        )


def _on_host(state: Any) -> Any:
    """A ``state_dict`` that a machine without the run's device can load."""
    if isinstance(state, dict):
        moved = copy.copy(state)  # A module's has attributes.
        moved.update({name: _on_host(value) for name, value in state.items()})
        return moved
    if type(state) in (list, tuple):
        return type(state)(map(_on_host, state))
    return state.cpu() if isinstance(state, Tensor) else state


class Run:
    """The context in which a recipe trains. It raises ``DivergedError`` rather than save what is not finite.

    Args:
        settings: With ``resume``, entering restores ``parts`` from the last checkpoint.
        policy: What is evaluated. Its best weights are kept in ``policy.pt``, its last in ``last.pt``, and
            what it computes in ``network.pt``.
        **parts: What a checkpoint holds: anything with ``state_dict`` and ``load_state_dict``.
    """

    def __init__(self, settings: RunSettings, policy: nn.Module, **parts: Any) -> None:
        self.settings, self._policy, self._parts = settings, policy, parts
        #: Those so far, a resumed run's earlier ones included.
        self.frames = self.updates = 0
        #: The target has been reached.
        self.solved = False
        #: What is entered here is left before the final evaluation, or when the run fails.
        self.workers = contextlib.ExitStack()
        plays_copy = acts_as_copy(settings, policy, settings.eval_episodes)
        self._player = Player(on_host(policy) if plays_copy else policy, settings.capture, finite=True)
        # network.pt is to be played anywhere, so it lists the CPU's operators, unless the policy must stay.
        self._records_copy = not learns_on_host(settings) and settings.act_on != "device"
        self._best = -math.inf
        self._rows: list[dict[str, Any]] = []
        # For each column of the training episodes, the sum and the number of values since the last row.
        self._tallies: dict[str, tuple[float, int]] = {}
        self._losses: dict[str, Tensor] = {}
        self._saved_frames: int | None = None

    def __enter__(self) -> Run:
        settings = self.settings
        if settings.logger is not None:
            try:
                importlib.import_module(settings.logger)
            except ImportError as error:
                raise SettingsError(f"This logger needs a package: pip install {settings.logger}") from error
        with contextlib.ExitStack() as stack:
            self.folder = stack.enter_context(_folder.claim(settings))
            stack.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(settings.threads)
            self._started = time.monotonic()
            self._restore()
            _folder.write_settings(self.folder, settings)
            torch.manual_seed(self.seed_for("learning"))
            self._logger = get_logger(settings.logger, str(self.folder), self.folder.resolve().name)
            if self._logger is not None:
                stack.callback(self._logger.close)
                saved, names = _folder.read_settings(self.folder), kinds_of(settings)
                self._logger.log_hparams({name: value for name, value in saved.items() if name in names})
            self._bar = tqdm(
                desc=f"{settings.algorithm} {settings.env}",
                total=settings.frames,
                initial=min(self.frames, settings.frames),
                unit=" frames",
                smoothing=0,
                mininterval=0.2 if sys.stderr.isatty() else 5,
                disable=not settings.progress,
            )
            stack.callback(self._bar.close)
            stack.push(self.workers)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        try:
            self._stack.__exit__(kind, error, traceback)
        except Exception as failure:
            self._raise_divergence(failure)
            raise
        if isinstance(error, Exception):
            self._raise_divergence(error)

    def _raise_divergence(self, error: Exception) -> None:
        # An actor's error arrives as the cause of another. Weights that are not finite make anything fail.
        found = next((each for each in (error, error.__cause__) if isinstance(each, DivergedError)), None)
        if reason := self._divergence() or found:
            kept = "Nothing was saved yet."
            if self._saved_frames is not None:
                kept = f"{str(self.folder / 'checkpoint.pt')!r} is as it was at frame {self._saved_frames:,}."
            raise DivergedError(f"Stopped after {self.frames:,} frames. {reason} {kept}") from error

    def _bad_loss(self) -> str | None:
        for name, loss in self._losses.items():
            if not math.isfinite(value := loss.item()):
                return f"Training diverged: {name} is {value}. {_WAY_OUT}"
        return None

    def _divergence(self) -> str | None:
        if (reason := self._bad_loss()) is None and has_diverged(self._parts.values()):
            return f"Training diverged: the weights or their gradients are not finite. {_WAY_OUT}"
        return reason

    def _restore(self) -> None:
        best, path = self.folder / "policy.pt", self.folder / "checkpoint.pt"
        if best.exists():
            # It is needed only at the end, which is too late to find it damaged.
            own = copy.deepcopy(self._policy.state_dict())
            self._load(best)
            _refuse_diverged(best, [self._policy])
            self._check_network()
            self._policy.load_state_dict(own)
        if not path.exists():
            return
        with _folder.loaded(path) as checkpoint:
            for name, value in _folder.kept(self.settings).items():
                if (saved := checkpoint.get("kept", {}).get(name, value)) != value:
                    found = f"it has {name}={saved!r}, not {value!r}"
                    raise SettingsError(f"{str(path)!r} does not fit the run's settings: {found}.")
            for name, part in self._parts.items():
                part.load_state_dict(checkpoint["parts"][name])
            self._rows, self._best = checkpoint["rows"], float(checkpoint["best"])
            self.solved = checkpoint["solved"] and checkpoint["target"] == self.settings.target
            last = checkpoint["rows"][-1]
            self.frames, self.updates = int(last["frames"]), int(last["updates"])
            self._started -= last["seconds"]
        _refuse_diverged(path, self._parts.values())
        self._saved_frames = self.frames
        # A kill may have left last.pt ahead of the checkpoint. A finished run's is that of its result.
        if not all((self.folder / name).exists() for name in ("last.pt", "result.json")):
            self._save_last()

    def seed_for(self, purpose: str) -> int:
        """A seed for "collecting", say, that depends on the run's seed and on the frames so far."""
        entropy = [self.settings.seed, _PURPOSES.index(purpose), self.frames]
        return int(np.random.SeedSequence(entropy).generate_state(1)[0]) // 2

    def captured(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """``function`` through ``rlrs.capture``, unless the settings turn that off."""
        return rlrs.capture(function) if self.settings.capture else function

    def updated(self, **losses: Tensor) -> None:
        """Count one update. The losses of the last one before an evaluation go into the metrics."""
        self.updates += 1
        self._losses |= losses

    def episodes_ended(self, returns: Any, info: Mapping[str, Any] | None = None) -> None:
        """Note the raw ``returns`` of training episodes, and what ``info`` has of them, before ``advance``.

        The next row of the metrics has their means, as ``train_return`` and ``info/KEY``. A NaN in ``info``
        stands for a missing value.
        """
        columns = {"train_return": returns} | {f"info/{key}": each for key, each in (info or {}).items()}
        for name, given in columns.items():
            values = np.asarray(_on_host(given), np.float64)
            if name != "train_return":
                values = values[~np.isnan(values)]
            total, count = self._tallies.get(name, (0.0, 0))
            self._tallies[name] = total + float(values.sum()), count + values.size

    def _training_columns(self, replaced: dict[str, Any]) -> dict[str, Any]:
        """Those of a new row. One that replaces a row at the same frame inherits that row's episodes."""
        tallies, self._tallies = self._tallies, {}
        keys, earlier = self.settings.log_info, self._rows[-1] if self._rows else replaced
        if earlier and "train_episodes" not in earlier and not keys:
            return {}  # A run that began without these columns goes on without them.
        names = ["train_return", "train_episodes", *(f"info/{key}" for key in keys)]
        columns = {name: replaced.get(name) for name in names}
        before, (total, count) = columns["train_episodes"] or 0, tallies.get("train_return", (0.0, 0))
        tallies["train_return"] = total + before * (columns["train_return"] or 0), count + before
        means = {name: total / count for name, (total, count) in tallies.items() if count}
        return columns | means | {"train_episodes": count + before}

    def advance(self, frames: int) -> None:
        """Note that ``frames`` have been collected in all, and evaluate if it is time."""
        self.frames = frames
        if reason := self._bad_loss():
            raise DivergedError(reason)
        self._bar.update(min(frames, self.settings.frames) - self._bar.n)
        every, last = self.settings.eval_every, self._rows[-1]["frames"] if self._rows else 0
        # The last frames are evaluated by ``finish``, after their updates.
        if frames // every > last // every and frames < self.settings.frames:
            self._evaluate()

    def _play(self, purpose: str, episodes: int) -> tuple[float, float]:
        settings = self.settings
        if self._player.policy is not self._policy:
            self._player.policy.load_state_dict(self._policy.state_dict())
        returns = self._player.play(settings, episodes, self.seed_for(purpose), settings.eval_steps)
        return mean_and_std(returns)

    def _evaluate(self) -> None:
        if reason := self._divergence():
            raise DivergedError(reason)
        target, episodes = self.settings.target, self.settings.eval_episodes
        mean, std = self._play("evaluation", episodes)
        if target is not None and mean >= target:
            episodes = self.settings.final_episodes
            mean, std = self._play("confirmation", episodes)
            self.solved = mean - _STANDARD_ERRORS * std / math.sqrt(episodes) >= target
        # The result of an earlier end is not that of the files that follow.
        (self.folder / "result.json").unlink(missing_ok=True)
        score = mean if math.isfinite(mean) else -math.inf
        if self.solved or score >= self._best or not (self.folder / "policy.pt").exists():
            self._best = score
            self._save_network()
            _folder.save(self.folder / "policy.pt", _on_host(self._policy.state_dict()))
        self._save_last()
        replaced = self._rows.pop() if self._rows and self._rows[-1]["frames"] == self.frames else {}
        row: dict[str, Any] = {"frames": self.frames, "updates": self.updates, "seconds": self._seconds()}
        row |= {"return": mean, "return_std": std, "episodes": episodes}
        row |= {name: loss.item() for name, loss in self._losses.items()} | self._training_columns(replaced)
        self._rows.append(row)
        self._save()
        self._bar.set_postfix_str(f"return {mean:.1f}, best {self._best:.1f}", refresh=False)
        if self._logger is not None:
            known = {name: value for name, value in row.items() if value is not None}
            self._logger.log_metrics(known, step=self.frames)

    def _save_last(self) -> None:
        _folder.save(self.folder / "last.pt", _on_host(self._policy.state_dict()))

    @functools.cached_property
    def _example(self) -> tuple[dict[str, Any], Any]:
        made_for, observations = _operations.example(self.settings)
        return made_for, observations.to(HOST if self._records_copy else self.settings.device)

    def _recorded_policy(self) -> nn.Module:
        return on_host(self._policy) if self._records_copy else self._policy

    def _save_network(self) -> None:
        made_for, observations = self._example
        about = {"settings": list(kinds_of(self.settings)), "interface": made_for}
        recorded = _operations.record(self._recorded_policy(), observations)
        _folder.save(self.folder / "network.pt", recorded | about)

    def _check_network(self) -> None:
        """The best weights must not pass to another network, as they would if the recipe was edited."""
        if not (path := self.folder / "network.pt").exists():
            return self._save_network()
        with _folder.loaded(path) as saved:
            policy, observations = self._recorded_policy(), self._example[1]
            if "obstacle" not in saved and not _operations.agrees(saved, policy, observations):
                raise SettingsError(
                    f"This recipe's policy is not the network in {str(path)!r}. Resume with the recipe that "
                    "trained it, or delete that file to go on with this one."
                )

    def _seconds(self) -> float:
        return round(time.monotonic() - self._started, 2)

    def _save(self) -> None:
        parts = {name: _on_host(part.state_dict()) for name, part in self._parts.items()}
        state: dict[str, Any] = {"rows": self._rows, "best": self._best, "solved": self.solved}
        state |= {"parts": parts, "target": self.settings.target, "kept": _folder.kept(self.settings)}
        _folder.save(self.folder / "checkpoint.pt", state)
        self._saved_frames = self.frames
        _folder.write_metrics(self.folder, self._rows)

    def _load(self, path: Path) -> None:
        with _folder.loaded(path) as weights:
            self._policy.load_state_dict(weights)

    def finish(self) -> Result:
        """Stop the actors, evaluate the last policy and the best on new episodes, and keep the best."""
        self.workers.close()
        is_current = self._saved_frames == self.frames and self._rows[-1]["updates"] == self.updates
        if (self.solved or is_current) and self._rows and (self.folder / "policy.pt").exists():
            # A kill may have come between the checkpoint and the metrics.
            _folder.write_metrics(self.folder, self._rows)
        else:
            self._evaluate()
        self._bar.close()
        best, last = self.folder / "policy.pt", self.folder / "last.pt"
        episodes = self.settings.final_episodes
        self._load(best)
        of_best = of_last = self._play("final", episodes)
        if last.read_bytes() != best.read_bytes():
            self._load(last)
            of_last = self._play("final", episodes)
            self._load(best)
        result = Result(self.folder, *of_best, episodes, self.frames, self.updates, self._seconds(), *of_last)
        figures = {name: value for name, value in vars(result).items() if name != "folder"}
        _folder.replace(self.folder / "result.json", _folder.as_json(figures, 2).encode())
        _folder.draw_curve(self.folder, self._rows, self.settings)
        return result
