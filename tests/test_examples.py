"""The scripts written for TorchRL run on either library, with nothing but their imports changed."""

import csv
import math
import re
import runpy
import sys
from pathlib import Path

import pytest
import torch

EXAMPLES = Path(__file__).parents[1] / "examples"
SCRIPTS = {
    "sac": (["--updates=2"], {"train/loss_actor", "train/loss_qvalue", "train/alpha"}),
    "ppo": (["--epochs=2", "--batch-size=50"], {"train/loss_objective", "train/loss_critic"}),
}


@pytest.mark.parametrize("library", ["rlrs", "torchrl"])
@pytest.mark.parametrize("algorithm", SCRIPTS)
def test_a_torchrl_script_trains_with_only_its_imports_changed(algorithm, library, tmp_path, monkeypatch):
    pytest.importorskip(library)
    options, losses = SCRIPTS[algorithm]
    source = (EXAMPLES / f"{algorithm}_from_torchrl.py").read_text()
    source = re.sub(r"^from rlrs\b", f"from {library}", source, flags=re.MULTILINE)
    assert set(re.findall(r"(?:from|import) (rlrs|torchrl)\b", source)) == {library}
    script = tmp_path / "train.py"
    script.write_text(source)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", [str(script), "--frames=300", "--frames-per-batch=100", *options])
    with torch.random.fork_rng():
        runpy.run_path(str(script), run_name="__main__")

    (folder,) = tmp_path.glob("runs/*/scalars")
    logged = {
        path.relative_to(folder).with_suffix("").as_posix(): list(csv.reader(path.read_text().splitlines()))
        for path in folder.rglob("*.csv")
    }
    for name in losses:
        assert [int(step) for step, _ in logged[name]] == [100, 200, 300]
    assert logged["train/reward"]
    assert [int(step) for step, _ in logged["eval/reward"]] == [300]
    assert all(math.isfinite(float(value)) for rows in logged.values() for _, value in rows)


def test_the_mappo_example_trains():
    pytest.importorskip("vmas")
    main = runpy.run_path(str(EXAMPLES / "mappo.py"))["main"]
    with torch.random.fork_rng():
        ((before, after),) = main(["--batches=1", "--envs=4", "--steps=5"])
    assert math.isfinite(after)
    assert after != before
