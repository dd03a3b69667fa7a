"""What people do without htpflow: ONNX Runtime's quantizer, then its QNN provider for each artifact.

by_hand.py profile [TENSOR]   quantize, with that activation at 16 bits, and estimate on SA8255
by_hand.py cold               quantize, compile four contexts and the FCB, and run the emulator once
"""

import os
import sys
import tempfile

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnxruntime as ort
import onnxruntime_qnn as qnn
from onnxruntime.quantization import CalibrationDataReader, QuantType, quantize
from onnxruntime.quantization.execution_providers.qnn import get_qnn_qdq_config

PHONES = ("43", "57", "69", "87")
SA8255 = "52"


class Images(CalibrationDataReader):
    def __init__(self, images):
        self.feeds = ({"image": image} for image in images)

    def get_next(self):
        return next(self.feeds, None)


def session(model, soc, context=None, **provider):
    options = ort.SessionOptions()
    options.log_severity_level = 4
    options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    if context:
        for key, value in {"enable": "1", "embed_mode": "0", "file_path": context}.items():
            options.add_session_config_entry(f"ep.context_{key}", value)
    devices = [device for device in ort.get_ep_devices() if device.ep_name == qnn.EP_NAME]
    common = {"backend_path": qnn.get_qnn_htp_path(), "soc_model": soc, "offload_graph_io_quantization": "0"}
    options.add_provider_for_devices(devices, common | provider)
    return ort.InferenceSession(model, options)


def main(job, tensor=None):
    model, images = os.path.abspath("model.onnx"), np.load("calibration.npz")["image"]  # noqa: PTH100
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        config = get_qnn_qdq_config(
            model,
            Images(images),
            activation_type=QuantType.QUInt8,
            weight_type=QuantType.QInt8,
            per_channel=True,
            init_overrides={tensor: [{"quant_type": QuantType.QUInt16}]} if tensor else None,
        )
        quantize(model, "qdq.onnx", config)
        ort.register_execution_provider_library(qnn.EP_NAME, qnn.get_library_path())
        if job == "profile":
            session(
                "qdq.onnx", SA8255, "estimate.onnx", profiling_level="optrace", profiling_file_path="p.csv"
            )
            return
        for soc in PHONES:
            session("qdq.onnx", soc, f"soc{soc}.onnx", vtcm_mb="8")
        session("qdq.onnx", ",".join(PHONES), "fcb.onnx", vtcm_mb="8,8,8,8")
        session(f"soc{PHONES[0]}.onnx", PHONES[0]).run(None, {"image": images[0]})


main(*sys.argv[1:])
