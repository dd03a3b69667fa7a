import subprocess
import sys

from tests.support.onnx_text import prepared_text
from tests.support.project import ROOT


def test_running_and_splitting_do_without_onnx():
    code = "import sys, htpflow.model.runtime, htpflow.model.split; sys.exit('onnx' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], cwd=ROOT).returncode == 0


def test_a_classifier_with_nothing_to_rewrite_never_loads_the_rewriter(monkeypatch):
    monkeypatch.setitem(sys.modules, "htpflow.model.passes.driver", None)
    text = "(float[1,4] x) => (float[1,4] y) { a = Gemm(x, w)  b = Gelu(a)  c = Gemm(b, w)  y = Softmax(c) }"
    assert prepared_text(text, w=(4, 4)).evidence["rewrites"] == {}
