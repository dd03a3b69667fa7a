"""What a model of the zoo is made of, and the samples and weights that the recipes share."""

import functools
import json
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch

SAMPLES = 6  # The last is held out for verify.
PHOTOGRAPHS = ("astronaut", "coffee", "rocket", "hubble_deep_field", "immunohistochemistry", "chelsea")
SENTENCES = (
    "The second half is slow, but the ending repays every minute of the wait.",
    "Nothing worked, and nobody answered the phone.",
    "A generous, sharply written comedy that trusts its audience to keep up with it from the first scene on.",
    "Dreadful.",
    "We stayed three nights and would gladly go back.",
    "The battery died within a week, and the replacement was no better.",
)
PHONEMES = (
    "ɡˈʊd mˈɔːɹnɪŋ, ðə tɹˈeɪn lˈiːvz æt nˈaɪn.",  # noqa: RUF001
    "plˈiːz klˈoʊz ðə wˈɪndoʊ bɪfˈɔːɹ ɪt ɹˈeɪnz.",  # noqa: RUF001
    "hˈaʊ mˈɛni ˈɛɡz dˈʌz ðə kˈeɪk nˈiːd?",  # noqa: RUF001
    "kˈɔːl maɪ sˈɪstɚ ˈæftɚ lˈʌntʃ təmˈɑːɹoʊ.",  # noqa: RUF001
    "ðə ɹˈɪvɚ ɪz kˈoʊld ænd vˈɛɹi dˈiːp hˈɪɹ.",  # noqa: RUF001
    "plˈeɪ sˈʌm kwˈaɪət mjˈuːzɪk ɪn ðə kˈɪtʃən.",  # noqa: RUF001
)
VOICE = ("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx")


@dataclass
class Export:
    """A module and how to export it.

    Attributes:
        samples: Each input's tensors, by name.
        call: Takes the module and the inputs, where calling the module does not give the outputs.
        write: Writes the ONNX file to a path, for a model that `torch.onnx.export` does not write.
        options: For `torch.onnx.export`.
    """

    module: torch.nn.Module | None
    samples: dict[str, list[torch.Tensor]]
    outputs: list[str]
    call: Callable | None = None
    write: Callable | None = None
    options: dict = field(default_factory=dict)


RECIPES = {}


def recipe(exporter="dynamo", *, trained=False, min_score=None):
    """Adds a function that returns an Export to the zoo, under its name and in its module's group.

    Args:
        exporter: "dynamo" or "legacy" (TorchScript), or "published" for a file that is downloaded.
        trained: Whether the weights are real.
        min_score: For a detector with NMS, the score under which it drops a box.
    """

    def add(function):
        about = {"group": function.__module__, "exporter": exporter, "trained": trained}
        RECIPES[function.__name__] = (function, about | {"min_score": min_score})
        return function

    return add


def fields(*names):
    """The `outputs` and `call` of an Export, for a model that returns these among other things."""
    return names, lambda model, *inputs: tuple(map(model(*inputs).__getitem__, names))


def photographs(size, mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225)):
    import skimage.data

    images = (torch.tensor(getattr(skimage.data, name)()).permute(2, 0, 1)[None] for name in PHOTOGRAPHS)
    mean, std = (torch.tensor(each).reshape(-1, 1, 1) for each in (mean, std))
    resize = functools.partial(torch.nn.functional.interpolate, size=size, mode="bilinear", antialias=True)
    return [((resize(image / 255) - mean) / std).contiguous() for image in images]


def noise(*shape):
    return [torch.randn(shape) for _ in range(SAMPLES)]


def sentences(repository, length, prefix=""):
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(repository)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    texts = [prefix + each for each in SENTENCES]
    batch = tokenizer(texts, padding="max_length", truncation=True, max_length=length, return_tensors="pt")
    return {name: list(batch[name].split(1)) for name in ("input_ids", "attention_mask")}


def random_tokens(length, vocabulary=1000, pad=0):
    """Padded on the right, each sample by another amount."""
    masks = [(torch.arange(length) < length - 2 * number).long()[None] for number in range(SAMPLES)]
    ids = [torch.randint(3, vocabulary - 2, (1, length)).masked_fill(mask == 0, pad) for mask in masks]
    return {"input_ids": ids, "attention_mask": masks}


def phoneme_ids():
    """Piper's inputs: a start mark, each phoneme followed by a pause, and an end mark."""
    from huggingface_hub import hf_hub_download

    table = json.loads(Path(hf_hub_download(VOICE[0], f"{VOICE[1]}.json")).read_bytes())["phoneme_id_map"]
    return [
        [each for mark in f"^{text}" for each in table[mark] + table["_"]] + table["$"] for text in PHONEMES
    ]


def speech(seconds):
    """Sentences that Piper speaks, at 16 kHz."""
    import onnxruntime
    from huggingface_hub import hf_hub_download
    from scipy.signal import resample_poly

    voice = onnxruntime.InferenceSession(hf_hub_download(*VOICE))
    clips = torch.zeros(SAMPLES, 1, seconds * 16000)
    for clip, ids in zip(clips, phoneme_ids(), strict=True):
        without_noise = np.float32([0, 1, 0])
        feed = {"input": np.int64([ids]), "input_lengths": np.int64([len(ids)]), "scales": without_noise}
        wave = resample_poly(voice.run(None, feed)[0].ravel(), 16000, 22050)[: clip.numel()]
        clip[0, : len(wave)] = torch.tensor(wave)
    return list(clips)


def warm(module, *inputs):
    """Gives each BatchNorm the statistics of these samples, so that a random net's activations stay alive."""
    module.eval()
    for layer in _batch_norms(module):
        layer.train().momentum = 1.0
    with torch.no_grad():
        module(*(torch.cat(each[:-1]) for each in inputs))
    return module.eval()


def like_trained(module):
    """Replaces the initial values that training would not leave.

    Zero weights and tiny layer scales switch whole branches off, which would hide a fault in them. A deep
    random net with centred BatchNorm amplifies any rounding, so each gets a positive shift.
    """
    with torch.no_grad():
        for name, values in module.named_parameters():
            if values.abs().max() < 1e-4:
                is_scale = values.ndim == 1 and "bias" not in name
                values.uniform_(0.2, 0.5) if is_scale else values.normal_(std=0.02)
        for layer in _batch_norms(module):
            layer.weight.uniform_(0.4, 0.6)
            layer.bias.uniform_(0.5, 1.0)
    return module.eval()


def _batch_norms(module):
    return [each for each in module.modules() if isinstance(each, torch.nn.modules.batchnorm._BatchNorm)]
