import pytest

from htpflow.engine.identity import installed, versions


@pytest.mark.parametrize(
    "metadata",
    [
        "Odd_lib-1.2.dist-info/METADATA",
        "Odd_lib-1.2-py3.11.egg-info/PKG-INFO",
        "Odd_lib.egg-info/PKG-INFO",
        "Odd_lib.egg-info",
    ],
)
def test_a_library_has_its_version_however_it_was_installed(tmp_path, monkeypatch, request, metadata):
    (tmp_path / metadata).parent.mkdir(exist_ok=True)
    (tmp_path / metadata).write_text("Metadata-Version: 2.1\nName: Odd-lib\nVersion: 1.2\n")
    monkeypatch.syspath_prepend(tmp_path)
    installed.cache_clear()
    request.addfinalizer(installed.cache_clear)
    assert versions("odd.lib", "absent") == {"odd-lib": "1.2", "absent": "not installed"}
