"""The replay features in every combination, against a plain model of rows and episodes."""

import dataclasses
import json
import random
import tempfile
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from rlrs.data import NothingToSampleError, ReplayBufferEnsemble
from tests.data.replay.combinations import CAPACITY, SAMPLERS, SLICE, Combination, combinations
from tests.data.replay.model import PIXELS, frame
from tests.data.replay.subject import Subject, columns

pytestmark = pytest.mark.filterwarnings("ignore:.*(with replacement|staleness is negative)")
#: Each operation, and how common it is.
OPERATIONS = {"write": 10, "draw": 8, "update": 3, "set_at": 1, "write_back": 2, "prioritize": 2}
OPERATIONS |= {"empty": 0.5, "save": 1, "load": 1, "load_anew": 0.5, "duplicate": 0.5, "reopen": 1}
SIZE = 6


@dataclasses.dataclass
class Drawn:
    batch: object
    #: For each of its places: the subject, the row or None for padding, and what the row held then.
    places: list

    def current(self):
        return [subject.model.holds(row) for subject, row, _ in self.places]


class Play:
    """Operations on one combination's buffer. In an ensemble it is the second member."""

    def __init__(self, combination, directory, chance):
        self.combination, self.chance, self.drawn = combination, chance, []
        self.subject = Subject(combination, directory / "subject", chance)
        self.subjects = [self.subject]
        if combination.ensemble:
            other = Combination(combination.storage, "priorities", frame_stack=combination.frame_stack)
            self.subjects.insert(0, Subject(other, directory / "other", chance))
            self.subjects[0].write([(0, t == CAPACITY - 1) for t in range(CAPACITY)])
            self.buffer()

    def buffer(self, version=0):
        rb = self.subject.reader()
        if self.combination.has("staleness") or self.combination.has("queue"):
            rb.sampler.consumer_version = version
        if self.combination.ensemble:
            return ReplayBufferEnsemble(self.subjects[0].reader(), rb, sample_from_all=True)
        return rb

    def run(self, name):
        if name in ("load", "load_anew") and self.subject.saved is None:
            self.subject.save()
        getattr(self if hasattr(self, name) else self.subject, name)()
        if name in ("load_anew", "duplicate"):
            self.drawn.clear()  # Those are another table's.
        for subject in self.subjects if name in ("update", "prioritize") else [self.subject]:
            subject.check_rows()

    def draw(self):
        subject, version = self.subject, self.chance.randrange(4)
        rb, available = self.buffer(version), subject.can_give(SIZE, version)
        if self.combination.ensemble and self.combination.uses and available < SIZE:
            return  # The rows of a part of a line would stay in this ensemble.
        if not available:
            with pytest.raises(NothingToSampleError):
                rb.sample(SIZE * len(self.subjects))
            return subject.pass_over_stale(SIZE, version)
        batch, places = rb.sample(SIZE * len(self.subjects)), []
        for number, subject in enumerate(self.subjects):
            line = batch[number] if self.combination.ensemble else batch
            slots = line["index", "index"] if self.combination.ensemble else line["index"]
            rows = subject.check_batch(line, slots, SIZE, version)
            places += [(subject, row, row and dict(row.values)) for row in rows]
        self.drawn = [*self.drawn[-2:], Drawn(batch, places)]

    def new_values(self):
        """A function from a row's id to some new entries."""
        combination, salt = self.combination, self.chance.randrange(1, 100)
        keys = ["latent", "policy_version", "rank"]
        keys += [] if combination.sampler == "queue-groups" else ["group"]
        keys += [] if combination.store_once or combination.late else [PIXELS]
        keys = self.chance.sample(keys, 2)

        def values(number):
            own = {"latent": [salt, number], PIXELS: frame(number, salt), "rank": (number * salt) % 20}
            own |= {"policy_version": (number + salt) % 4, "group": (number + salt) % 3}
            return {key: own[key] for key in keys}

        return values

    def update(self):
        if self.drawn:
            drawn, values = self.chance.choice(self.drawn), self.new_values()
            patch = [values(row["id"] if row else 0) for _, row, _ in drawn.places]
            shaped = {key: each.unflatten(0, drawn.batch.shape) for key, each in columns(patch).items()}
            result = self.buffer().update_if_present(
                index=drawn.batch["index"], generation=drawn.batch["index_generation"], patch=shaped
            )
            assert result.updated.reshape(-1).tolist() == drawn.current()
            for (_, row, _), own, is_current in zip(drawn.places, patch, drawn.current(), strict=True):
                if is_current:
                    row.values |= own

    def set_at(self):
        if rows := self.subject.model.rows():
            row = self.chance.choice(rows)
            for key, values in columns([own := self.new_values()(row["id"])]).items():
                self.subject.reader().set_at_(key, values[0], row.slot)
            row.values |= own

    def write_back(self):
        if not self.drawn:
            return
        combination, drawn, salt = (
            self.combination,
            self.chance.choice(self.drawn),
            self.chance.randrange(100),
        )
        batch, rb = drawn.batch.clone(), self.buffer()
        batch["latent"] = torch.stack([torch.full_like(batch["id"], salt), batch["id"]], -1)
        if combination.ensemble or combination.hindsight or combination.n_step or combination.frame_stack:
            # These are not the stored rows. A batch that is all stale need not be looked at.
            if any(drawn.current()):
                with pytest.raises(ValueError, match=r"update_if_present|Nothing was written"):
                    rb[batch["index"]] = batch
            return
        rb[batch["index"]] = batch
        for (_, row, then), is_current in zip(drawn.places, drawn.current(), strict=True):
            if is_current:
                row.values = then | {"latent": [salt, row["id"]]}

    def prioritize(self):
        if not (self.drawn and any(each.combination.has("priorities") for each in self.subjects)):
            return
        drawn, salt = self.chance.choice(self.drawn), self.chance.randrange(4)
        errors = [1.0 + (row["id"] + salt) % 4 if row else 1.0 for _, row, _ in drawn.places]
        batch, current, rb = drawn.batch.clone(), drawn.current(), self.buffer()
        changes = dict(enumerate(errors))
        if self.combination.sampler == "slices-priorities" and self.chance.random() < 0.7:
            # The first step of each slice is burn-in.
            first = len(errors) - len(batch[-1] if self.combination.ensemble else batch)
            tails = {at: errors[at + 1 : at + SLICE] for at in range(first, len(errors), SLICE)}
            own = batch[-1] if self.combination.ensemble else batch
            rb.update_slice_priority(own, torch.tensor(list(tails.values())), eta=0.75)
            changes = {at: 0.75 * max(tail) + 0.25 * sum(tail) / len(tail) for at, tail in tails.items()}
        else:
            rb.update_tensordict_priority(batch.set("td_error", torch.tensor(errors).reshape(batch.shape)))
        for at in (at for at in changes if current[at]):
            drawn.places[at][1].priority = changes[at]

    def finish(self):
        self.subject.check_reach(self.chance.randrange(4))
        assert json.loads(self.subject.reader().storage._table.verify())["faults"] == []


