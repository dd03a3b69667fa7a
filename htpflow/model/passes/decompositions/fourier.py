"""DFT as a MatMul, and STFT as a Conv. Complex numbers are pairs on the last axis, as in ONNX."""

import math
from typing import ClassVar

import numpy as np
import onnx_ir as ir

from htpflow.model.passes.decompositions.base import Decomposition, Emitter, require_size, setting
from htpflow.model.passes.rule import attribute, constant, inputs, require, shape
from htpflow.model.tensors import Array

# A column of sines that should be zeros must not hold rounding noise, which would get a tiny scale.
_DIGITS = 12


def _matrix(count: int, parts: int, length: int, *, inverse: bool = False, onesided: bool = False) -> Array:
    """The transform of `count` numbers of `parts` parts each, as [count * parts, results * their parts]."""
    require_size(count * parts, 2 * length)
    basis = np.kron(np.eye(count), np.array([[1], [1j]])[:parts])
    if inverse and onesided:
        return np.fft.irfft(basis, length).round(_DIGITS)
    spectra = np.fft.ifft(basis, length) if inverse else np.fft.fft(basis, length)
    spectra = spectra[:, : length // 2 + 1] if onesided else spectra
    return np.stack([spectra.real, spectra.imag], axis=-1).reshape(len(basis), -1).round(_DIGITS)


def _dft(op: Emitter, node: ir.Node) -> ir.Value:
    x, given, along = inputs(node, 3)
    dims = shape(x)
    axis = setting(along, "axis", -2) % len(dims)
    inverse, onesided = bool(attribute(node, "inverse")), bool(attribute(node, "onesided"))
    to_real = inverse and onesided
    length = setting(given, "dft_length", 2 * (dims[axis] - 1) if to_real else dims[axis])
    matrix = _matrix(dims[axis], dims[-1], length, inverse=inverse, onesided=onesided)
    outer, inner, parts = math.prod(dims[:axis]), math.prod(dims[axis + 1 : -1]), 1 if to_real else 2
    count = matrix.shape[1] // parts
    rows = op.transpose(op.reshape(x, (outer, dims[axis], inner, dims[-1])), [0, 2, 1, 3])
    # All real parts come first. In fp16 the compiler mishandles a product that is reshaped into pairs.
    planar = matrix.reshape(-1, count, parts).transpose(0, 2, 1).reshape(matrix.shape)
    spectra = op.linear(op.reshape(rows, (outer * inner, len(matrix))), planar)
    result = op.transpose(op.reshape(spectra, (outer, inner, parts, count)), [0, 3, 1, 2])
    return op.reshape(result, (*dims[:axis], count, *dims[axis + 1 : -1], parts))


def _stft(op: Emitter, node: ir.Node) -> ir.Value:
    """STFT as a Conv.

    The samples of one hop are the channels, so the Conv has a short kernel and a stride of 1.
    """
    signal, given_hop, window, given_length = inputs(node, 4)
    batch, samples, parts = (*shape(signal), 1)[:3]
    require(window is None or window.const_value is not None, "its window is not constant")
    taper = np.ones(setting(given_length, "frame_length", samples)) if window is None else constant(window)
    hop, length = np.asarray(setting(given_hop, "frame_step")).item(), len(taper)
    frames, span = (samples - length) // hop + 1, -(-length // hop)
    matrix = _matrix(length, parts, length, onesided=bool(attribute(node, "onesided", 1)))
    matrix = np.pad(matrix * np.repeat(taper, parts)[:, None], ((0, (span * hop - length) * parts), (0, 0)))
    needed = (frames + span - 1) * hop * parts
    flat = op.span(op.reshape(signal, (batch, samples * parts)), 1, 0, min(needed, samples * parts))
    if missing := needed - shape(flat)[1]:
        flat = op.Pad(flat, [0, 0, 0, missing])
    hops = op.transpose(op.reshape(flat, (batch, 1, frames + span - 1, hop * parts)), [0, 3, 1, 2])
    spectra = op.Conv(hops, matrix.reshape(1, span, hop * parts, -1).transpose(3, 2, 0, 1))
    return op.reshape(op.transpose(spectra, [0, 2, 3, 1]), (batch, frames, matrix.shape[1] // 2, 2))


class Fourier(Decomposition):
    functions: ClassVar = {"DFT": _dft, "STFT": _stft}
