"""A table as plain Python: which rows it holds, which it may give, and what a batch has for each."""

import dataclasses
import itertools

from tests.data.replay.combinations import CAPACITY, FRAMES, GAMMA, GROUP, SLICE, STALEST, STEPS

NO_GOAL = -1
PIXELS, DONE, TRUNCATED, REWARD = "pixels", ("next", "done"), ("next", "truncated"), ("next", "reward")
NEXT_PIXELS, ACHIEVED = ("next", "pixels"), ("next", "achieved_goal")


def frame(episode, t):
    """Mostly like its neighbours, so that compression refers to them."""
    values = [(place * place * 37 + episode) % 251 for place in range(96)]
    values[t % 90 : t % 90 + 3] = episode % 256, episode // 256, t % 256
    return values


def step(number, episode, t, done):
    return {
        "id": number,
        "episode": episode,
        "is_init": [t == 0],
        "latent": [0, number],
        "desired_goal": [NO_GOAL],
        PIXELS: frame(episode, t),
        NEXT_PIXELS: frame(episode, t + 1),
        ("next", "desired_goal"): [NO_GOAL],
        ACHIEVED: [number],
        REWARD: [float(number % 7)],
        DONE: [done],
        ("next", "terminated"): [done],
        TRUNCATED: [False],
    }


@dataclasses.dataclass(eq=False)
class Row:
    values: dict
    priority: float
    uses: float
    slot: int | None = None
    #: Its neighbours in its stream, which may be of another episode.
    before: "Row | None" = dataclasses.field(default=None, repr=False)
    after: "Row | None" = dataclasses.field(default=None, repr=False)

    def __repr__(self):
        return f"<row {self['id']} of episode {self['episode']} in slot {self.slot}>"

    def __getitem__(self, key):
        return self.values[key]


