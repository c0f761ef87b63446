import gc

import pytest


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """The imported libraries are 700,000 objects that stay. Every full collection would go through them."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()
