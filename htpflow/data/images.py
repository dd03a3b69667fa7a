"""A photograph as a model's input, prepared as torchvision's evaluation transforms do."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from htpflow.errors import InputError
from htpflow.model.tensors import Array

# No mean or deviation of pixels from 0 to 1 comes near this, so larger ones are for pixels from 0 to 255.
_LARGEST_UNIT_STATISTIC = 4


def read_image(path: Path, label: str, wanted: Mapping[str, Any], options: Mapping[str, Any]) -> Array:
    """An input with a batch above 1 gets the image in every place."""
    shape = wanted["shape"]
    if len(shape) not in (3, 4) or not {shape[-3], shape[-1]} & {1, 3}:
        raise InputError(f"the input {wanted['name']!r} has shape {shape}, which no image has. Give an .npz.")
    channels_first = shape[-3] in (1, 3)
    channels, height, width = shape[-3:] if channels_first else (shape[-1], *shape[-3:-1])
    image = _sized(_opened(path, label, "RGB" if channels == 3 else "L"), height, width, options)
    pixels = np.asarray(image).reshape(height, width, channels)
    if options.get("channels") == "bgr":
        pixels = pixels[..., ::-1]
    if np.dtype(wanted["dtype"]).kind == "f":
        pixels = _normalised(pixels, options)
    return np.ascontiguousarray(
        np.broadcast_to(pixels.transpose(2, 0, 1) if channels_first else pixels, shape), wanted["dtype"]
    )


def _opened(path: Path, label: str, mode: str) -> Image.Image:
    try:
        with Image.open(path) as stored:
            image = ImageOps.exif_transpose(stored)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError):
        raise InputError(f"{label} is damaged, or is not an image. Mend or remove it.") from None
    if image.mode.startswith("I"):  # Pillow would clip 16-bit pixels, not scale them.
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    return (image.convert("RGBA") if image.mode == "P" else image).convert(mode)


def _sized(image: Image.Image, height: int, width: int, options: Mapping[str, Any]) -> Image.Image:
    crop, resize = options.get("crop"), options.get("resize")
    if crop and ([crop, crop] if isinstance(crop, int) else list(crop)) != [height, width]:
        raise InputError(f"the images' crop is {crop}, but the model takes {height} x {width} pixels.")
    if resize and not isinstance(resize, int):
        size = resize[1], resize[0]
    else:
        ratio = resize / min(image.size) if resize else max(width / image.width, height / image.height)
        size = int(image.width * ratio + 1e-6), int(image.height * ratio + 1e-6)
    if size[0] < width or size[1] < height:
        raise InputError(f"the images' resize is {resize}, less than the model's {height} x {width} pixels.")
    left, top = round((size[0] - width) / 2), round((size[1] - height) / 2)
    return image.resize(size, Image.Resampling.BILINEAR).crop((left, top, left + width, top + height))


def _normalised(pixels: Array, options: Mapping[str, Any]) -> Array:
    mean, std = (np.asarray(options.get(key, unset), np.float32) for key, unset in (("mean", 0), ("std", 1)))
    if not {mean.size, std.size} <= {1, pixels.shape[-1]} or not std.all():
        raise InputError(
            f"the images' mean and std each need 1 or {pixels.shape[-1]} numbers, and no std of 0."
        )
    white = 1 if max(mean.max(), std.max()) > _LARGEST_UNIT_STATISTIC else 255
    result: Array = (pixels / np.float32(white) - mean) / std
    return result
