"""Programs written against earlier releases keep working."""

import json

import pytest

from tests.compatibility.surface import (
    RECORD,
    WORDS,
    breaks,
    parameters,
    public_modules,
    resolve,
    surface,
    words,
)

RECORDED = json.loads(RECORD.read_text())


def test_no_name_is_lost_and_no_signature_breaks():
    public_modules()
    found = {path: resolve(path) for path in RECORDED}
    assert [
        path for path, old in RECORDED.items() if old is not None and breaks(old, parameters(found[path]))
    ] == []


def test_every_public_name_is_recorded():
    assert set(surface()) - set(RECORDED) == set(), "record them with: python -m tests.compatibility.surface"


def test_no_flag_key_or_extra_is_lost():
    found = words()
    lost = {name: set(old) - set(found.get(name, ())) for name, old in json.loads(WORDS.read_text()).items()}
    assert {name: values for name, values in lost.items() if values} == {}


@pytest.mark.parametrize(
    ("new", "broken"),
    [
        (["a", "b=1", ":c=2", ":d=3"], False),
        (["a=0", "b=1", "c=2"], False),
        (["a", "b=5", ":c=2"], True),
        (["b=1", "a", ":c=2"], True),
        (["a", ":b=1", ":c=2"], True),
        (["a", "b=1"], True),
        (["a", "b=1", ":c=2", ":d"], True),
    ],
)
def test_what_counts_as_a_break(new, broken):
    assert breaks(["a", "b=1", ":c=2"], new) == broken
