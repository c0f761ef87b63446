"""Runs that differ only in seed, as one curve with its bootstrap interval."""

from __future__ import annotations

import dataclasses
import json
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from rlrs.cli._metrics import PlotError, Series

_RESAMPLES = 5_000
_MOST_POINTS = 500
_MOST_NAMES = 4
# These do not change what is learned.
_INCIDENTAL = ("seed", "run_format", "logger", "log_info")


def center(values: np.ndarray, statistic: str) -> np.ndarray:
    """The last axis's "mean", or its "iqm", which first cuts a quarter (rounded down) off each end."""
    if statistic == "iqm" and (cut := values.shape[-1] // 4):
        values = np.sort(values)[..., cut:-cut]
    return values.mean(-1)


def estimate(values: np.ndarray, statistic: str) -> np.ndarray:
    """``[3, points]`` of ``[runs, points]``: the center, and its 95% percentile bootstrap interval.

    Whole runs are resampled. One run has no interval, and a point where a run has NaN has no figures.
    """
    runs = len(values)
    draws = np.random.default_rng(0).integers(runs, size=(_RESAMPLES, runs))
    figures = np.full((3, values.shape[1]), np.nan)
    for point in np.flatnonzero(np.isfinite(values).all(0)):
        figures[0, point] = center(values[:, point], statistic)
        if runs > 1:
            figures[1:, point] = np.percentile(center(values[draws, point], statistic), [2.5, 97.5])
    return figures


@dataclasses.dataclass(frozen=True)
class Group:
    """The seeds of one experiment, in order."""

    env: str
    label: str
    settings: dict[str, Any]
    runs: list[Series]

    @property
    def end(self) -> float:
        """How far every run is known. One that stopped at its target counts as keeping its last value."""
        ends = [run.x[-1] for run in self.runs if not run.stopped_early]
        return min(ends) if ends else max(run.x[-1] for run in self.runs)

    def curve(self, statistic: str) -> tuple[np.ndarray, np.ndarray]:
        """The places at which all the runs count, and their ``estimate`` there, by linear interpolation."""
        places = np.unique(np.concatenate([run.x for run in self.runs]))
        places = places[(places >= max(run.x[0] for run in self.runs)) & (places <= self.end)]
        if len(places) > _MOST_POINTS:
            places = places[np.linspace(0, len(places) - 1, _MOST_POINTS).round().astype(int)]
        return places, estimate(np.array([np.interp(places, run.x, run.y) for run in self.runs]), statistic)


def _text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, sort_keys=True)


def _label(settings: dict[str, Any], panel: list[dict[str, Any]]) -> str:
    """The algorithm, and the settings in which its groups differ: of many, enough to tell them apart."""
    kin = sorted((other for other in panel if other["algorithm"] == settings["algorithm"]), key=_text)

    def count(names: list[str]) -> int:
        return len({_text([[name in other, other.get(name)] for name in names]) for other in kin})

    differing = [name for name in dict.fromkeys(name for other in kin for name in other) if count([name]) > 1]
    shown: list[str] = []
    for name in differing:
        if len(shown) < _MOST_NAMES or count([*shown, name]) > count(shown):
            shown.append(name)
    # A run is without a setting that its recipe gained later.
    words = [f"{name}={_text(settings.get(name, 'unset'))}" for name in shown]
    more = [f"and {len(differing) - len(shown)} more"] * (shown != differing)
    return " ".join([settings["algorithm"], *words, *more])


def groups_of(runs: Sequence[Series], ignored: Sequence[str] = ()) -> tuple[list[Group], list[str]]:
    """The experiments, and notes on the runs that are left out. Settings that are ``ignored`` may differ."""
    known = {name for run in runs for name in run.settings} - {"algorithm", "env"}
    if unknown := sorted(set(ignored) - known):
        raise PlotError(
            f"--ignore takes settings of these runs, except algorithm and env, but got {unknown[0]!r}."
        )
    experiments: dict[str, dict[int, Series]] = defaultdict(dict)
    panels: dict[str, dict[str, dict[str, Any]]] = defaultdict(dict)
    notes = []
    # A seed that was run twice is not twice the evidence. The run that got further counts.
    for run in sorted(runs, key=lambda run: (run.is_finished, run.frames, run.folder), reverse=True):
        shared = {name: v for name, v in run.settings.items() if name not in (*_INCIDENTAL, *ignored)}
        panels[shared["env"]][key := _text(shared)] = shared
        if (kept := experiments[key].setdefault(run.settings["seed"], run)) is not run:
            notes.append(f"{str(run.folder)!r} is left out: {str(kept.folder)!r} has its settings and seed.")
    groups = [
        Group(
            env,
            _label(shared, list(panel.values())),
            shared,
            [run for _, run in sorted(experiments[key].items())],
        )
        for env, panel in panels.items()
        for key, shared in panel.items()
    ]
    return sorted(groups, key=lambda group: (group.env, group.label)), notes
