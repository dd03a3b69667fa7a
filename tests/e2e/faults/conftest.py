import sys

import pytest

from tests.support.disks import private_disks
from tests.support.faults import shown

collect_ignore_glob = [] if sys.platform == "linux" else ["*.py"]


@pytest.fixture
def disks():
    with private_disks() as disks:
        yield disks


@pytest.fixture(scope="session")
def clean(_built_once):
    """What a clean build of the `built` fixture shows."""
    return shown(_built_once)
