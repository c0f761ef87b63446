"""What a buffer asks of its table's episodes: n-step returns, frame stacks, and the links under them."""

from __future__ import annotations

import contextlib
import dataclasses
import weakref
from collections.abc import Collection, Iterable, Mapping
from contextvars import ContextVar
from typing import Any

from tensordict import TensorDictBase

from rlrs._arguments import positive
from rlrs.data.replay_buffers._backend import Backend, Links, Settings
from rlrs.data.replay_buffers._context import holding
from rlrs.data.replay_buffers._indexing import Key, KeyPath, as_path, is_batch

#: The ``gamma`` of each of this process's buffers that sums rewards, for a loss to compare with its own.
DISCOUNTS: weakref.WeakKeyDictionary[Any, float] = weakref.WeakKeyDictionary()
SOURCE = ContextVar("source", default=0)
_MOST_FRAMES = 2**16


def writing_as(source: int) -> contextlib.AbstractContextManager[Any]:
    """Rows written in this block continue only the episodes of ``source``, a number from 1 to 2**64 - 1."""
    return holding(SOURCE, source)


def _paths(row: Any) -> list[KeyPath]:
    """No value of a batch is read, since a ragged one cannot be. Dicts may hold themselves."""
    paths: list[KeyPath] = []
    groups: list[tuple[Any, Any]] = [((), row)]
    seen = set()
    for above, group in groups:
        if is_batch(group):
            paths += [(*above, *as_path(key)) for key in group.keys(True, True)]
        elif not isinstance(group, Mapping):
            paths.append(above)
        elif id(group) not in seen:
            seen.add(id(group))
            groups += [((*above, key), each) for key, each in group.items()]
    return paths


def _flags_passed_over(paths: Collection[KeyPath], links: Links | None) -> list[KeyPath]:
    """The end flags of groups, if the rows have no others and ``links`` looks only at the root."""
    if links is None or links.end_keys != Links.end_keys or any(key in paths for key in Links.end_keys):
        return []
    return [path for path in paths if path[:1] == ("next",) and ("next", path[-1]) in Links.end_keys]


def require_ends(paths: Collection[KeyPath], links: Links | None, n_step: tuple[int, float] | None) -> None:
    """Refuses rows whose episodes end only in groups, where it is too late for ``links`` to follow that."""
    if links is None or not (flags := _flags_passed_over(paths, links)):
        return
    # Ids keep episodes apart, but a window that is cut short must also know that its episode has ended.
    if (n_step and n_step[0] > 1) or not any(key in paths for key in (*links.id_keys, links.init_key)):
        raise ValueError(
            f"These rows have end flags only in groups, such as {flags[0]}. Those end episodes only in a "
            "local storage that had its n_step, slices or frame_stack before its first write. Extend such a "
            'buffer with the rows, or give them ("next", "done"). Nothing was changed.'
        )


