"""Runs' folders after a kill, on a full disk, and with files that are cut, edited or another run's."""

import codecs
import contextlib
import fcntl
import json
import os
import resource
import shutil
import stat
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import rlrs
from rlrs.cli import main
from rlrs.data import LazyMemmapStorage
from tests.cli.commands import command, one_line, quick
from tests.recipes.short import metrics

pytestmark = pytest.mark.usefixtures("_no_curve")
RUN = Path("run")
RESUME = [*quick(frames=128), "--resume"]


@pytest.fixture
def _run(_no_curve):
    assert main(quick(frames=96)) == 0


def files(folder=RUN):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


def test_a_run_killed_at_any_moment_resumes_or_starts_afresh(tmp_path, monkeypatch):
    words = [*command(frames=96, eval_every=64, eval_steps=2), "--no-progress", "--no-capture"]
    killer = [sys.executable, "-m", "tests.cli.killed", tmp_path, *words]
    subprocess.run(killer, cwd=Path(__file__).parents[2], check=True, capture_output=True)
    folders = sorted(tmp_path.glob("*/runs/*"), key=lambda path: int(path.parts[-3]))
    assert len(folders) > 15
    for folder in folders:
        monkeypatch.chdir(folder.parents[1])
        shutil.copytree(folder, "copy")
        has_rows = (folder / "replay/table.rlrs").exists() and len(rlrs.open("copy/replay")) > 0
        assert main([*words, "--folder", "copy"]) == (2 if has_rows else 0)
        assert main([*words, "--resume"]) == 0
        assert [row["frames"] for row in metrics(folder)] in ([64, 96], [96])
        batch = rlrs.open(folder / "replay", rate_limiter=None).sample(64)
        assert batch["next", "reward"].max() == pytest.approx(sum(0.99**step for step in range(5)))
        assert "priority_weight" in batch


def test_a_run_that_stored_nothing_may_change_every_setting():
    assert main(quick("ppo", frames=32)) == 0
    for name in set(files()) - {"settings.json"}:
        (RUN / name).unlink()
    assert main([*quick("ppo", frames=32, hidden=(3,)), "--resume"]) == 0


@pytest.mark.parametrize("name", ["notes.txt", "settings.json"])
def test_someone_elses_folder_is_left_as_it_is(name, capsys):
    RUN.mkdir()
    (RUN / name).write_text("{}")
    assert "not empty" in one_line(quick(), 2, capsys)
    one_line(RESUME, 2, capsys)
    assert files() == {name: b"{}"}
    assert "a file is in its way" in one_line(command(folder=RUN / name), 2, capsys)


def test_the_lock_is_one_that_nfs_grants(monkeypatch):
    flock, locked = fcntl.flock, []

    def as_on_nfs(file, operation):
        is_file = stat.S_ISREG(os.fstat(file if isinstance(file, int) else file.fileno()).st_mode)
        locked.append(is_file and fcntl.fcntl(file, fcntl.F_GETFL) & os.O_ACCMODE != os.O_RDONLY)
        flock(file, operation)

    monkeypatch.setattr(fcntl, "flock", as_on_nfs)
    assert main(quick(frames=32)) == 0
    assert locked == [True]


@pytest.mark.usefixtures("_run")
def test_a_table_that_is_open_on_another_machine_gets_one_line(monkeypatch, capsys):
    def busy(*args, **options):
        raise RuntimeError("This table is open on another machine.")

    monkeypatch.setattr(rlrs, "open", busy)
    assert "'run/replay'. This table is open on another machine" in one_line(RESUME, 2, capsys)


@pytest.mark.usefixtures("_run")
def test_a_run_that_is_to_go_further_no_longer_has_a_result(monkeypatch):
    def interrupt(*args):
        raise KeyboardInterrupt

    monkeypatch.setattr("rlrs.recipes.Run.advance", interrupt)
    assert main(RESUME) == 130
    assert not (RUN / "result.json").exists()


