import pytest

import ssd


@pytest.fixture(scope="session")
def detector(exported):
    return ssd.load_detector(exported(), score_threshold=0.05)


@pytest.fixture
def photo(shapes):
    return shapes / "val/val_0002.jpg"
