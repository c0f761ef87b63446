"""A real table with two handles, and the model that each thing done to it is held against."""

import copy
import itertools
import math
import pickle

import pytest
import torch
from tensordict import TensorDict, lazy_stack

import rlrs
from tests.data.replay.combinations import GROUP, SLICE, STORAGES
from tests.data.replay.model import ACHIEVED, DONE, NO_GOAL, PIXELS, TRUNCATED, Model, Row, step

MASK = ("collector", "mask")


def tensor(key, values):
    return torch.tensor(values, dtype=torch.uint8 if PIXELS in (key, key[-1]) else None)


def columns(rows):
    return {key: tensor(key, [row[key] for row in rows]) for key in rows[0]}


def listed(batch, keys):
    """A flat batch's rows, as dicts of Python values."""
    each = [
        [row[key].tolist() for row in batch.unbind(0)] if key == "ragged" else batch.get(key).tolist()
        for key in keys
    ]
    return [dict(zip(keys, values, strict=True)) for values in zip(*each, strict=True)]


class Subject:
    def __init__(self, combination, directory, chance):
        self.combination, self.chance, self.model = combination, chance, Model(combination)
        self.paths = (directory / str(number) for number in itertools.count())
        self.numbers, self.saved = itertools.count(), None
        # Each stream's last row and its time, and the group that it is in the middle of.
        self.streams, self.groups = {}, {}
        first = combination.without_links() if combination.late else combination
        self.handles = [first.build(self.new_storage())]
        if combination.late:
            self.write()
        self.handles.append(combination.build(self.handles[0].storage))

    def new_storage(self):
        self.path = next(self.paths)
        return STORAGES[self.combination.storage](self.path)

    def reader(self):
        return self.handles[-1] if self.combination.late else self.chance.choice(self.handles)

    def new_row(self, streams, groups, handle, stream, done):
        chance, number = self.chance, next(self.numbers)
        last, t = streams.get((handle, stream), (None, 0))
        values = step(number, last["episode"] if t else number, t, done)
        values |= {"policy_version": chance.randrange(4), "rank": chance.randrange(20), "group": number % 3}
        if self.combination.sampler == "queue-groups":
            group, count = groups.pop(stream, (number, 0))
            values["group"] = group
            groups |= {stream: (group, count + 1)} if count + 1 < GROUP else {}
        if self.combination.storage == "heterogeneous":
            values["ragged"] = list(range(1 + number % 3))
        row = Row(values, chance.randint(1, 4), self.combination.uses or math.inf, before=last)
        streams[handle, stream] = row, 0 if done else t + 1
        return row

    def write(self, plan=None):
        """``plan`` has each row's stream, and whether it ends its episode."""
        chance, combination = self.chance, self.combination
        handle, streams, groups = chance.randrange(len(self.handles)), dict(self.streams), dict(self.groups)
        some = chance.choice([[0], [0], [1], [0, 1]])
        plan = plan or [(chance.choice(some), chance.random() < 0.2) for _ in range(chance.randint(1, 6))]
        rows = [self.new_row(streams, groups, handle, *each) for each in plan]
        if combination.storage == "heterogeneous":
            batch = lazy_stack([TensorDict(columns([row.values]), [1])[0] for row in rows])
        else:
            batch = TensorDict(columns([row.values for row in rows]), [len(rows)])
        options = {"stream": [stream for stream, _ in plan]} if combination.is_linked else {}
        options |= {"priority": [row.priority for row in rows]} if combination.has("priorities") else {}
        if self.model.has_room(len(rows)):
            self.model.write(rows, self.handles[handle].extend(batch, timeout=0, **options).tolist())
            self.streams, self.groups = streams, groups
            for row in (row for row in rows if row.before):
                row.before.after = row
        elif not (combination.n_step or combination.frame_stack or self.model.is_jammed(len(rows))):
            # A writer that waits makes such a queue give up incomplete rows, which the kill campaign covers.
            with pytest.raises(TimeoutError):
                self.handles[handle].extend(batch, timeout=0, **options)

    def empty(self):
        self.chance.choice(self.handles).empty()
        self.replace_rows(Model(self.combination))

    def replace_rows(self, model):
        self.model = model
        if self.combination.late:
            # Where ids make the links, a step that follows a restored one would be linked to it.
            self.streams = {}

    def save(self):
        rb = self.reader()
        if self.chance.random() < 0.5:
            self.saved = rb.state_dict(), self.model.copy()
        else:
            self.saved = next(self.paths), self.model.copy()
            rb.dumps(self.saved[0])

    def load(self):
        checkpoint, model = self.saved
        rb = self.reader()
        (rb.load_state_dict if isinstance(checkpoint, dict) else rb.loads)(checkpoint)
        self.replace_rows(model.copy())

    def load_anew(self):
        self.go_on_with(self.combination.build(self.new_storage()))
        self.load()

    def duplicate(self):
        rb = self.reader()
        self.go_on_with(self.chance.choice([copy.deepcopy, lambda rb: pickle.loads(pickle.dumps(rb))])(rb))
        self.path, self.model = None, self.model.copy()

    def go_on_with(self, rb):
        self.handles, self.streams = [self.combination.build(rb.storage), rb], {}

    def reopen(self):
        if self.combination.storage != "memory" and self.path is not None:
            self.handles[0] = rlrs.open(
                self.path, **self.combination.arguments() if self.is_described else {}
            )
            self.streams = {key: last for key, last in self.streams.items() if key[0]}

    @property
    def is_described(self):
        """Whether the table's first buffer had all of the combination."""
        return not self.combination.late or self.path.name != "0"

    def check_rows(self):
        rb, rows, unread = self.chance.choice(self.handles), self.model.rows(), self.model.unread()
        assert len(rb) == len(unread)
        if rows:
            found = listed(rb[torch.tensor([row.slot for row in rows])], list(rows[0].values))
            assert found == [row.values for row in rows]
        if self.combination.has("priorities") and unread:
            priorities = rb.sampler.priorities[[row.slot for row in unread]].tolist()
            assert priorities == pytest.approx([row.priority for row in unread])

    def can_give(self, size, version):
        """How many rows a draw can give, if it gives none twice."""
        model = self.model
        if self.combination.has("queue"):
            return len(model.front(size, version)[0])
        if self.combination.has("groups") and self.combination.uses:
            return GROUP * len(model.groups())
        if self.combination.has("slices"):
            return SLICE * len({each[0] for each in model.slices()})
        return len(model.candidates(version))

    def pass_over_stale(self, size, version):
        for row in self.model.front(size, version)[1] if self.combination.has("queue") else ():
            row.uses = 0

    def check_batch(self, batch, slots, size, version):
        """Returns the batch's rows, with None for padding, and uses them up."""
        model, combination = self.model, self.combination
        rows = [model.slots[slot] for slot in slots.tolist()]
        is_real = batch[MASK].tolist() if combination.has("span") else [True] * len(rows)
        real = [row if flag else None for row, flag in zip(rows, is_real, strict=True)]
        self.check_choice(real, size, version)
        goals = [goal for (goal,) in batch["desired_goal"].tolist()]
        expected = [model.transition(row, goal) for row, goal in zip(rows, goals, strict=True)]
        for start in range(0, len(rows), SLICE) if combination.has("slices") else ():
            expected[start]["is_init"] = [True]
            expected[start + sum(is_real[start : start + SLICE]) - 1] |= {DONE: [True], TRUNCATED: [True]}
        for row, found, wanted in zip(real, listed(batch, list(expected[0])), expected, strict=True):
            assert row is None or found == wanted
        self.check_goals(real, goals)
        self.pass_over_stale(size, version)
        model.use(real)
        return real

    def check_choice(self, rows, size, version):
        model, combination = self.model, self.combination
        if combination.has("queue"):
            assert rows == model.front(size, version)[0]
            return
        if combination.has("slices"):
            drawn = {tuple(filter(None, rows[at : at + SLICE])) for at in range(0, len(rows), SLICE)}
            assert drawn <= model.slices()
            assert len(rows) == (min(size, self.can_give(size, version)) if combination.uses else size)
            assert not combination.uses or len(set(rows[::SLICE])) == len(rows) // SLICE
            return
        candidates = model.candidates(version)
        assert set(rows) <= set(candidates)
        if combination.has("groups"):
            assert all(row["group"] == rows[at - at % GROUP]["group"] for at, row in enumerate(rows))
            assert len(rows) == size or combination.uses
            assert not combination.uses or len(set(rows)) == len(rows) >= min(
                size, self.can_give(size, version)
            )
        elif combination.has("epochs"):
            assert combination.ensemble or len(set(rows)) == len(rows)
        elif combination.uses or (combination.has("staleness") and len(candidates) >= size):
            assert len(set(rows)) == len(rows) == min(size, len(candidates))
        else:
            assert len(rows) == size

    def check_goals(self, rows, goals):
        combination = self.combination
        for row, goal in zip(rows, goals, strict=True):
            reached = [each[ACHIEVED][0] for each in self.model.future(row)] if row else [goal]
            assert goal == NO_GOAL or (combination.hindsight and goal in reached)
        if combination.has("slices"):
            parts = {(at // SLICE, row["episode"], goals[at]) for at, row in enumerate(rows) if row}
            assert len(parts) == len({part[:2] for part in parts}), "a slice has two goals in one episode"
        elif combination.hindsight and not (combination.ensemble and combination.has("epochs")):
            assert len(goals) - goals.count(NO_GOAL) == len(goals) // 2

    def check_reach(self, version):
        """All that may be drawn is drawn."""
        rb, model, combination = self.reader(), self.model, self.combination
        if combination.uses or not self.can_give(1, version):
            return
        if combination.has("epochs"):
            rb = combination.build(rb.storage)
            slots = rb.sample(len(model.slots))["index"].tolist()
            assert sorted(slots) == sorted(row.slot for row in model.candidates(version))
            return
        if combination.has("staleness"):
            rb.sampler.consumer_version = version
        units = model.slices() if combination.has("slices") else [[row] for row in model.candidates(version)]
        expected, drawn = {tuple(row.slot for row in unit) for unit in units}, set()
        for _ in range(100):
            slots = rb.sample(60)["index"].reshape(-1, SLICE if combination.has("slices") else 1)
            if (drawn := drawn | {tuple(dict.fromkeys(each)) for each in slots.tolist()}) >= expected:
                break
        assert drawn == expected
