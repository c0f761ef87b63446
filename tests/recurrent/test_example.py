import runpy
from pathlib import Path

import torch


def test_the_example_runs_and_reports_policies_that_have_not_learnt(capsys, monkeypatch):
    monkeypatch.setattr(torch, "set_num_threads", lambda count: None)
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "recurrent.py"))
    settings = example["Settings"](
        batches=1, environments=4, steps=3, burn_in=1, updates=1, evaluation_steps=150
    )
    assert {"PPO, GRU", "DQN, LSTM"} <= set(example["main"](settings))
    returns = [float(line.split()[-1]) for line in capsys.readouterr().out.splitlines()[1:]]
    assert len(returns) == 4
    assert all(-1 <= each <= 1 for each in returns)
