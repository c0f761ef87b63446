from pathlib import Path

import pytest

from tests.devices.device import IS_CUDA


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if Path(__file__).parent in item.path.parents:
            if IS_CUDA:
                item.add_marker("cuda")
            elif item.get_closest_marker("cuda"):
                item.add_marker(pytest.mark.skip("needs RLRS_TEST_DEVICE=cuda"))