class Model:
    def __init__(self, combination):
        self.combination, self.slots = combination, {}

    def copy(self):
        """Its rows are other rows: no update that was meant for these reaches them, and none follows them."""
        copy = Model(self.combination)
        twins = {row: dataclasses.replace(row, values=dict(row.values)) for row in self.rows()}
        for twin in twins.values():
            twin.before, twin.after = twins.get(twin.before), twins.get(twin.after)
            copy.slots[twin.slot] = twin
        return copy

    def rows(self):
        """Oldest first."""
        return sorted(self.slots.values(), key=lambda row: row["id"])

    def holds(self, row):
        return row is not None and self.slots.get(row.slot) is row

    def unread(self):
        return [row for row in self.rows() if row.uses]

    # Writing

    def has_room(self, count):
        if not self.combination.has("queue"):
            return True
        if self.combination.reuses_slots:
            return len(self.unread()) + count <= CAPACITY
        frames = FRAMES if self.combination.frame_stack else 1
        leaving = self.rows()[: max(0, len(self.slots) + count - CAPACITY)]
        return not any(later.uses for row in leaving for later in self.future(row)[:frames])

    def is_jammed(self, count):
        """Whether unfinished groups alone leave no room. Those of a checkpoint would then be dropped."""
        keys = [row["group"] for row in self.unread()] if self.combination.sampler == "queue-groups" else []
        return sum(keys.count(key) < GROUP for key in keys) + count > CAPACITY

    def write(self, rows, slots):
        """Checks where the buffer put these rows."""
        if self.combination.ranking:
            return self.keep_best(rows, slots)
        for row, slot in zip(rows, slots, strict=True):
            old, spent = self.slots.get(slot), [each for each in self.rows() if not each.uses]
            if not self.combination.reuses_slots:
                assert old is (self.rows()[0] if len(self.slots) == CAPACITY else None), "out of turn"
            elif spent or len(self.slots) < CAPACITY:
                assert old is None or old in spent, f"{slots}: there was room in {spent}"
            row.slot, self.slots[slot] = slot, row

    def keep_best(self, rows, slots):
        best = sorted(row["rank"] for row in [*self.rows(), *rows])[-CAPACITY:]
        for row, slot in zip(rows, slots, strict=True):
            if slot >= 0:
                row.slot, self.slots[slot] = slot, row
        assert sorted(row["rank"] for row in self.rows()) == best

    # Episodes

    def future(self, row, across=False):
        """It and the stored steps that follow it."""
        rows = [row]
        while (across or not rows[-1][DONE][0]) and self.holds(rows[-1].after):
            rows.append(rows[-1].after)
        return rows

    def window(self, row):
        """The steps of its transition. None until they have all come."""
        steps = STEPS if self.combination.n_step else 1
        rows = self.future(row)[:steps]
        return rows if len(rows) == steps or rows[-1][DONE][0] else None

    def stack(self, row):
        """The steps of its frames. None if one has gone."""
        rows = [row]
        while len(rows) < (FRAMES if self.combination.frame_stack else 1):
            earlier = rows[0] if rows[0]["is_init"][0] else rows[0].before
            if not self.holds(earlier):
                return None
            rows.insert(0, earlier)
        return rows

    def is_complete(self, row):
        return bool(self.window(row) and self.stack(row))

    def transition(self, row, goal=NO_GOAL):
        """What a batch has for this row."""
        combination, window = self.combination, self.window(row)
        values = row.values | {key: value for key, value in window[-1].values.items() if key[0] == "next"}
        rewards = [each[REWARD][0] if goal == NO_GOAL else goal - each[ACHIEVED][0] for each in window]
        values[REWARD] = [sum(GAMMA**later * reward for later, reward in enumerate(rewards))]
        values["desired_goal"] = values["next", "desired_goal"] = [goal]
        if combination.n_step:
            values["steps_to_next_obs"] = [len(window)]
        if combination.frame_stack:
            values[PIXELS] = [each[PIXELS] for each in self.stack(row)]
            frames = values[PIXELS] + [each[PIXELS] for each in window[1:]]
            values[NEXT_PIXELS] = [*frames[1 - FRAMES :], window[-1][NEXT_PIXELS]]
        return values

    # Drawing

    def candidates(self, version):
        """The rows that a draw of single steps chooses from."""
        rows = [row for row in self.unread() if self.is_complete(row)]
        return [row for row in rows if not (self.combination.has("staleness") and is_stale([row], version))]

    def groups(self):
        """Those that have enough rows for a batch in which none comes twice."""
        keys = [row["group"] for row in self.candidates(0)]
        return {key for key in keys if keys.count(key) >= GROUP}

    def slices(self):
        """Every slice that may be drawn."""
        across, found = self.combination.has("across"), set()
        usable = [row for row in self.rows() if self.is_complete(row)]
        runs = [tuple(itertools.takewhile(usable.__contains__, self.future(row, across))) for row in usable]
        for run in runs:
            if len(run) >= SLICE and not any(run[0] in other[1:] for other in runs):
                overhang = SLICE - 1 if self.combination.has("span") else 0
                starts = range(
                    0 if self.combination.has("right") else -overhang, len(run) - SLICE + overhang + 1
                )
                found |= {run[max(start, 0) : start + SLICE] for start in starts}
        return {each for each in found if each[0].uses}

    def use(self, rows):
        """A slice uses its first row, and an episode's last slice also those that start none."""
        combination = self.combination
        size = SLICE if combination.has("slices") else 1
        for unit in {tuple(rows[at : at + size]) for at in range(0, len(rows), size)}:
            is_last = not (combination.has("span") or combination.has("across")) and unit[-1][DONE][0]
            for row in unit if is_last else unit[:1]:
                row.uses = max(row.uses - 1, 0)

    def front(self, size, version):
        """The rows that a queue gives next, and the stale ones that it passes on its way."""
        units, given, stale = [[row] for row in self.candidates(version)], [], []
        if self.combination.has("groups"):
            groups = {}
            for (row,) in units:
                groups.setdefault(row["group"], []).append(row)
            units = [group for group in groups.values() if len(group) == GROUP]
            units.sort(key=lambda group: group[-1]["id"])
        for unit in units:
            if len(given) < size:
                (stale if is_stale(unit, version) else given).extend(unit)
        return given, stale


def is_stale(rows, version):
    return any(version - row["policy_version"] > STALEST for row in rows)
