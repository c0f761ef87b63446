"""Every combination of the replay features: how it is built, and which ones are refused."""

import dataclasses
import itertools

from rlrs import data

CAPACITY, SLICE, STEPS, GAMMA, FRAMES, GROUP, USES, STALEST = 10, 3, 3, 0.5, 3, 2, 2, 1
STORAGES = {
    "memory": lambda directory: data.LazyTensorStorage(CAPACITY),
    "directory": lambda directory: data.LazyMemmapStorage(CAPACITY, scratch_dir=directory),
    "heterogeneous": lambda directory: data.LazyStackStorage(CAPACITY, scratch_dir=directory),
}
SAMPLERS = {
    "uniform": lambda: data.RandomSampler(),
    "epochs": lambda: data.SamplerWithoutReplacement(),
    "priorities": lambda: data.PrioritizedSampler(CAPACITY, 1.0, 1.0),
    "slices": lambda: data.SliceSampler(slice_len=SLICE),
    "slices-span": lambda: data.SliceSampler(slice_len=SLICE, span=True, pad_output=True),
    "slices-span-right": lambda: data.SliceSampler(slice_len=SLICE, span=(False, True), pad_output=True),
    "slices-across": lambda: data.SliceSampler(slice_len=SLICE, across_episodes=True),
    "slices-priorities": lambda: data.PrioritizedSliceSampler(CAPACITY, 1.0, 1.0, slice_len=SLICE),
    "groups": lambda: data.PromptGroupSampler(samples_per_group=GROUP, group_key="group"),
    "staleness": lambda: data.StalenessAwareSampler(STALEST),
    "consuming": lambda: data.ConsumingSampler(USES),
    "queue": lambda: data.QueueSampler(max_staleness=STALEST),
    "queue-groups": lambda: data.QueueSampler(group_key="group", group_size=GROUP, max_staleness=STALEST),
}


def reward_fn(steps):
    return (steps["desired_goal"] - steps["next", "achieved_goal"]).float()


@dataclasses.dataclass(frozen=True, repr=False)
class Combination:
    storage: str
    sampler: str
    compress: bool = False
    store_once: bool = False
    n_step: bool = False
    frame_stack: bool = False
    ranking: bool = False
    hindsight: bool = False
    #: With ``consume_after_n_samples``.
    consume: bool = False
    #: The first rows come from a buffer that makes no links.
    late: bool = False
    ensemble: bool = False

    def __repr__(self):
        flags = "".join(f", {name}=True" for name in FLAGS if getattr(self, name))
        return f"Combination({self.storage!r}, {self.sampler!r}{flags})"

    def has(self, word):
        return word in self.sampler.split("-")

    @property
    def is_linked(self):
        return self.has("slices") or self.store_once or self.n_step or self.frame_stack or self.hindsight

    @property
    def uses(self):
        return 1 if self.has("queue") else USES if self.consume or self.has("consuming") else None

    @property
    def reuses_slots(self):
        """Whether new rows take the slots of used-up ones first."""
        return self.uses and not self.is_linked and self.sampler not in ("queue", "groups", "staleness")

    def without_links(self):
        sampler = (
            "priorities" if self.has("priorities") else "uniform" if self.has("slices") else self.sampler
        )
        off = dict.fromkeys(["store_once", "n_step", "frame_stack", "hindsight"], False)
        return dataclasses.replace(self, sampler=sampler, **off)

    def arguments(self):
        """Those that a table does not store."""
        return {"reward_fn": reward_fn} if self.hindsight else {}

    def build(self, storage):
        writer = data.TensorDictRoundRobinWriter(track_generations=True)
        if self.ranking:
            writer = data.TensorDictMaxValueWriter("rank", track_generations=True)
        options = {
            "compress": {"compress": ["pixels", "latent"]},
            "store_once": {"store_once": ["pixels"]},
            "n_step": {"n_step": STEPS, "gamma": GAMMA},
            "frame_stack": {"frame_stack": {"pixels": FRAMES}},
            "hindsight": {"her_ratio": 0.5, "achieved_goal_key": ("next", "achieved_goal")},
            "consume": {"consume_after_n_samples": self.uses},
        }
        chosen = {
            key: value for name, own in options.items() if getattr(self, name) for key, value in own.items()
        }
        cls = data.HERReplayBuffer if self.hindsight else data.TensorDictReplayBuffer
        return cls(
            storage=storage, sampler=SAMPLERS[self.sampler](), writer=writer, **chosen, **self.arguments()
        )

    def refusals(self):
        """The names in each error that its construction may give. Without any, it must work."""
        return [names for names, applies in REFUSED.items() if applies(self)]


FLAGS = [field.name for field in dataclasses.fields(Combination)][2:]
REFUSED = {
    ("TensorDictMaxValueWriter", "slices, n_step"): lambda c: c.ranking and c.is_linked,
    ("TensorDictMaxValueWriter", "cannot be combined"): lambda c: c.ranking and c.uses,
    ("consume_after_n_samples", "without replacement"): lambda c: c.consume and c.has("epochs"),
    ("QueueSampler", "group_key"): lambda c: c.sampler == "queue-groups" and c.is_linked,
    ("n_step, store_once or frame_stack", "fixed fields"): lambda c: (
        c.storage == "heterogeneous" and (c.n_step or c.store_once or c.frame_stack)
    ),
    ("store_once", "written without"): lambda c: c.late and c.store_once,
    ("across_episodes", "written without"): lambda c: c.late and c.has("across"),
    ("ranks or consumes its rows", "cannot be linked"): lambda c: (
        c.late and c.is_linked and c.without_links().reuses_slots
    ),
    ("consume_after_n_samples", "a left span"): lambda c: c.consume and c.sampler == "slices-span",
    ("frame_stack", "this queue keeps"): lambda c: c.late and c.frame_stack and c.has("queue"),
}


def combinations(sampler, counts=None, storages=STORAGES):
    """Those with so many flags, by default with any number."""
    for count in counts or range(len(FLAGS) + 1):
        for storage, flags in itertools.product(storages, itertools.combinations(FLAGS, count)):
            yield Combination(storage, sampler, **dict.fromkeys(flags, True))
