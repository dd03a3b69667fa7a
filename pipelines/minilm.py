"""Writes minilm.npz, the calibration data of minilm.yaml. Run it again after changing the texts."""

from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

REPOSITORY, LENGTH = "Xenova/all-MiniLM-L6-v2", 128

SENTENCES = [
    "The ferry to the islands leaves at half past seven, unless the fog is too thick.",
    "How do I reset the password on my router?",
    "Stir the onions over a low heat until they turn golden, then add the rice and a glass of stock.",
    "Shares in the company fell by 4.2% after it warned that profits would miss forecasts.",
    "She had not seen her brother for eleven years, and she hardly knew his voice.",
    "A hash table finds a key in constant time on average, but it keeps no order.",
    "The patient was given 500 mg of amoxicillin three times a day for one week.",
    "best hiking boots for wide feet",
    "In 1815 the eruption of Tambora cooled the whole planet, and harvests failed across Europe.",
    "Thanks!",
    "The tenant shall give the landlord at least thirty days' notice in writing.",
    "With two minutes left, the goalkeeper ran the length of the pitch and headed the equaliser.",
    "Terrible service: we waited an hour, the soup was cold, and nobody said sorry.",
    "Whales find their way by sound, which carries much farther than light in deep water.",
    "The second movement opens with a solo cello, and the violins answer it a fifth higher.",
    "Could you send me the slides (PDF, please) before Thursday's meeting?",
]
# Long texts bring the late positions into range.
TEXTS = [*SENTENCES, *(" ".join(SENTENCES[start::2]) for start in range(2)), " ".join(SENTENCES[:4])]


def tokenised(texts):
    """The model's inputs, with the texts along a new first axis."""
    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))
    ids = np.zeros((len(texts), 1, LENGTH), np.int64)
    for row, text in zip(ids, texts, strict=True):
        tokens = tokenizer.encode(text).ids[:LENGTH]
        row[0, : len(tokens)] = tokens
    mask = (ids != 0).astype(np.int64)  # Token 0 is the padding.
    return {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}


if __name__ == "__main__":
    np.savez_compressed(Path(__file__).with_suffix(".npz"), **tokenised(TEXTS))