def scratch():
    """In memory where it can be, since every checkpoint syncs."""
    return tempfile.TemporaryDirectory(dir="/dev/shm" if Path("/dev/shm").is_dir() else None)


def play(combination, seed, length):
    torch.manual_seed(seed)
    chance = random.Random(seed)
    with scratch() as directory:
        game = Play(combination, Path(directory), chance)
        for _ in range(length):
            game.run(*chance.choices(list(OPERATIONS), list(OPERATIONS.values())))
        game.finish()


def check_against_the_model(sampler, examples):
    accepted = [each for each in combinations(sampler) if not each.refusals()]
    random.Random(sampler).shuffle(accepted)

    @settings(
        max_examples=examples,
        deadline=None,
        derandomize=True,
        database=None,
        suppress_health_check=list(HealthCheck),
    )
    @given(st.sampled_from(accepted), st.integers(0, 2**32), st.integers(0, 30))
    def check(combination, seed, shorter):
        play(combination, seed, 45 - shorter)

    check()


def check_refusals(some):
    for combination in some:
        with scratch() as directory:
            try:
                Play(combination, Path(directory), random.Random(0))
                message = None
            except ValueError as error:
                message = str(error)
        if refusals := combination.refusals():
            assert message is not None, f"{combination} is not refused"
            assert any(all(name in message for name in names) for names in refusals), (combination, message)
        else:
            assert message is None, combination


@pytest.mark.parametrize("sampler", SAMPLERS)
def test_a_combination_behaves_as_the_model_says(sampler):
    check_against_the_model(sampler, examples=6)


@pytest.mark.parametrize("sampler", SAMPLERS)
def test_exactly_the_listed_combinations_are_refused_and_by_name(sampler):
    check_refusals([*combinations(sampler, [1]), *combinations(sampler, [2], ["memory"])])
