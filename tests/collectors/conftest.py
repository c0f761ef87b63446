import pytest


@pytest.fixture
def make():
    """Makes collectors, and shuts them down after the test."""
    made = []

    def build(kind, *args, **kwargs):
        made.append(kind(*args, **kwargs))
        return made[-1]

    yield build
    for collector in made:
        collector.shutdown(raise_on_error=False)
