"""microsoft/resnet-50 as ONNX, straight from its safetensors, and scikit-image's photographs as its data."""

from itertools import cycle, islice
from pathlib import Path

import numpy as np
import onnx
import skimage.data
from onnx import TensorProto, helper, numpy_helper
from PIL import Image
from safetensors.numpy import load_file

BLOCKS = (3, 4, 6, 3)
SIDE = 224
MEAN, STD = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])
# Photographs that ship inside scikit-image. These show one ImageNet class clearly, and calibrate nothing.
HELD_OUT = ("chelsea.png", "coffee.png", "camera.png")
CALIBRATION = (
    "astronaut.png", "rocket.jpg", "motorcycle_left.png", "motorcycle_right.png", "brick.png", "grass.png",
    "gravel.png", "coins.png", "clock_motion.png", "hubble_deep_field.jpg", "ihc.png", "moon.png",
    "retina.jpg",
)  # fmt: skip
CROPS = 32

source = load_file("model.safetensors")
nodes, weights = [], []


def node(op, name, inputs, output=None, **attributes):
    nodes.append(helper.make_node(op, inputs, [output or f"{name}.out"], name=name, **attributes))
    return nodes[-1].output[0]


def parameters(name, weight, bias):
    weights.append(numpy_helper.from_array(weight, f"{name}.weight"))
    weights.append(numpy_helper.from_array(bias, f"{name}.bias"))
    return [f"{name}.weight", f"{name}.bias"]


def conv(name, key, x, stride=1):
    """A convolution with its batch normalisation folded in."""
    gamma, beta, mean, variance = (
        source[f"{key}.normalization.{part}"] for part in ("weight", "bias", "running_mean", "running_var")
    )
    gain = gamma / np.sqrt(variance + 1e-5)
    weight = source[f"{key}.convolution.weight"] * gain[:, None, None, None]
    inputs = [x, *parameters(name, weight, beta - mean * gain)]
    return node("Conv", name, inputs, strides=[stride] * 2, pads=[weight.shape[-1] // 2] * 4)


def bottleneck(name, key, x, stride):
    y = node("Relu", f"{name}.relu1", [conv(f"{name}.conv1", f"{key}.layer.0", x)])
    y = node("Relu", f"{name}.relu2", [conv(f"{name}.conv2", f"{key}.layer.1", y, stride)])
    y = conv(f"{name}.conv3", f"{key}.layer.2", y)
    if f"{key}.shortcut.convolution.weight" in source:
        x = conv(f"{name}.downsample", f"{key}.shortcut", x, stride)
    return node("Relu", f"{name}.relu3", [node("Add", f"{name}.add", [y, x])])


def resnet():
    x = node("Relu", "relu", [conv("conv1", "resnet.embedder.embedder", "image", stride=2)])
    x = node("MaxPool", "maxpool", [x], kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for stage, count in enumerate(BLOCKS):
        for block in range(count):
            key = f"resnet.encoder.stages.{stage}.layers.{block}"
            x = bottleneck(f"layer{stage + 1}.{block}", key, x, stride=2 if stage and not block else 1)
    x = node("Flatten", "flatten", [node("GlobalAveragePool", "avgpool", [x])])
    head = parameters("fc", source["classifier.1.weight"], source["classifier.1.bias"])
    node("Gemm", "fc", [x, *head], "logits", transB=1)
    graph = helper.make_graph(
        nodes,
        "resnet50",
        [helper.make_tensor_value_info("image", TensorProto.FLOAT, [1, 3, SIDE, SIDE])],
        [helper.make_tensor_value_info("logits", TensorProto.FLOAT, [1, 1000])],
        weights,
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10)


def crop(name, across=0.5, down=0.5):
    """The shorter side becomes 256, and a square is cut at these fractions of the slack."""
    image = Image.open(Path(skimage.data.data_dir, name)).convert("RGB")
    image = image.resize([round(side * 256 / min(image.size)) for side in image.size], Image.BILINEAR)
    left, top = int((image.width - SIDE) * across), int((image.height - SIDE) * down)
    pixels = np.float32(image.crop((left, top, left + SIDE, top + SIDE))) / 255
    return ((pixels - MEAN) / STD).transpose(2, 0, 1)[None]


random = np.random.default_rng(0)
onnx.save(resnet(), "model.onnx")
crops = [crop(name, *random.random(2)) for name in islice(cycle(CALIBRATION), CROPS)]
np.savez("calibration.npz", image=crops)
np.savez("photographs.npz", image=[crop(name) for name in HELD_OUT])
