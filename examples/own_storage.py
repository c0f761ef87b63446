"""A storage and a writer of one's own, under a prioritized buffer.

    python examples/own_storage.py

The storage keeps observations in half precision. The writer keeps a uniform sample of every step that was
ever offered (reservoir sampling, as in neural fictitious self-play), where the default keeps the newest.
"""

import torch
from tensordict import TensorDict

from rlrs.collectors import Collector
from rlrs.data import Storage, TensorDictPrioritizedReplayBuffer, Writer
from rlrs.envs import GymEnv

OBSERVATIONS = ["observation", ("next", "observation")]


def with_observations_as(dtype: torch.dtype, rows: TensorDict) -> TensorDict:
    rows = rows.copy()
    for key in OBSERVATIONS:
        rows[key] = rows[key].to(dtype)
    return rows


class HalfStorage(Storage):
    def __init__(self, max_size: int) -> None:
        super().__init__(max_size)
        self._empty()

    def _empty(self) -> None:
        self.rows, self.used = None, 0

    def __len__(self) -> int:
        return self.used

    def set(self, cursor: int | torch.Tensor, data: TensorDict, *, set_cursor: bool = True) -> None:
        data = with_observations_as(torch.float16, data)
        if self.rows is None:
            self.rows = data.reshape(-1)[0].expand(self.max_size).clone()
        self.rows[cursor] = data
        self.used = max(self.used, int(torch.as_tensor(cursor).max()) + 1)

    def get(self, index: int | torch.Tensor) -> TensorDict:
        return with_observations_as(torch.float32, self.rows[index].clone())

    def state_dict(self) -> dict:
        return {"rows": None if self.rows is None else self.rows.clone().to_dict(), "used": self.used}

    def load_state_dict(self, state_dict: dict) -> None:
        rows, self.used = state_dict["rows"], state_dict["used"]
        self.rows = None if rows is None else TensorDict(rows, [self.max_size]).clone()


class ReservoirWriter(Writer):
    def __init__(self) -> None:
        super().__init__()
        self.offered = 0

    def add(self, data: TensorDict) -> int | None:
        self.offered += 1
        size = self._storage.max_size
        slot = self.offered - 1 if self.offered <= size else int(torch.randint(self.offered, ()))
        if slot >= size:
            return None
        self._storage.set(slot, data)
        return slot

    def extend(self, data: TensorDict) -> torch.Tensor:
        slots = [self.add(row) for row in data]
        return torch.tensor([-1 if slot is None else slot for slot in slots])

    def _empty(self, empty_write_count: bool = True) -> None:
        self.offered = 0

    def state_dict(self) -> dict:
        return {"offered": self.offered}

    def load_state_dict(self, state_dict: dict) -> None:
        self.offered = state_dict["offered"]


def make_buffer(size: int) -> TensorDictPrioritizedReplayBuffer:
    return TensorDictPrioritizedReplayBuffer(
        storage=HalfStorage(size), writer=ReservoirWriter(), alpha=0.6, beta=0.4, batch_size=32
    )


def main(size: int = 200, frames: int = 2000) -> TensorDictPrioritizedReplayBuffer:
    rb = make_buffer(size)
    collector = Collector(GymEnv("Pendulum-v1"), frames_per_batch=100, total_frames=frames, replay_buffer=rb)
    for _ in collector:
        batch = rb.sample()
        batch["td_error"] = batch["next", "reward"].abs()
        rb.update_tensordict_priority(batch)
    collector.shutdown()
    episodes = rb["collector", "traj_ids"].bincount().tolist()
    print(f"{len(rb)} of {rb.writer.offered} steps are kept. From each episode: {episodes}")
    return rb


if __name__ == "__main__":
    main()
