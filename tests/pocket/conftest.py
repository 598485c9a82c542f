import pytest

from omnisteer.models.pocket import load_pocket


@pytest.fixture(scope="package")
def pocket():
    return load_pocket()
