import pytest
from torch.distributions import Distribution


@pytest.fixture(autouse=True)
def _checked_distributions(monkeypatch):
    """Importing TorchRL turns torch's checks off for the whole process."""
    monkeypatch.setattr(Distribution, "_validate_args", True)
