import numpy as np
import pytest
from PIL import Image

from htpflow.data.images import read_image
from htpflow.data.layout import kind_of
from htpflow.errors import InputError

RAMP = np.linspace(0, 1, 16, dtype=np.float32).reshape(4, 4)
DEEP = np.rint(RAMP**3 * 65535).astype(np.uint16)


def read(path, pixels, dtype="float32", **saving):
    Image.fromarray(pixels).save(path, **saving)
    return read_image(path, path.name, {"name": "x", "dtype": dtype, "shape": [1, 3, 4, 4]}, {})[0]


def test_a_float_tiff_keeps_its_values(tmp_path):
    assert read(tmp_path / "a.tif", RAMP**3) == pytest.approx(np.stack([RAMP**3] * 3), abs=1e-6)
    assert (read(tmp_path / "a.tif", RAMP, "uint8") == np.rint(RAMP * 255)).all()


@pytest.mark.parametrize(("name", "order"), [("a.png", "<"), ("a.pgm", "<"), ("a.tif", "<"), ("a.tif", ">")])
def test_16_bits_are_all_kept(tmp_path, name, order):
    pixels = DEEP.astype(f"{order}u2")
    assert read(tmp_path / name, pixels)[1] == pytest.approx(DEEP / 65535, abs=1e-6)
    assert (read(tmp_path / name, pixels, "uint16") == DEEP).all()
    assert (read(tmp_path / name, pixels, "uint8") == np.rint(DEEP / 257)).all()


@pytest.mark.parametrize("pixels", [RAMP * 255, RAMP - 0.5, RAMP * np.nan, DEEP.astype(np.int32)])
def test_pixels_on_no_known_scale_are_refused(tmp_path, pixels):
    with pytest.raises(InputError, match=r"a\.tif holds values from .* no known scale"):
        read(tmp_path / "a.tif", pixels)


@pytest.mark.parametrize("suffix", [".jfif", ".avif", ".jp2", ".tga", ".qoi"])
def test_less_common_formats_are_read(tmp_path, suffix):
    grey = np.full((4, 4, 3), 102, np.uint8)
    assert read(tmp_path / f"a{suffix}", grey) == pytest.approx(np.full((3, 4, 4), 0.4), abs=0.01)


def test_every_format_that_pillow_decodes_is_an_image():
    only_identified = {"BUFR", "EPS", "GRIB", "HDF5", "IPTC", "MPEG", "WMF"}
    formats = Image.registered_extensions()
    decoded = Image.OPEN.keys() - only_identified
    assert {kind_of(f"a{suffix}") for suffix, name in formats.items() if name in decoded} == {"images"}
