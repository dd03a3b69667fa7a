import pytest

from tests.support.onnx_text import prepared_text

NUMBERS = {
    "half": 0.5,
    "one": 1.0,
    "three": 3.0,
    "root": 2**0.5,
    "inverse": 0.5**0.5,
    "k": 0.044715,
    "s": 0.7978846,
}
GATES = [
    "a = Div(x, root)  e = Erf(a)",
    "a = Mul(inverse, x)  e = Erf(a)",
    "a = Pow(x, three)  b = Mul(k, a)  c = Add(x, b)  d = Mul(s, c)  e = Tanh(d)",
]
PRODUCTS = [
    "p = Mul(x, g)  y = Mul(p, half)",
    "p = Mul(half, x)  y = Mul(p, g)",
    "p = Mul(g, half)  y = Mul(x, p)",
]


def spelt_out(gate, product, **numbers):
    text = f"(float[2,8] x) => (float[2,8] y) {{ {gate}  g = Add(one, e)  {product} }}"
    return prepared_text(text, **NUMBERS | numbers)


@pytest.mark.parametrize("gate", GATES)
@pytest.mark.parametrize("product", PRODUCTS)
def test_every_spelling_of_gelu_fuses(gate, product):
    assert spelt_out(gate, product).assert_fired("gelu_fusion").ops == ["Gelu"]


def test_other_constants_are_no_gelu():
    spelt_out(GATES[0], PRODUCTS[0], root=1.5).assert_abstained("gelu_fusion")


@pytest.mark.parametrize(
    "call",
    ["Gelu(x)", "BiasGelu(x, b)", "FastGelu(x)", "FastGelu(x, b)", "QuickGelu(x)", "QuickGelu<alpha=1.0>(x)"],
)
def test_contrib_gelus_become_standard(call):
    prepared_text(f"(float[2,8] x) => (float[2,8] y) {{ y = ms.{call} }}", b=(8,)).assert_fired(
        "gelu_variants"
    )


def test_standard_gelu_stays():
    text = "(float[2,8] x) => (float[2,8] y) { a = Gelu(x)  y = Erf(a) }"
    prepared_text(text).assert_abstained("gelu_variants")
