import pytest

from htpflow.toolchains.sdk.installation import ROOT_VARIABLES


@pytest.fixture(autouse=True)
def _no_sdk_of_this_machine(monkeypatch):
    for name in ROOT_VARIABLES:
        monkeypatch.delenv(name, raising=False)
