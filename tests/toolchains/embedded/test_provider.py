import subprocess
import sys

import pytest

from tests.support.project import ROOT
from tests.support.qdq_graphs import one_conv

WRITE_DLC = """
from htpflow.toolchains.embedded import provider, quantize
{fault}
quantize.convert_to_dlc("model", ["x"], ["y"], {{}}, {{}}, blockwise=False)
"""


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("provider.HTP_LIBRARY = 'libQnnSystem.so'", "provider broke (SetupBackend failed)"),
        ("provider.ort.InferenceSession = lambda *_, **__: None", "reported success, but wrote 0 DLCs"),
    ],
)
def test_a_broken_provider_is_the_tools_fault_not_the_models(tmp_path, fault, words):
    (tmp_path / "model_encoded.onnx").write_bytes(one_conv().model().SerializeToString())
    command = [sys.executable, "-c", WRITE_DLC.format(fault=fault)]
    result = subprocess.run(
        command, cwd=tmp_path, env={"PYTHONPATH": str(ROOT)}, capture_output=True, text=True
    )
    last = result.stderr.splitlines()[-1]
    assert last.startswith("htpflow.errors.ToolError")
    assert words in last
