import sys
from pathlib import Path

import numpy as np
import pytest

from htpflow.accuracy.metric import cosine, score, top_agreement
from htpflow.errors import InputError

EXACT, COMPILED = np.float32([[1, 2, 3], [6, 5, 4]]), np.float32([[1, 3, 2], [6, 5, 4]])


@pytest.fixture
def scored(tmp_path, monkeypatch):
    """Runs the Action on the source of a metric `f`. Gives the float and the compiled model's scores."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    for number in range(2):
        for folder in ("float", "compiled", "carried"):
            Path(folder, str(number)).mkdir(parents=True)
        EXACT[number].tofile(f"float/{number}/0.raw")
        COMPILED[number].tofile(f"compiled/{number}/0.raw")
        np.save(f"carried/{number}/0.npy", np.float32([10 + number]))
    port = {"name": "y", "dtype": "float32", "shape": [3]}
    runs = {"entries": [{**port, "scale": None, "layout": "onnx"}], "float_outputs": [port], "count": 2}
    runs |= {"quantized_io": {}, "carried": ["x"], "outputs": ["y"]}

    def run(source, labels=(2, 0)):
        Path("given").mkdir()
        Path("given/m.py").write_text(source)
        scores = score(runs, ["x"], list(labels), "m.py", "f", None, "m.py:f")
        return scores["exact"], scores["compiled"]

    return run


@pytest.mark.parametrize(
    ("source", "scores"),
    [
        ("def f(labels, outputs): return (outputs['y'].argmax(1) == labels).mean()", (1, 0.5)),
        ("def f(a, b): return a['y'][0, 1] - 10 * b['y'][0, 1]", (-18, -17)),
        ("def f(expected, got): return got['y'][0, 1] - 10 * expected['y'][0, 1]", (-18, -17)),
        ("def f(out, /, scale=2, *, inputs): return scale * inputs['x'][1] + out['y'][0, 1]", (24, 25)),
        ("def f(*both): return int(len(both) == 2)", (1, 1)),
        ("def f(**all): return len(all)", (4, 4)),
        ("def f(a, b):\n    b['y'] -= a['y']\n    return -abs(b['y']).sum()", (0, -2)),
        ("def f(a, b): return 1 / abs(a['y'] - b['y']).sum()", (None, 0.5)),
    ],
)
def test_a_function_gets_what_it_names(scored, source, scores):
    assert scored(source) == scores


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("import nowhere", "does not import, at line 1 of m.py: ModuleNotFoundError.*Install"),
        ("def f(:", "does not import: SyntaxError"),
        ("def ff(a): pass", "no function 'f'. Did you mean"),
        (
            "def f(a):\n    return a['z']",
            "fails on the float model, at line 2 of m.py: KeyError: 'z'. It gets",
        ),
        ("def f(a): raise SystemExit(0)", "fails on the float model"),
        ("def f(a): open('boxes.json')", "verify.metric.inputs"),
        ("def f(a): return float('nan')", "returns NaN"),
        ("def f(a): return '1'", "returns '1' for the float model. Return one number"),
        ("def f(a): return a['y']", r"an array of shape \[2, 3\]"),
        ("def f(): return 1", "takes no outputs"),
        ("def f(outputs, labels): return 1", "the samples have no labels"),
    ],
)
def test_a_faulty_function_gets_one_clear_message(scored, source, message):
    with pytest.raises(InputError, match=f"^m.py:f.*{message}"):
        scored(source, labels=(None, None))


def test_the_built_in_metrics():
    outputs, reference = {"ids": np.arange(2), "y": COMPILED}, {"ids": np.arange(2), "y": EXACT}
    assert cosine(outputs, reference) == pytest.approx((13 / 14 + 1) / 2)
    assert [top_agreement(k, outputs, reference) for k in (1, 2)] == [0.5, 1]
    assert top_agreement(1, {"y": np.zeros_like(EXACT)}, reference) == 0.5
    with pytest.raises(InputError, match="needs more than 5 classes"):
        top_agreement(5, outputs, reference)
