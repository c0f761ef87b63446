import pytest


def pytest_itemcollected(item):
    # Most tests here look at one call of a loss, and so make no updater.
    item.add_marker(pytest.mark.filterwarnings("ignore:.*target networks and no updater"))