@dataclasses.dataclass(frozen=True)
class Steps:
    n_step: tuple[int, float] | None
    store_once: tuple[KeyPath, ...]
    frame_stack: tuple[tuple[KeyPath, int], ...]

    @staticmethod
    def of(
        n_step: int | None,
        gamma: float | None,
        store_once: Iterable[Key] | None,
        frame_stack: Mapping[Key, int] | None,
    ) -> Steps:
        if n_step is None and gamma is not None:
            raise ValueError("gamma discounts an n-step return, so it needs n_step.")
        if n_step is not None and not (0 <= gamma <= 1 if gamma is not None else n_step == 1):
            raise ValueError(f"n_step needs a gamma from 0 to 1, but got {gamma!r}.")
        if not isinstance(frame_stack, Mapping | None):
            raise TypeError(
                f"frame_stack gives each key's frames, like {{'pixels': 4}}, but got {frame_stack!r}."
            )
        once = sorted(map(as_path, [store_once] if isinstance(store_once, str) else store_once or []))
        stacks = [
            (as_path(key), positive("A frame stack's size", k, _MOST_FRAMES))
            for key, k in (frame_stack or {}).items()
        ]
        for path in [*once, *(path for path, _ in stacks)]:
            if path[0] == "next" or path == ("reward",):
                raise ValueError(
                    f"store_once and frame_stack take an observation's own key, but got {list(path)}."
                )
        window = (
            None if n_step is None else (positive("n_step", n_step), 1.0 if gamma is None else float(gamma))
        )
        return Steps(window, tuple(once), tuple(stacks))

    def __setstate__(self, state: dict[str, Any]) -> None:
        # The first release pickled lists.
        stacks = tuple((tuple(path), frames) for path, frames in state["frame_stack"])
        vars(self).update(state, store_once=tuple(map(tuple, state["store_once"])), frame_stack=stacks)

    def __bool__(self) -> bool:
        return bool(self.n_step or self.store_once or self.frame_stack)

    def check_time(self, rows: Any, batch_dims: int, backend: Backend, has_streams: bool) -> None:
        """Refuses a batch whose dimension named "time" is not the one along which rows would be linked."""
        names = list(rows.names) if isinstance(rows, TensorDictBase) else []
        if "time" not in names or (links := backend.settings().links) is None:
            return
        if "time" in names[batch_dims:] and (self.frame_stack or (self.n_step or [1])[0] > 1):
            raise ValueError(
                "n_step and frame_stack need one step in each row, but these rows keep a time dimension: "
                f"the batch has the names {names}. Give the storage ndim={names.index('time') + 1}. "
                "Nothing was written."
            )
        is_early = "time" in names[: max(batch_dims - 1, 0)]
        if is_early and not has_streams and all(rows.get(key, None) is None for key in links.id_keys):
            raise ValueError(
                "Rows without ids are linked along a batch's last dimension, but this one has the "
                f"names {names}. Transpose it to [envs, time]. Nothing was written."
            )

    def meet_groups(self, rows: Any, backend: Backend) -> None:
        """Looks at a handle's first rows, whose rewards and end flags may be in groups of agents."""
        if isinstance(rows, list) and not rows:
            return
        paths = _paths(rows[0] if isinstance(rows, list) else rows)
        if self.n_step and not any(path[:1] == ("next",) and "reward" in path for path in paths):
            raise ValueError(
                'n_step needs ("next", "reward") in the rows, or a "reward" in a group under "next". '
                "They lack it. Nothing was written."
            )
        # Without a flag for the whole environment, an episode ends with any agent's, as in a collector.
        if flags := _flags_passed_over(paths, Links()):
            found = backend.settings()
            if not found.sealed and found.links is not None and found.links.end_keys == Links.end_keys:
                links = dataclasses.replace(found.links, end_keys=(*Links.end_keys, *flags))
                backend.configure(dataclasses.replace(found, links=links))
            require_ends(paths, backend.settings().links, self.n_step)

    def links(self, sampler: dict[str, Any] | None) -> dict[str, Any] | None:
        """What this buffer chooses about links, given its sampler's choices. None if it needs no links."""
        if sampler is None and not self:
            return None
        links = dict(sampler or {})
        links["required"] = (*links.get("required", ()), *(path for path, _ in self.frame_stack))
        return links | ({"store_once": self.store_once} if self.store_once else {})


def agree_on_links(backend: Backend, found: Settings, wanted: dict[str, Any] | None) -> Links | None:
    """The links of a table that has these settings, once a buffer has chosen ``wanted``.

    Rows that were written without links stay so: each process that needs links works them out.
    """
    if wanted is None:
        return found.links
    if found.links is not None or not found.sealed:
        return merge_links(found.links, wanted, found.sealed)
    if "store_once" in wanted:
        raise ValueError(
            "This storage's rows were written without links between the steps of an episode, which "
            "store_once needs. Build this buffer on a new storage, and extend it with these rows, "
            "oldest first."
        )
    backend.require_links(Links(**wanted))
    return None


def merge_links(
    current: Links | None, wanted: dict[str, Any], written: bool, owner: str = "This storage"
) -> Links:
    """The table's links after a buffer has chosen ``wanted``. Raises where two buffers disagree."""
    if written and wanted.get("across") and not (current and current.across):
        raise ValueError(
            f"{owner}'s rows were written without across_episodes, and do not say which environment goes on "
            "after a reset. Build this buffer on a new storage, and extend it with these rows, oldest first, "
            "saying which environment each is from with stream=."
        )
    merged = dataclasses.asdict(current or Links())
    for name, value in wanted.items():
        if name == "required":
            merged[name] = tuple(dict.fromkeys((*merged[name], *value)))
        elif value != merged[name]:
            default = merged[name] == getattr(Links, name)
            if default and name.endswith("_keys") and written and all(path in merged[name] for path in value):
                continue
            if written or not default:
                raise ValueError(f"{owner} already links its rows with {name}={merged[name]}, not {value}.")
            merged[name] = value
    return Links(**merged)
