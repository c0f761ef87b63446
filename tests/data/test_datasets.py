"""Data sets that are recorded here, in the formats of D4RL and Minari."""

import pickle
import shutil

import numpy as np
import pytest
import torch
from gymnasium import spaces

from rlrs.data import Bounded, Categorical, RoundRobinWriter, SamplerWithoutReplacement, SliceSampler
from rlrs.data.datasets import D4RLExperienceReplay, MinariExperienceReplay
from rlrs.data.datasets._d4rl import file_names
from rlrs.envs import DoubleToFloat
from tests.envs.toys import assert_same

h5py, minari = pytest.importorskip("h5py"), pytest.importorskip("minari")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:minari")

#: The length of each episode, and how it ends.
EPISODES = [(3, "terminal"), (4, "timeout"), (1, "timeout"), (1, "terminal"), (2, "both"), (3, "open")]


@pytest.fixture(autouse=True)
def _own_folders(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "minari"))
    monkeypatch.delenv("D4RL_DATASET_DIR", raising=False)


def columns():
    """An observation is ``[episode + 1, step]``."""
    rows = [
        (
            number + 1,
            t,
            t == length - 1 and end in ("terminal", "both"),
            t == length - 1 and end in ("timeout", "both"),
        )
        for number, (length, end) in enumerate(EPISODES)
        for t in range(length)
    ]
    episode, t, terminals, timeouts = map(np.array, zip(*rows, strict=True))
    observations = np.stack([episode, t], 1).astype(np.float32)
    return {
        "observations": observations,
        "next_observations": observations + np.float32([0, 1]),
        "actions": -observations[:, 1:],
        "rewards": np.float32(10 * episode + t),
        "terminals": terminals,
        "timeouts": timeouts,
        "infos/qpos": np.float64(t + 1),
    }


@pytest.fixture
def save(tmp_path):
    def write(name="toy-v2.hdf5", **changes):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        with h5py.File(tmp_path / name, "w") as file:
            for key, value in (columns() | changes).items():
                if value is not None:
                    file[key] = value
        return tmp_path / name

    return write


def listed(rows):
    keys = ["observation", *(("next", name) for name in ("observation", "reward", "terminated", "truncated"))]
    return list(zip(*(rows[key].squeeze(-1).tolist() for key in keys), strict=True))


def expected_steps(has_next=True):
    for number, (length, end) in enumerate(EPISODES, 1):
        terminates = end in ("terminal", "both")
        length -= not has_next and not terminates
        for t in range(length):
            is_last = t == length - 1
            following = [0, 0] if is_last and terminates and not has_next else [number, t + 1]
            yield (
                [number, t],
                following,
                10 * number + t,
                is_last and terminates,
                is_last and end != "terminal",
            )


@pytest.mark.parametrize("has_next", [True, False])
def test_d4rl_steps_end_and_follow_as_recorded(save, has_next):
    file = save(**({} if has_next else {"next_observations": None}))
    data = D4RLExperienceReplay(file, 64, sampler=SliceSampler(slice_len=2))
    rows = data[:]
    assert listed(rows) == list(expected_steps(has_next))
    assert torch.equal(rows["next", "done"], rows["next", "terminated"] | rows["next", "truncated"])
    assert not rows["done"].any()
    t, lengths = rows["observation"][:, 1], torch.tensor([0, *(length for length, _ in EPISODES)])
    assert torch.equal(rows["reward"][:, 0], (rows["next", "reward"][:, 0] - 1) * (t > 0))
    has_following = t + 1 < lengths[rows["observation"][:, 0].long()]
    assert rows["next", "info", "qpos"].tolist() == ((t + 2) * has_following).tolist()
    slices = data.sample().reshape(-1, 2)
    assert torch.equal(slices["observation"][:, 1], slices["next", "observation"][:, 0])


