"""No name or path starts a line of a command's output, where a CI system would read it as a command."""

import shutil

from htpflow.cli import main
from tests.support.small import TWO_TARGETS

FOLDER, STEM = "a\n::error::x", "b\nINJECTED"


def test_a_line_break_in_a_path_stays_in_its_line(built, monkeypatch, capsys):
    monkeypatch.chdir(built.folder)
    built.spec(**TWO_TARGETS | {"profile": TWO_TARGETS["profile"] | {"baseline": "baseline.json"}})
    (built / FOLDER).mkdir()
    for name in ("model.onnx", "calib.npz"):
        shutil.copy(name, FOLDER)
    spec, build = shutil.copy("net.yaml", f"{FOLDER}/{STEM}.yaml"), f"build/{STEM}"
    for status, *command in (
        (2, "run", spec, "--locked"),
        (1, "run", spec, "--no-annotations"),
        (0, "accept", spec),
        (0, "lock", spec),
        (0, "status", spec),
        (0, "freeze", spec),
        (0, "package", spec, "-o", f"{FOLDER}/package"),
        (0, "check", f"{FOLDER}/package"),
        (0, "report", build),
        (0, "inspect", shutil.copy("build/net/context/SM8550/context.bin", FOLDER)),
        (0, "init", f"{FOLDER}/model.onnx", "-o", f"{FOLDER}/new.yaml"),
        (2, "profile", FOLDER),
        (2, "diff", FOLDER, build),
    ):
        assert main(command) == status, command
        output = "".join(capsys.readouterr())
        assert "\\n" in output, command
        assert not [line for line in output.splitlines() if line.lstrip().startswith(("::", "INJECTED"))]
