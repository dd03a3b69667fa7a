import io
import re
import zipfile

import numpy as np
import onnx
import pytest
import yaml
from PIL import Image

from htpflow.data.samples import read_samples
from htpflow.engine.action import File
from htpflow.engine.cache.digest_cache import DigestCache
from htpflow.engine.sources import Sources
from htpflow.errors import InputError
from htpflow.stages.checks.data import class_count
from htpflow.stages.inputs import data as data_module
from htpflow.stages.inputs.data import data_set, find_file
from htpflow.stages.inputs.model import model_source
from tests.support.quantizing import Build, conv_net, save

POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 12345\n"
X = {"name": "x", "dtype": "float32", "shape": [1, 2]}
Y = X | {"name": "y"}


def build_of(project, **sections):
    build = Build(project, **sections)
    build.source = Sources(DigestCache(None)).file
    return build


def find(project, calibration):
    build = build_of(project, encodings={"calibration": calibration})
    return data_set(build, build.pipeline, build.pipeline.graphs[0].calibration)


def taken(project, calibration):
    found = find(project, calibration)
    return [found.names[name] for name in found.files]


def samples(project, calibration, inputs, monkeypatch):
    found = find(project, calibration)
    for name, file in found.files.items():
        link(project / "work" / name, file.source)
    monkeypatch.chdir(project / "work")
    return list(read_samples(found.params, found.names, inputs))


def write(project, *names, content="x"):
    for name in names:
        (project / name).parent.mkdir(parents=True, exist_ok=True)
        (project / name).write_bytes(content if isinstance(content, bytes) else content.encode())


def link(path, target):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.symlink_to(target)


@pytest.mark.parametrize(
    ("calibration", "expected"),
    [
        ("d/*.npy", ["d/a.npy"]),
        ("d/**/*.npy", ["d/a.npy", "d/e/b.npy", "d/e/f/c.npy"]),
        ("d/*/f", ["d/e/f/c.npy"]),
        ("*.npz", ["set1.npz", "set[1].npz"]),
        ("set[1].npz", ["set[1].npz"]),
        (["set1.npz", "d/e", "d/e/b.npy"], ["set1.npz", "d/e/b.npy", "d/e/f/c.npy"]),
        ({"path": ["d/e/*", "set1.npz"], "limit": 1}, ["d/e/b.npy"]),
        ("lists/*.txt", ["d/a.npy", "d/e/b.npy"]),
    ],
)
def test_globs_and_lists_take_each_file_once(project, calibration, expected):
    write(project, "d/a.npy", "d/.b.npy", "d/e/b.npy", "d/e/f/c.npy", "set[1].npz", "set1.npz")
    write(project, "lists/1.txt", content='"../d/a.npy"\nd\\e\\b.npy\n')
    link(project / "d/e/loop", "..")
    assert taken(project, calibration) == expected


def test_a_glob_takes_what_the_script_made(project, monkeypatch):
    made = {name: File(name, 1) for name in ("out/a.npy", "out/b.png", "c.npy")}
    monkeypatch.setattr(data_module, "generated", lambda *_: made)
    assert taken(project, "**/*.npy") == ["c.npy", "out/a.npy"]


def test_a_mixed_folder_is_refused_with_globs_that_work(project):
    photos = ["d/a.jpg", "d/b.JPG", "d/more/c.jpg"]
    write(project, *photos, "d/mean.npy")
    with pytest.raises(InputError, match=r"d mixes 3 images .* and 1 NumPy file \(d/mean.npy\)") as caught:
        find(project, "d")
    advised = yaml.safe_load(re.search(r"write (.*) as", str(caught.value))[1])
    assert sorted(taken(project, advised)) == photos


def test_notes_beside_images_are_harmless_and_other_files_are_named(project):
    write(project, "d/a.jfif", "d/b.avif", "d/README", "d/labels.csv", "d/Thumbs.db", "d/c.heic")
    assert (taken(project, "d"), find(project, "d").unread) == (["d/a.jfif", "d/b.avif"], ["d/c.heic"])


def test_a_glob_over_some_class_folders_keeps_their_numbers(project):
    write(project, "d/ant/1.png", "d/bee/1.png", "d/cat/1.png")
    assert find(project, "d/[bc]*/*.png").params["classes"] == [1, 2]


def test_labels_by_name_are_numbered_by_the_classes_file(project):
    write(project, "d/1.png", "d/2.png")
    write(project, "labels.csv", content="file\tlabel\n1.png\tbär\n2.png\tant\n".encode("utf-16"))
    write(project, "classes.txt", content="cat\nbär\nant\n".encode("cp1252"))
    found = find(project, {"path": "d", "labels": "labels.csv", "classes": "classes.txt"})
    assert (found.params["classes"], found.class_count) == ([1, 2], 3)


@pytest.mark.parametrize(
    ("calibration", "message"),
    [
        ("lfs.npz", r"lfs\.npz is a Git LFS pointer"),
        ("photos", r"a\.jpg is a Git LFS pointer"),
        ("gone", "gone is a link to nowhere, which does not exist"),
        ("gone/*.npy", "gone is a link to nowhere"),
        ("files", r"b\.npy is a link to nowhere"),
        ("folders", "cats is a link to nowhere"),
        ("photo", "photo does not exist. Did you mean 'photos'"),
        ("photos/*.png", r"no file matches 'photos/\*\.png'"),
        ("phone", r"holds no samples, only phone/a\.heic"),
    ],
)
def test_data_that_is_not_there_gets_its_true_cause(project, calibration, message):
    write(project, "lfs.npz", "photos/a.jpg", content=POINTER)
    write(project, "files/a.npy", "folders/dogs/a.png", "phone/a.heic")
    for name in ("gone", "files/b.npy", "folders/cats"):
        link(project / name, "nowhere")
    with pytest.raises(InputError, match=message):
        find(project, calibration)