def test_without_timeouts_the_next_observations_show_the_ends(save):
    rows = D4RLExperienceReplay(save(timeouts=None), 4)[:]
    assert torch.equal(rows["next", "done"], D4RLExperienceReplay(save(), 4)[:]["next", "done"])
    with pytest.warns(UserWarning, match="neither 'timeouts'"):
        D4RLExperienceReplay(save(timeouts=None, next_observations=None), 4)
    rows = D4RLExperienceReplay(save(), 4, use_truncated_as_done=False)[:]
    assert torch.equal(rows["next", "done"], rows["next", "terminated"])


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("terminals", np.float32),
        ("timeouts", lambda column: np.uint8(column)[:, None]),
        ("rewards", lambda column: column[:, None]),
        ("observations", lambda column: column.astype(">f4")),
        ("next_observations", np.float64),
    ],
)
def test_a_column_that_is_saved_another_way_gives_the_same_rows(save, name, change):
    changed = D4RLExperienceReplay(save(**{name: change(columns()[name])}), 4)
    assert_same(changed[:], D4RLExperienceReplay(save(), 4)[:])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"terminals": None}, r"lacks.*'terminals'"),
        ({"actions": np.zeros((13, 1))}, r"14 rewards.*'actions'.*\[13, 1\]"),
        ({"terminals": np.full(14, 0.99)}, "'terminals' must be one flag"),
        ({"next_observations": np.zeros((14, 3))}, r"\[14, 3\]"),
        ({"done": np.zeros(14)}, "own 'done'"),
        ({key: value[:0] for key, value in columns().items()}, "no step"),
    ],
)
def test_a_file_that_does_not_fit_is_refused(save, changes, message):
    with pytest.raises(ValueError, match=message):
        D4RLExperienceReplay(save(**changes), 4)


def test_a_d4rl_file_is_found_by_its_id(save, tmp_path):
    save(".d4rl/datasets/hopper_medium_replay-v2.hdf5", **{"metadata/policy/kind": "tanh"})
    assert D4RLExperienceReplay("Hopper-medium-replay-v2", 4).metadata == {"policy": {"kind": "tanh"}}
    own = save("own/maze2d-umaze-sparse-v1.H5")
    assert D4RLExperienceReplay("maze2d-umaze-v1", 4, root="~/own").data_path == own
    with pytest.raises(FileNotFoundError, match=r"save it as .*d4rl/hopper-medium-v2\.hdf5"):
        D4RLExperienceReplay("hopper-medium-v2", 4)
    own.write_text("<html>Not found</html>")
    with pytest.raises(ValueError, match="not an HDF5 file"):
        D4RLExperienceReplay(own, 4)
    for option in ({"download": "force"}, {"from_env": True}, {"terminate_on_end": True}, {"other": 1}):
        with pytest.raises(NotImplementedError, match=next(iter(option))):
            D4RLExperienceReplay(own, 4, **option)


def test_no_id_finds_the_published_file_of_another():
    addresses = pytest.importorskip("torchrl.data.datasets.d4rl_infos").D4RL_DATASETS
    files = {name: url.split("/")[-1][:-5].lower().replace("_", "-") for name, url in addresses.items()}
    for name, file in files.items():
        assert set(file_names(name)[1:]) <= {file}
        assert set(file_names(name)) & set(files.values()) <= {file}
        assert file in file_names(name) or not name.endswith("-v2")


def test_d4rl_rows_are_torchrls_inside_episodes(save, tmp_path, monkeypatch):
    d4rl, file = pytest.importorskip("torchrl.data.datasets.d4rl"), save()
    monkeypatch.setattr(d4rl, "_download_dataset_from_url", lambda *_: str(file))
    monkeypatch.setenv("D4RL_DATASET_DIR", str(tmp_path))
    theirs = d4rl.D4RLExperienceReplay("hopper-medium-v2", 4, direct_download=True, root=tmp_path)[:]
    ours = D4RLExperienceReplay(file, 4)[:-1].exclude("index")
    flags = [("next", name) for name in ("done", "terminated", "truncated", "reward")]
    assert_same(ours.select(*flags), theirs.select(*flags).to_tensordict())
    inside = ~ours["next", "done"][:, 0] & (ours["observation"][:, 1] > 0)
    assert_same(ours[inside], theirs.exclude("index")[inside])


def record(name="toy/steps-v0", text=False):
    episodes, box = [], spaces.Box(0, 9, (2,), np.float64)
    for number, (length, end) in enumerate(EPISODES, 1):
        t = np.arange(length + 1)
        observations, last = np.stack([t * 0.0 + number, t], 1), t[1:] == length
        episode = minari.data_collector.EpisodeBuffer(
            observations={"at": observations, "words": [f"step {each}" for each in t]}
            if text
            else observations,
            actions=t[:-1] % 2,
            rewards=10.0 * number + t[:-1],
            terminations=last & (end in ("terminal", "both")),
            truncations=last & (end in ("timeout", "both")),
            infos={"t": t, "late": t[1:] * 2, f"only in {number}": t},
        )
        episodes.append(episode)
    space = spaces.Dict(at=box, words=spaces.Text(9)) if text else box
    kinds = {"observation_space": space, "action_space": spaces.Discrete(2)}
    return minari.create_dataset_from_buffers(name, episodes, **kinds)


