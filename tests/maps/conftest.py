import pytest

import patchimp as pi


@pytest.fixture(scope="session")
def store(land):
    return pi.extract(land.rasters, land.points, window=5, target="carbon", categorical="geology")
