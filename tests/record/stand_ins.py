"""A module that stands in for wandb, and keeps what it is told."""

import sys
import types


def install_wandb(monkeypatch):
    run = types.SimpleNamespace(rows=[], axes={}, settings={}, options=None, finished=False)
    run.log = lambda row, step=None, commit=True: run.rows.append(row if step is None else (step, row))
    run.define_metric = lambda name, step_metric=None: run.axes.update({name: step_metric})
    run.config = types.SimpleNamespace(update=lambda values, allow_val_change: run.settings.update(values))
    run.finish = lambda: setattr(run, "finished", True)

    def init(**options):
        run.options = options
        return run

    module = types.ModuleType("wandb")
    module.init = init
    module.Video = lambda frames, fps, format: (frames.shape, fps, format)
    module.Histogram = lambda data, num_bins: (list(data), num_bins)
    monkeypatch.setitem(sys.modules, "wandb", module)
    return run
