"""The vendor's tools and nothing else, each in a fresh process.

floor.py dlc MODEL       a QDQ model to model.dlc
floor.py estimate        Hextimate on model.dlc, for SA8255
"""

import os
import sys
import tempfile
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"


def dlc(model):
    import onnxruntime as ort
    import onnxruntime_qnn as qnn

    ort.register_execution_provider_library(qnn.EP_NAME, qnn.get_library_path())
    options = ort.SessionOptions()
    options.log_severity_level = 4
    options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    with tempfile.TemporaryDirectory(dir=".") as folder:
        provider = {
            "backend_path": qnn.get_qnn_htp_path(),
            "soc_model": "57",
            "offload_graph_io_quantization": "0",
            "dump_qnn_ir_dlc": "1",
            "dump_qnn_ir_dlc_dir": folder,
            "qnn_ir_backend_path": f"{qnn.LIB_DIR_FULL_PATH}/libQnnIr.so",
        }
        options.add_provider_for_devices(
            [d for d in ort.get_ep_devices() if d.ep_name == qnn.EP_NAME], provider
        )
        ort.InferenceSession(model, options)
        next(Path(folder).glob("*.dlc")).replace("model.dlc")


def estimate():
    from htpflow.spec.socs import find_soc
    from htpflow.spec.target import Target
    from htpflow.toolchains.embedded.htp import Htp
    from htpflow.toolchains.embedded.system import System

    class Untraced(Htp):
        """The totals need no trace, so the floor makes none."""

        def call(self, call, *arguments):
            if call.name != "profileSetConfig":
                super().call(call, *arguments)

    system, htp, soc = System(), Untraced(), find_soc("SA8255")
    context = htp.context(soc.id)
    (graph,) = system.compose(system.open_dlc(Path("model.dlc")), htp.backend, context, htp.provider)
    htp.finalize(context, graph.name.decode(), Target(soc, soc.vtcm_mb))


{"dlc": dlc, "estimate": estimate}[sys.argv[1]](*sys.argv[2:])