def test_minari_steps_end_and_follow_as_recorded():
    record()
    data = MinariExperienceReplay("toy/steps-v0", 64, sampler=SliceSampler(slice_len=2))
    minari.delete_dataset("toy/steps-v0")
    rows, slices = data[:], data.sample().reshape(-1, 2)
    assert listed(rows) == list(expected_steps())
    assert torch.equal(slices["observation"][:, 1], slices["next", "observation"][:, 0])
    episode, t = rows["observation"].long().unbind(-1)
    assert torch.equal(rows["episode"], episode - 1)
    torch.testing.assert_close(rows["info"].to_dict(), {"t": t, "late": 2 * t})
    torch.testing.assert_close(rows["next", "info"].to_dict(), {"t": t + 1, "late": 2 * t + 2})
    assert data.metadata["total_steps"] == 14
    assert data.metadata["action_space"] == Categorical(2)
    assert data.metadata["observation_space"] == Bounded(0, 9, (2,), dtype=torch.float64)


def test_minari_rows_have_torchrls_keys_shapes_and_dtypes(tmp_path):
    datasets = pytest.importorskip("torchrl.data.datasets")
    record()
    with h5py.File(tmp_path / "minari/toy/steps-v0/data/main_data.hdf5", "a") as file:
        for number in range(len(EPISODES)):
            del file[f"episode_{number}/infos/only in {number + 1}"]
    theirs, ours = (
        kind("toy/steps-v0", 4, load_from_local_minari=True, root=tmp_path / "cache").sample()
        for kind in (datasets.MinariExperienceReplay, MinariExperienceReplay)
    )
    assert_same(ours.zero_(), theirs.clone().zero_())


def test_minari_text_is_kept():
    record(text=True)
    batch = MinariExperienceReplay("toy/steps-v0", 8).sample()
    steps = batch["next", "observation", "at"][:, 1].long().tolist()
    assert list(batch["next", "observation", "words"]) == [f"step {t}" for t in steps]


def test_a_minari_data_set_is_found_by_its_id_or_its_place(tmp_path):
    record()
    shutil.move(tmp_path / "minari", tmp_path / "moved")
    with pytest.raises(FileNotFoundError, match="minari download toy/steps-v0"):
        MinariExperienceReplay("toy/steps-v0", 4)
    assert len(MinariExperienceReplay("toy/steps-v0", 4, root="~/moved")) == 14
    for place in ("", "data", "data/main_data.hdf5"):
        assert len(MinariExperienceReplay(tmp_path / "moved/toy/steps-v0" / place, 4)) == 14


@pytest.fixture(params=["d4rl", "minari"])
def load(request, save):
    if request.param == "d4rl":
        return lambda **options: D4RLExperienceReplay(save(), 4, **options)
    record()
    return lambda **options: MinariExperienceReplay("toy/steps-v0", 4, **options)


def test_split_rows_are_padded_episodes(load):
    episodes = load(split_trajs=True)[:].exclude("index")
    assert episodes["mask"].sum(1).tolist() == [length for length, _ in EPISODES]
    assert listed(episodes[episodes["mask"]]) == list(expected_steps())
    assert not any(value.any() for value in episodes[~episodes["mask"]].values(True, True))


def test_a_data_set_is_a_buffer_that_takes_no_rows(load):
    cast = DoubleToFloat()
    data = load(sampler=SamplerWithoutReplacement(drop_last=True), prefetch=2, transform=cast)
    batches = list(data)
    assert len(torch.cat(batches)["index"].unique()) == 12
    assert batches[0]["next", "reward"].dtype == torch.float32
    for each in (data, pickle.loads(pickle.dumps(data))):
        with pytest.raises(RuntimeError, match="RoundRobinWriter"):
            each.extend(batches[0])
        assert listed(each[:]) == list(expected_steps())
    data = load(writer=RoundRobinWriter())
    data.extend(data[-1:])
    assert data[0]["observation"].tolist() == [6, 2]
