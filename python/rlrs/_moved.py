"""Private modules that have gone, but that pickles of an earlier release still name."""

from __future__ import annotations

import pkgutil
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

#: For each of them, where its classes are now. ``_paths`` serves those that are also a module of TorchRL.
MOVED = {
    "rlrs.envs.transforms._compose": {
        "Compose": "rlrs.envs:Compose",
        "_Function": "rlrs.envs._transform:_Function",
    },
    "rlrs.envs.transforms._env": {"TransformedEnv": "rlrs.envs:TransformedEnv"},
    "rlrs.modules._output_specs": {
        name: f"rlrs.modules._base:{name}" for name in ("SpecSequential", "_project_outputs")
    },
    "rlrs.objectives._estimator_choice": {"ValueEstimators": "rlrs.objectives:ValueEstimators"},
    "rlrs.objectives._on_policy": {"OnPolicyLoss": "rlrs.objectives:PPOLoss"},  # For its _AcceptedKeys.
    "rlrs.objectives._updaters": {
        name: f"rlrs.objectives:{name}" for name in ("HardUpdate", "SoftUpdate", "TargetNetUpdater")
    },
}


class Finder:
    """Goes last in ``sys.meta_path``, so it is asked only for modules that are not found."""

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in MOVED else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        for name, place in MOVED[module.__name__].items():
            setattr(module, name, pkgutil.resolve_name(place))
