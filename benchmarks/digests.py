"""Builds the reference models with two checkouts, and says which artifacts and emulator outputs differ.

Run it around a change that should alter no result. Exits with 1 if an emulator output differs.
"""

import argparse
import hashlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import yaml

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))

from tests.support.decoder import HEAD_SIZE, KINDS, KV_HEADS, VOCABULARY, decoder_dims, save_decoder  # noqa: E402

SPECS = ("conv1x1_precisions", "conv1x1_lpbq", "resnet50", "minilm", "decoder")
FILES = {"QDQ model": "model_encoded.onnx", "Context": "context.bin", "Outputs": "outputs.npz"}


def write_specs(folder):
    shutil.copytree(ROOT / "pipelines", folder, dirs_exist_ok=True)
    save_decoder(folder / "decoder.onnx")
    random = np.random.default_rng(0)
    cache = {
        f"past_key_values.{layer}.{kind}": random.normal(size=(8, 1, KV_HEADS, 12, HEAD_SIZE)).astype("f4")
        for layer in range(2)
        for kind in KINDS
    }
    tokens, mask = random.integers(0, VOCABULARY, (8, 1, 4)), np.ones((8, 1, 16), np.int64)
    np.savez(folder / "decoder.npz", input_ids=tokens, attention_mask=mask, **cache)
    decoder = {
        "model": {"path": "decoder.onnx", "dims": decoder_dims(4, 16)},
        "encodings": {"precision": "w8a16", "calibration": "decoder.npz"},
    }
    (folder / "decoder.yaml").write_text(yaml.safe_dump(decoder))
    for path in (folder / f"{name}.yaml" for name in SPECS):
        spec = yaml.safe_load(path.read_text()) | {"targets": ["SM8650"]}
        path.write_text(yaml.safe_dump({key: value for key, value in spec.items() if key != "profile"}))


def digests(checkout, folder):
    write_specs(folder)
    command = [sys.executable, "-m", "htpflow", "run", *(f"{name}.yaml" for name in SPECS)]
    subprocess.run(command, cwd=folder, env=os.environ | {"PYTHONPATH": str(checkout)}, check=True)
    return {
        build.name: [
            hashlib.sha256(next(build.rglob(name)).read_bytes()).hexdigest() for name in FILES.values()
        ]
        for build in sorted((folder / "build").iterdir())
        if (build / "manifest.json").exists()
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("base", type=Path, help="a checkout of the revision to compare with")
    parser.add_argument("work", type=Path, help="a folder for the builds; a second run reuses them")
    args = parser.parse_args()
    before = digests(args.base.resolve(), args.work.resolve() / "base")
    after = digests(ROOT, args.work.resolve() / "here")
    print(f"| Model | {' | '.join(FILES)} |\n|---{'|---' * len(FILES)}|")
    for name, old in before.items():
        cells = (a[:8] if a == b else f"{a[:8]} -> {b[:8]}" for a, b in zip(old, after[name], strict=True))
        print(f"| {name} | {' | '.join(cells)} |")
    return int(any(before[name][-1] != after[name][-1] for name in before))


if __name__ == "__main__":
    sys.exit(main())
