import subprocess
import sys

from tests.support.project import ROOT


def test_running_and_splitting_do_without_onnx():
    code = "import sys, htpflow.model.runtime, htpflow.model.split; sys.exit('onnx' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], cwd=ROOT).returncode == 0
