"""Builds generated graphs through every stage and gate, and compares each context with its source model.

The comparison shares no code with the gates, and runs on samples that the build never saw. The exit code is 1
if a build passes with a wrong result or crashes, or if 1% or more of the right ones are refused.
"""

import argparse
import json
import multiprocessing
import os
import shutil
import sys
from collections import Counter
from concurrent.futures import ProcessPoolExecutor, as_completed
from functools import partial
from pathlib import Path

import forked
import numpy as np
from generator import make_case
from generator.graph import CALIBRATION_SAMPLES, SAMPLES

from htpflow.toolchains.toolchain import toolchain_for

UNSEEN = 2
NOISY_RUNS, SPARE_RUNS = 8, 3
# A value is wrong beyond this many times its reach in the noisy runs, plus this share of the output's range.
MARGIN, TOLERANCE = 2, 0.05
# A result under this is within the rounding of its precision, yet too noisy for a gate to have to pass it.
USABLE_DB = 20
OUTCOMES = {
    "right": "right, and passed",
    "WRONG": "wrong, with exit 0",
    "CRASH": "crashed",
    "REFUSED": "right, but refused",
    "caught": "wrong, and refused",
    "noisy": f"under {USABLE_DB} dB at that precision, and refused",
    "unbuilt": "refused before anything ran",
}
# These multiply by a computed tensor or by a table of their own, which HTP reads in 8 bits or fewer.
PRODUCTS = {"Attention", "Einsum", "Gemm", "MatMul"}
PICKERS = {"ArgMax", "ArgMin", "TopK"}
TRANSFORMS = {"DFT", "STFT"}


class Reference:
    """The source model on the CPU, exactly and with the noise that the spec's precision allows."""

    def __init__(self, case):
        self.graph, encodings = case.graph, case.spec["encodings"]
        weights, _, activations = encodings["precision"].lstrip("w").partition("a")
        overridden = [rule["bits"] for rule in encodings.get("overrides", {}).values() if "bits" in rule]
        self.bits = min([int(activations), *overridden]) if activations else None
        self.weight_bits = int(weights) if activations else None
        self.random = np.random.default_rng(0)

    def unseen(self):
        """The numbers of the samples that leave the calibrated ranges least."""

        def excess(number):
            floats = (each for each in self.graph.tensors.values() if each.kind == "f" and not each.role)
            return sum(
                np.abs(each.values[number] - each.values[number].clip(low, high)).max() / (high - low)
                for each in floats
                for low, high in [self._range(each)]
            )

        return sorted(range(CALIBRATION_SAMPLES, SAMPLES), key=excess)[:UNSEEN]

    def noisy(self, number, coarseness):
        """Every computed tensor of one sample, with steps this many times as large as they need be."""
        tensors, values = self.graph.tensors, {}
        for node, session in self.graph.steps:
            feeds = {}
            for position, name in enumerate(node.input):
                if name:
                    narrow = (position and node.op_type in PRODUCTS) or (
                        position == 1 and "Norm" in node.op_type
                    )
                    bits = 8 if self.bits and narrow else self.bits
                    exact = values.get(name, tensors[name].sample(number))
                    feeds[name] = self._rounded(tensors[name], exact, bits, coarseness)
                    if node.op_type in PICKERS and not position:  # Of equal values, any will do.
                        feeds[name] += self.random.uniform(0, 1e-9, exact.shape).astype(np.float32)
            for name, result in zip(node.output, session.run(None, feeds), strict=True):
                bits = self.weight_bits if node.op_type in TRANSFORMS else self.bits
                values[name] = self._rounded(tensors[name], result, bits, coarseness)
        return values

    def _range(self, tensor):
        seen = tensor.values if tensor.role else tensor.values[:CALIBRATION_SAMPLES]
        return min(float(seen.min()), 0), max(float(seen.max()), 1e-12)

    def _rounded(self, tensor, values, bits, coarseness):
        if tensor.kind != "f" or tensor.role == "exact":
            return values
        jitter = self.random.uniform(-1, 1, np.shape(values)) * (coarseness - 1)
        if bits is None:
            return np.asarray(values * (1 + jitter * 2.0**-9), np.float32)
        low, high = self._range(tensor)
        step = (
            2 * max(high, -low) / 2**self.weight_bits if tensor.role == "weight" else (high - low) / 2**bits
        )
        # The 16-bit kernels are exact to about 12 bits.
        step = max(step, (high - low) / 2**12) * coarseness
        return np.asarray((np.rint(np.clip(values, low, high) / step) + jitter / 2) * step, np.float32)


