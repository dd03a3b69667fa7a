"""Time and peak memory of `htpflow profile -` on a llama.cpp log, beside a loop that only reads the lines.

The log is made on the way into a pipe, so it needs no disk.
"""

import argparse
import os
import subprocess
import sys
from pathlib import Path

LIMIT_MB = 200
READERS = {
    "read the lines": ["-c", "import sys\nfor line in sys.stdin: pass"],
    "htpflow profile": ["-m", "htpflow", "profile", "-"],
    "with --tail 100000": ["-m", "htpflow", "profile", "-", "--tail", "100000"],
}


def block() -> bytes:
    """Attention over a cache that grows to 4,096 tokens, so there are as many distinct rows."""
    lines = (
        f"0.01.002.003 D ggml-hex: HTP0 profile-op MUL_MAT|cache_k_l3 (view) x q-3 (permuted) -> kq-3"
        f"|64:{tokens} x 64:1 -> {tokens}:1|f16 x f32 -> f32|2:1024 x 4:256 -> 4:1024|hvx-tiled vtcm 8388608"
        f"|usec {tokens} cycles {tokens * 1500} start 3117305581 mhz 1500.0 pmu [1,22,333,4444,5,66,777,8]\n"
        for tokens in range(1, 4097)
    )
    return "".join(lines).encode()


def measure(arguments: list[str], size: int) -> tuple[float, float]:
    """CPU seconds and peak megabytes."""
    data = block()
    with subprocess.Popen(
        [sys.executable, *arguments],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        cwd=Path(__file__).parents[1],
    ) as reader:
        assert reader.stdin
        for _ in range(-(-size // len(data))):
            reader.stdin.write(data)
        reader.stdin.close()
        _, status, usage = os.wait4(reader.pid, 0)
    if status:
        sys.exit(f"{arguments} failed")
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e6


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mb", type=int, default=1000, help="the log's size (default: 1000)")
    size = parser.parse_args().mb * 10**6
    results = {name: measure(arguments, size) for name, arguments in READERS.items()}
    floor, _ = results["read the lines"]
    for name, (seconds, peak) in results.items():
        print(f"{name:20} {seconds:6.1f} s CPU {seconds / floor:6.1f}x {peak:6.0f} MB peak")
    return int(any(peak >= LIMIT_MB for _, peak in results.values()))


if __name__ == "__main__":
    sys.exit(main())
