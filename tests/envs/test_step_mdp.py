import itertools

import pytest
import torch
from tensordict import TensorDict, lazy_stack

from rlrs.envs import step_mdp
from tests.envs.toys import assert_same

FLAGS = ("keep_other", "exclude_reward", "exclude_done", "exclude_action")


def make_step(group):
    def entries(*names):
        return {(*group, name): torch.rand(3, 1) for name in names}

    step = TensorDict({**entries("obs", "action", "reward", "done"), ("other", "x"): torch.rand(3)}, [3])
    return step.set("next", TensorDict(entries("obs", "reward", "done"), [3]))


@pytest.mark.parametrize("group", [(), ("data",), ("a", "b")])
def test_every_combination_of_flags_equals_torchrl(group):
    theirs = pytest.importorskip("torchrl.envs").step_mdp
    step = make_step(group)
    before = step.clone()
    keys = {f"{name}_keys": (*group, name) if group else name for name in ("reward", "done", "action")}
    for values in itertools.product((False, True), repeat=4):
        options = {**dict(zip(FLAGS, values, strict=True)), **keys}
        assert_same(step_mdp(step, **options), theirs(step, **options))
        assert_same(step_mdp(lazy_stack(list(step)), **options).contiguous(), theirs(step, **options))
    assert_same(step, before)


def test_tensors_are_shared_and_groups_are_not():
    step = make_step(("data",))
    out = step_mdp(step)
    assert out["data", "obs"] is step["next", "data", "obs"]
    out["other", "y"] = torch.zeros(3)
    assert ("other", "y") not in step.keys(True)


def test_next_tensordict_is_updated_and_lists_of_keys_are_taken():
    target = TensorDict(kept=torch.zeros(3), batch_size=[3])
    out = step_mdp(
        make_step(()), target, reward_keys=["reward", "obs"], action_keys=["action", ("other", "x")]
    )
    assert out is target
    assert set(out.keys()) == {"kept", "done"}


def test_strings_and_ragged_tensors_pass():
    step = TensorDict(text=["a", "b"], batch_size=[2])
    step["next"] = lazy_stack([TensorDict(tokens=torch.arange(size), reward=1.0) for size in (2, 3)])
    out = step_mdp(step)
    assert out[1]["tokens"].tolist() == [0, 1, 2]
    assert out[1]["text"] == "b"
    assert "reward" not in out


def test_the_result_has_the_fields_that_tensordict_itself_gives_it():
    step = make_step(())
    step.names = ["time"]
    out = step_mdp(step)
    assert vars(out).keys() == vars(TensorDict._new_unsafe({}, out.batch_size)).keys()
    assert out.names == ["time"]


def test_a_step_without_next_is_refused():
    with pytest.raises(KeyError, match="next"):
        step_mdp(TensorDict(action=0))