def test_encodings_and_weights_left_in_git_lfs_are_named(project):
    onnx.save(conv_net(), project / "model.onnx", save_as_external_data=True, location="weights")
    write(project, "weights", "model.encodings", content=POINTER)
    build = build_of(project)
    with pytest.raises(InputError, match="weights is a Git LFS pointer"):
        model_source(build, build.pipeline)
    with pytest.raises(InputError, match=r"model\.encodings is a Git LFS pointer"):
        find_file(build, build.pipeline, "model.encodings")


@pytest.mark.parametrize("as_hub_cache", [False, True])
def test_a_linked_model_finds_its_weights_beside_its_target(project, as_hub_cache):
    (snapshot := project / "cache/snapshot").mkdir(parents=True)
    onnx.save(conv_net(), snapshot / "net.onnx", save_as_external_data=True, location="weights")
    weights = (snapshot / "weights").read_bytes()
    for number, name in enumerate(["net.onnx", "weights"] if as_hub_cache else []):
        (snapshot / name).rename(project / f"cache/blob{number}")
        link(snapshot / name, f"../blob{number}")
    link(project / "model.onnx", "cache/snapshot/net.onnx")
    build = build_of(project)
    assert model_source(build, build.pipeline).files["weights"].source.read_bytes() == weights


def save_test_data(project, names):
    for number in (10, 2):
        for at, name in enumerate(names):
            tensor = onnx.numpy_helper.from_array(np.float32([[number, at]]), name)
            path = f"zoo/test_data_set_{number}/input_{at}.pb"
            write(project, path, path.replace("input", "output"), content=tensor.SerializeToString())
    write(project, "zoo/model.onnx")


@pytest.mark.parametrize(("names", "at"), [(["x", "y"], 0), (["y", "x"], 1), (["", ""], 0), (["p", "q"], 0)])
def test_onnx_test_data_binds_by_name_or_else_in_order(project, monkeypatch, names, at):
    save_test_data(project, names)
    read = samples(project, "zoo", [X, Y], monkeypatch)
    assert [sample.arrays["x"].tolist() for sample in read] == [[[2, at]], [[10, at]]]


@pytest.mark.parametrize("names", [["x"], ["y", "other"]])
def test_onnx_test_data_for_other_inputs_is_refused(project, monkeypatch, names):
    save_test_data(project, names)
    with pytest.raises(InputError, match=r"test_data_set_2.* but the model has the inputs x, y"):
        samples(project, "zoo", [X, Y], monkeypatch)


@pytest.mark.parametrize("content", [b"", b"\xff" * 9, b"\x08\x05\x10\x01"])
def test_a_damaged_onnx_tensor_is_named(project, monkeypatch, content):
    write(project, "set/input_0.pb", content=content)
    with pytest.raises(InputError, match=r"input_0\.pb is damaged"):
        samples(project, "set", [X], monkeypatch)


@pytest.mark.parametrize("count", [10**20, 10**6, -1])
@pytest.mark.parametrize("is_fortran", [False, True])
def test_an_npz_that_declares_more_than_it_holds_is_refused_unread(project, monkeypatch, count, is_fortran):
    header = io.BytesIO()
    fields = {"descr": "<f4", "fortran_order": is_fortran, "shape": (count, 1, 2)}
    np.lib.format.write_array_header_1_0(header, fields)
    with zipfile.ZipFile(project / "a.npz", "w") as archive:
        archive.writestr("x.npy", header.getvalue() + bytes(8))
    with pytest.raises(InputError, match=rf"a\.npz is damaged: 'x' declares the shape \[{count},"):
        samples(project, {"path": "a.npz", "limit": 1}, [X], monkeypatch)


def test_a_list_of_images_is_read_as_images(project, monkeypatch):
    Image.new("L", (2, 2), 51).save(project / "a.png")
    write(project, "list.txt", content="a.png\n")
    (sample,) = samples(project, "list.txt", [X | {"shape": [1, 1, 2, 2]}], monkeypatch)
    assert sample.arrays["x"].ravel() == pytest.approx([0.2] * 4)


def test_files_and_settings_that_were_left_out_get_a_warning(project):
    np.save(project / "a.npy", save(project, conv_net())["x"])
    write(project, "d/b.pt")
    link(project / "d/a.npy", "../a.npy")
    build = Build(project, encodings={"calibration": {"path": "d", "labels": "l.csv", "mean": 0.5}})
    checks = build.checks(build.calibrate)
    for check, named in ((checks["unread-files"], "d/b.pt"), (checks["image-settings"], "labels, mean")):
        assert (check.status, named in check.message) == ("warn", True)


@pytest.mark.parametrize(
    ("labels", "count", "words"),
    [
        ([0, 2], 3, []),
        ([0, 2], None, []),
        ([0, 1], 2, ["2 classes were"]),
        ([1, 3], None, ["An image has c"]),
    ],
)
def test_labels_that_do_not_fit_the_scores_get_a_warning(labels, count, words):
    checks = class_count({"labels": labels, "class_count": count}, {"output": "y", "classes": 3})
    assert [check.message[:14] for check in checks] == words
