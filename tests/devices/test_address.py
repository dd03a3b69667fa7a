import re

import pytest

from htpflow.devices.address import Address, Server, as_word, known_servers, readings
from htpflow.devices.device import identify
from htpflow.errors import InputError


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("R5CW", [Address("R5CW")]),
        ("10.0.0.7:5555", [Address("10.0.0.7:5555")]),
        ("[fe80::1]:5555", [Address("[fe80::1]:5555")]),
        ("lab:R5CW", [Address("lab:R5CW"), Address("R5CW", Server("lab"))]),
        ("lab:31415926", [Address("lab:31415926"), Address("31415926", Server("lab"))]),
        ("lab:10.0.0.7:5555", [Address("lab:10.0.0.7:5555"), Address("10.0.0.7:5555", Server("lab"))]),
        ("lab:5038:R5CW", [Address("R5CW", Server("lab", 5038))]),
        ("lab:5038:10.0.0.7:5555", [Address("10.0.0.7:5555", Server("lab", 5038))]),
    ],
)
def test_every_form_of_device_name_is_read(text, expected):
    assert list(readings(text)) == expected


@pytest.mark.parametrize("text", ["", "two words", "a\nb", "lab:70000:R5CW"])
def test_a_malformed_device_name_is_refused(text):
    with pytest.raises(InputError):
        readings(text)


def test_adbs_own_variables_choose_the_default_server(monkeypatch):
    monkeypatch.setenv("ANDROID_ADB_SERVER_ADDRESS", "lab")
    monkeypatch.setenv("ANDROID_ADB_SERVER_PORT", "5038")
    assert known_servers() == (Server("lab", 5038),)
    assert known_servers(["a", "b:1", "a:5037"]) == (Server("a"), Server("b", 1))


def test_words_are_safe_and_distinct():
    names = ["a:b", "a_b", "a/b", "a=b", "a*b", "..", ".", "-a", "é"]
    words = [as_word(name) for name in names]
    assert len(set(words)) == len(names)
    assert all(re.fullmatch(r"[\w+][\w.+-]*", word, re.ASCII) for word in words)
    assert as_word("lab:5038:R5CW") == "lab_5038_R5CW"


@pytest.mark.parametrize(
    ("model", "kernel_id", "expected"),
    [
        ("SM8650", "", "SM8650"),
        ("sa8295p", "", "SA8295"),
        ("SM8550-AC", "", "SM8550"),
        ("QCM6490", "", "QCS6490"),
        ("SXR2230P", "", "SXR2230P"),
        ("", "618", "SM8750"),
        ("", "57", None),
        ("Tensor G3", "", None),
    ],
)
def test_a_soc_is_known_by_its_name_or_the_kernels_number(model, kernel_id, expected):
    soc = identify(model, kernel_id)
    assert (soc and soc.name) == expected
