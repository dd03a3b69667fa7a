"""The files with which ONNX Runtime GenAI runs a package's prefill and decode graphs."""

from collections.abc import Sequence
from pathlib import Path

from htpflow.engine.task import Job
from htpflow.errors import InputError
from htpflow.package.genai.companions import CONFIG, TOKENIZER, companions, read_config
from htpflow.package.genai.config import genai_config
from htpflow.package.genai.decoder import find_decoder
from htpflow.package.genai.host_steps import host_steps
from htpflow.package.graphs import Choice, ShippedGraph
from htpflow.text import json_bytes


def genai_files(
    job: Job, choice: Choice, graphs: Sequence[ShippedGraph]
) -> tuple[dict[str, bytes | Path], list[str]]:
    """The files by name, and notes on what is left to the user."""
    found = companions(job, choice.pipeline)
    try:
        own = read_config(found.pop(CONFIG)) if CONFIG in found else {}
        decoder = find_decoder(graphs, choice.pipeline.genai or {}, own)
        steps = host_steps(decoder)
        config = genai_config(choice, graphs, decoder, steps, own)
    except InputError as error:
        raise InputError(f"{choice.pipeline.where('genai')}: {error}") from None
    notes = [
        "ONNX Runtime GenAI has not run this package, because x86 cannot load shared weights. On a device, "
        "compare its first tokens with the float model's.",
        f"The prompt, padded to a multiple of {decoder.window}, and the answer share {decoder.slots} tokens. "
        "Use a new Generator for each prompt: a second append_tokens gives wrong logits.",
    ]
    if TOKENIZER not in found:
        notes.append(f"No {TOKENIZER} came with the model. Your app needs one to turn text into tokens.")
    models = {step.file: step.model for step in steps}
    return {**found, **models, CONFIG: json_bytes(config)}, notes
