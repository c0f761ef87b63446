"""The short form of the campaigns on each feature. tests/stress/campaigns.py has the long one."""

import random
from functools import partial

import pytest

from tests.data.replay import feature_kinds as kinds
from tests.data.replay.campaign import Campaign, RankedCampaign
from tests.data.replay.consumption_campaign import CONSUMERS, ConsumptionCampaign
from tests.data.replay.damage import flip_and_look, lose_power, small_table
from tests.data.replay.feature_damage import (
    flip_and_drain,
    half_read_table,
    lose_power_while_consuming,
    lose_power_while_updating,
)

pytestmark = pytest.mark.filterwarnings("ignore:The queue dropped")
CAMPAIGNS = {
    "updates": partial(Campaign, kinds.Updated(), updaters=2),
    "compressed-updates": partial(Campaign, kinds.Updated(["wide"]), updaters=2),
    "heterogeneous-updates": partial(Campaign, kinds.UpdatedHeterogeneous(["data"]), updaters=2),
    "ranking": partial(RankedCampaign, kinds.Ranked(["wide"])),
    "hindsight": partial(Campaign, kinds.Hindsight(["frame"])),
    "across-episodes": partial(Campaign, kinds.Across(["frame"])),
    "late-links": partial(Campaign, kinds.Late(["frame"])),
    "groups": partial(Campaign, kinds.Groups(["wide"]), updaters=1),
    "staleness": partial(Campaign, kinds.Staleness(), updaters=1),
    "ensemble": partial(Campaign, kinds.Mixed(["wide"]), updaters=1),
} | {name: partial(ConsumptionCampaign, name) for name in CONSUMERS}
# The features that put bytes of their own on disk.
STORED = {"ranking": kinds.Ranked(["wide"]), "across-episodes": kinds.Across(["frame"])}
#: How to make a closed table, and how to change one of its bytes and look.
CHANGES = {name: (partial(small_table, kind), flip_and_look) for name, kind in STORED.items()}
CHANGES |= {name: (partial(half_read_table, kind), flip_and_drain) for name, kind in CONSUMERS.items()}
POWER_LOSSES = {name: partial(lose_power, kind) for name, kind in STORED.items()}
POWER_LOSSES |= {name: partial(lose_power_while_consuming, kind) for name, kind in CONSUMERS.items()}
POWER_LOSSES |= {"updates": partial(lose_power_while_updating, kinds.Updated(["wide"]))}


@pytest.mark.parametrize("name", CAMPAIGNS)
def test_a_feature_keeps_its_promises_through_kills_and_stops(name, tmp_path):
    counts = CAMPAIGNS[name](128, tmp_path / "table", tmp_path / "saved").run(kills=6, stops=3, rows=500)
    assert min(counts["written"], counts["audited"]) > 128


@pytest.mark.parametrize("name", CHANGES)
def test_a_changed_byte_is_reported_or_harmless(name, tmp_path):
    (make, flip), chance = CHANGES[name], random.Random(0)
    table = make(tmp_path)
    assert "reported" in {flip(table, offset, chance) for offset in chance.sample(table.offsets, 40)}


@pytest.mark.parametrize("name", POWER_LOSSES)
def test_a_power_loss_undoes_nothing_that_was_flushed(name, tmp_path):
    POWER_LOSSES[name](tmp_path, random.Random(0))