def compare(case, reference, numbers, outputs):
    """Returns what is wrong, if anything, and the lowest SQNR."""
    wrong, lowest = [], np.inf
    runs = [
        [reference.noisy(number, coarseness) for number in numbers]
        for coarseness in np.linspace(1, 2, NOISY_RUNS + SPARE_RUNS)
    ]
    for name in (each.name for each in case.model.graph.output):
        tensor = case.graph.tensors[name]
        exact = tensor.values[numbers].astype(np.float64)
        is_float = tensor.kind == "f"

        def error(values, exact=exact, is_float=is_float):
            gaps = np.nan_to_num(np.abs(np.reshape(values, exact.shape) - exact), nan=1e30, posinf=1e30)
            return gaps if is_float else np.sign(gaps)

        noise = [error([each[name] for each in run]) for run in runs]
        spare = [noise.pop(index) for index in (-1, -3, -5)]
        span = max(tensor.values.max(), 0) - min(tensor.values.min(), 0) if is_float else 0
        bound = MARGIN * np.max(noise, axis=0) + TOLERANCE * span
        # Near a discontinuity a value can jump that no noisy run moved. The spare runs show how often.
        by_chance = max(np.count_nonzero(each > bound) for each in spare)
        found = error(outputs[name])
        if (count := np.count_nonzero(found > bound)) > 2 * by_chance:
            worst = np.unravel_index((found - bound).argmax(), exact.shape)
            value = np.reshape(outputs[name], exact.shape)[worst]
            wrong.append(
                f"{name}: {count} of {exact.size} values, such as {value:.4g} for {exact[worst]:.4g}"
            )
        for values, gaps in zip(exact, found, strict=True):
            signal = np.square(values).sum() if is_float else values.size
            lowest = min(lowest, 10 * np.log10(max(signal, 1e-30) / max(np.square(gaps).sum(), 1e-30)))
    return "; ".join(wrong), lowest


def run_unseen(samples, job, context):
    """In the build's process: the context's outputs for the samples, as real values in the ONNX layout."""
    made = job.made(context)
    [io] = (each["io"] for each in made.evidence["sources"].values())
    files = {
        f"{number}/{index}.raw": job.put(_stored(values, entry).tobytes())
        for index, entry in enumerate(io["inputs"])
        for number, values in enumerate(samples[entry["name"]])
    }
    results = toolchain_for(context.pipeline).emulate(job, made.files["context.bin"], files, io).files
    return {
        entry["name"]: np.stack(
            [_real(job.path(results[f"{n}/{index}.raw"]), entry) for n in range(1 + UNSEEN)]
        )
        for index, entry in enumerate(io["outputs"])
    }


def _stored(values, entry):
    if entry["layout"] == "channel_last":
        values = values.transpose(0, 2, 3, 1)
    if entry["scale"]:
        values = (np.rint(values / entry["scale"]) - entry["offset"]).clip(0, np.iinfo(entry["dtype"]).max)
    return np.asarray(values, entry["dtype"])


def _real(path, entry):
    values = np.fromfile(path, entry["dtype"]).reshape(entry["shape"]).astype(np.float64)
    if entry["scale"]:
        values = (values + entry["offset"]) * entry["scale"]
    return values.transpose(0, 3, 1, 2) if entry["layout"] == "channel_last" else values


