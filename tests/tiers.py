"""Which tests are slow, and how the tests are shared out among pytest-xdist's workers."""

import pytest

# A test that needs one of these is slow, and needs no mark.
SLOW_FIXTURES = {"bucket", "cluster", "real_data", "rscript", "serve", "warm_python"}
# These groups gather tests from many files, and run first, in this order.
LONG_GROUPS = ["warm_python", "cluster", "keras"]


def uses_keras(test):
    """Tell by its name whether a test waits for JAX, which compiles anew in each process."""
    return "keras" in test.nodeid


def group_of(test):
    """Name the tests that go to the same worker, so that what they share is set up once."""
    for fixture in ("cluster", "warm_python", "bucket"):
        if fixture in test.fixturenames:
            return fixture
    if uses_keras(test):
        return "keras"
    return f"{test.path.parent.name}/{test.path.stem}"


def pytest_configure(config):
    config.option.loadscopereorder = False  # or pytest-xdist would sort the groups by their size


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    for test in items:
        if SLOW_FIXTURES.intersection(test.fixturenames) or uses_keras(test):
            test.add_marker(pytest.mark.slow)
        if hasattr(config, "workerinput"):
            test.add_marker(pytest.mark.xdist_group(group_of(test)))

    # Slow groups start first and quick ones fill in, so that the workers finish together.
    slow_groups = [group_of(test) for test in items if test.get_closest_marker("slow")]
    groups = dict.fromkeys([*LONG_GROUPS, *slow_groups, *map(group_of, items)])
    turn_of = {group: turn for turn, group in enumerate(groups)}
    items.sort(key=lambda test: turn_of[group_of(test)])