def test_each_frame_count_has_one_row():
    assert main(quick()) == 0
    rows = metrics(RUN)
    assert [row["frames"] for row in rows] == [128, 256]
    assert rows[-1]["updates"] == json.loads((RUN / "result.json").read_text())["updates"]
    (RUN / "policy.pt").unlink()
    assert main([*quick(), "--resume"]) == 0
    assert [row["frames"] for row in metrics(RUN)] == [128, 256]


@contextlib.contextmanager
def files_of_at_most(size):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def test_a_full_disk_names_the_file_and_keeps_the_checkpoint(capsys):
    assert main(quick("ppo", frames=32, hidden=(512, 512))) == 0
    before, resume = files(), [*quick("ppo", frames=64, hidden=(512, 512)), "--resume"]
    with files_of_at_most(2**22):
        assert "Cannot write 'run/checkpoint.pt'" in one_line(resume, 1, capsys)
    assert files()["checkpoint.pt"] == before["checkpoint.pt"]
    assert set(files()) <= set(before)
    assert main(resume) == 0


def test_a_table_without_room_names_the_capacity_which_can_then_change(capsys):
    with files_of_at_most(2**24):
        assert "--capacity" in one_line(quick(capacity=10**6), 1, capsys)
        assert main(quick(frames=32)) == 0


@pytest.mark.usefixtures("_run")
@pytest.mark.parametrize("name", ["checkpoint.pt", "policy.pt", "settings.json"])
def test_a_cut_or_changed_file_is_named_before_anything_is_written(name, capsys):
    whole = (RUN / name).read_bytes()
    damaged = [whole[: len(whole) * tenths // 10] for tenths in range(10)] + [b"[" * 10**5, b"\x80\x02X"]
    if name != "settings.json":
        weights = next(iter(torch.load(RUN / "policy.pt").values())).numpy().tobytes()
        damaged.append(whole.replace(weights, bytes(len(weights))))
    for content in damaged:
        (RUN / name).write_bytes(content)
        before = files()
        assert name in one_line(RESUME, 2, capsys)
        assert files() == before


@pytest.mark.usefixtures("_run")
def test_another_runs_checkpoint_or_table_is_refused(capsys):
    os.rename(RUN, "other")
    assert main(quick(frames=96, gamma=0.5)) == 0
    shutil.copy("other/checkpoint.pt", RUN)
    assert "gamma=0.99, not 0.5" in one_line([*RESUME, "--gamma", "0.5"], 2, capsys)

    shutil.rmtree(RUN)
    assert main(quick(env="Acrobot-v1", frames=96)) == 0
    resume = [*quick(env="Acrobot-v1"), "--resume"]
    shutil.copy("other/replay/table.rlrs", RUN / "replay")
    assert "'run/replay' does not fit" in one_line(resume, 2, capsys)
    rows = rlrs.open("other/replay")[:]
    LazyMemmapStorage(500, scratch_dir=RUN / "replay", existsok=True).set(range(96), rows)
    assert "'run/replay' does not fit" in one_line(resume, 2, capsys)
    os.truncate(RUN / "replay/table.rlrs", 100)
    assert "run/replay" in one_line(resume, 1, capsys)


@pytest.mark.usefixtures("_run")
def test_settings_are_read_as_editors_save_them(capsys):
    file = RUN / "settings.json"
    text = file.read_text()
    for content in (codecs.BOM_UTF8 + text.encode(), text.replace("\n", "\r\n").encode("utf-16")):
        file.write_bytes(content)
        assert main(["eval", "run", "--no-capture"]) == 0
    for name, value in {"capture": "false", "frames": "96", "hiden": [8], "lr": 10**400}.items():
        file.write_text(json.dumps(json.loads(text) | {name: value}))
        line = one_line(["eval", "run"], 2, capsys)
        assert "settings.json" in line
        assert name in line
