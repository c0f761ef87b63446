import pytest
import torch


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture
def same_as_torchrl():
    """``same_as_torchrl(run)`` compares ``run(modules, data)`` under one seed for the two libraries."""
    theirs = pytest.importorskip("torchrl.modules"), pytest.importorskip("torchrl.data")
    import rlrs.data
    import rlrs.modules

    def compare(run, **tolerances):
        results = []
        for library in ((rlrs.modules, rlrs.data), theirs):
            torch.manual_seed(0)
            result = run(*library)
            results.append(result.to_dict() if hasattr(result, "to_dict") else result)
        torch.testing.assert_close(*results, **tolerances)

    return compare
