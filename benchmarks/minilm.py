"""Builds pipelines/minilm.yaml, and compares its embeddings on the emulator with the float model's."""

import sys

import numpy as np
from figures import Figure, build, compiled_figures, main, shipped
from huggingface_hub import hf_hub_download

from pipelines.minilm import REPOSITORY, TEXTS, tokenised
from tests.support.chain import Emulated, open_chains, source_session

UNSEEN = [
    "A man is playing a guitar on a crowded train platform.",
    "Which vaccines do I need before travelling to Kenya?",
    "The central bank left interest rates unchanged for the third month in a row.",
    "cheap flights to Lisbon in May",
    "Our cat sleeps on the printer because it is the warmest place in the house.",
    "The compiler rejects the program, since a borrowed value outlives its owner.",
    "Glaciers carve valleys into the shape of a U, whereas rivers cut a narrow V.",
    "I ordered the blue jacket in medium, but a green one in large arrived. The box was torn, the receipt "
    "was missing, and the help line kept me waiting for forty minutes. I would like a refund, or the right "
    "jacket by Friday, because it is a present for my father's seventieth birthday.",
]


def embedding(session, feeds):
    (states,) = session.run(["last_hidden_state"], feeds)
    mean = states[feeds["attention_mask"] == 1].mean(axis=0)
    return mean / np.linalg.norm(mean)


def measure(folder, _):
    assert not set(UNSEEN) & set(TEXTS)
    spec = shipped(folder, "minilm")
    build(spec)
    yield from compiled_figures(spec)
    source, arrays = source_session(hf_hub_download(REPOSITORY, "onnx/model.onnx")), tokenised(UNSEEN)
    samples = [{name: array[number] for name, array in arrays.items()} for number in range(len(UNSEEN))]
    with open_chains(spec, Emulated) as chains:
        cosines = [float(embedding(source, each) @ embedding(chains[""], each)) for each in samples]
    yield Figure(f"Lowest cosine against float, of {len(UNSEEN)} unseen texts", min(cosines), least=0.999)
    yield Figure("Mean cosine", sum(cosines) / len(cosines))


if __name__ == "__main__":
    sys.exit(main(measure, __doc__))