def attempt(seed, args):
    start = sum(os.times()[:4])
    case, folder = make_case(seed, args.first), args.work / str(seed)
    if args.without:
        case.spec["model"] = {"path": "model.onnx", "rewrites": dict.fromkeys(args.without, False)}
    reference = Reference(case)
    numbers = [0, *reference.unseen()]  # The gates judge the first, so a refusal is fair if that one is poor.
    samples = {each.name: each.values[numbers] for each in case.graph.inputs}
    built = forked.build(case.write(folder), partial(run_unseen, samples))
    wrong, sqnr_db = compare(case, reference, numbers, built.outputs) if built.outputs else ("", None)
    if built.status == "crashed":
        outcome = "CRASH"
    elif built.status == "built":
        outcome = "WRONG" if wrong else "right"
    elif sqnr_db is None:
        outcome = "unbuilt"
    elif wrong:
        outcome = "caught"
    else:
        outcome = "REFUSED" if sqnr_db >= USABLE_DB or "oracle-lsb" in built.findings else "noisy"
    if outcome == "right":
        shutil.rmtree(folder)
    details = {"wrong": wrong, "sqnr_db": sqnr_db and round(sqnr_db, 1), "findings": built.findings}
    details["cpu_s"] = round(sum(os.times()[:4]) - start, 2)
    return {"seed": seed, "outcome": outcome, "case": case.summary, **details}


def report(results):
    """Prints the totals. Returns whether they meet the targets."""
    counts = Counter(each["outcome"] for each in results)
    print(f"\n{len(results):,} graphs:")
    for outcome, meaning in OUTCOMES.items():
        checks = Counter(next(iter(r["findings"]), "") for r in results if r["outcome"] == outcome)
        by_check = ", ".join(f"{check} {count}" for check, count in checks.most_common() if check)
        print(f"{counts[outcome]:7,}  {meaning}" + (f" ({by_check})" if by_check else ""))
    refused = counts["REFUSED"] / max(counts["REFUSED"] + counts["right"], 1)
    seconds = sum(each["cpu_s"] for each in results) / len(results)
    print(f"{refused:.2%} of the right ones were refused. A graph took {seconds:.2f} CPU seconds.")
    return not (counts["WRONG"] or counts["CRASH"] or refused >= 0.01)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--start", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=2000)
    parser.add_argument("--seeds", type=int, nargs="+", help="only these, such as those of an earlier fault")
    parser.add_argument("--first", metavar="OP", help="the operator that every graph starts with")
    parser.add_argument("--without", metavar="PASS", nargs="+", help="passes to switch off, for real faults")
    parser.add_argument("--resume", action="store_true", help="skip the seeds in the work folder's results")
    parser.add_argument(
        "--work", type=Path, default=Path("build/differential"), help="keeps what was not right"
    )
    args = parser.parse_args()
    args.work.mkdir(parents=True, exist_ok=True)
    log, seeds = args.work / "results.jsonl", args.seeds or range(args.start, args.start + args.count)
    earlier = log.read_text().splitlines() if args.resume and log.exists() else ()
    results = {each["seed"]: each for each in map(json.loads, earlier)}
    forked.preload()
    with ProcessPoolExecutor(args.jobs, multiprocessing.get_context("fork")) as pool:
        attempts = [pool.submit(attempt, seed, args) for seed in seeds if seed not in results]
        for result in (each.result() for each in as_completed(attempts)):
            results[result["seed"]] = result
            with log.open("a") as stream:
                print(json.dumps(result), file=stream)
            if result["outcome"] != "right":
                findings = (f"[{check}] {message}" for check, message in result["findings"].items())
                print(*(result[key] for key in ("seed", "outcome", "case", "wrong")), *findings, flush=True)
    return int(not report([results[seed] for seed in seeds]))


if __name__ == "__main__":
    sys.exit(main())
