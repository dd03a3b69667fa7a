"""Exports SmolLM2 with onnxruntime-genai's model builder, and turns a few chats into samples for each graph.

The samples follow the cache protocol of docs/transformers.md.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime
from tokenizers import Tokenizer

# These match the graphs in smollm2.yaml.
PREFILL, SLOTS = 32, 64

# The builder reads only this folder, and reports nothing.
OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "ORT_DISABLE_TELEMETRY": "1", "CI": "1"}

CALIBRATION = {
    "Why does bread rise?": "Bread rises because yeast feeds on the sugars in the dough and gives off carbon "
    "dioxide. The gas is trapped by a stretchy web of gluten, so the loaf swells. In the oven the bubbles "
    "grow once more, and then the heat sets the crumb.",
    "Write a Python function that adds two numbers.": "Here is a simple function:\n\n```python\n"
    'def add(a, b):\n    """Return the sum of a and b."""\n    return a + b\n\nprint(add(2, 3))  # 5\n```\n\n'
    "It works for integers and floats alike.",
    "What is 12 times 14?": "To multiply 12 by 14, split 14 into 10 and 4. Then 12 * 10 = 120 and "
    "12 * 4 = 48. Adding them gives 168.",
    "Tell me a story about a fox.": "Once upon a time, a small red fox lived at the edge of a snowy forest. "
    'Every night she watched the lights of the village. "One day," she said, "I will find out who keeps '
    'them burning." And so, one winter, she set off.',
    "List three tips for a job interview.": "1. **Research the company**: learn what it sells and to whom.\n"
    "2. **Practice your answers**: prepare short examples of your work.\n3. **Arrive early**: ten minutes "
    "is enough to settle down.\n\nGood luck!",
    "Who was Marie Curie?": "Marie Curie was a physicist and chemist, born in Warsaw, Poland, in 1867. She "
    "discovered polonium and radium, and was the first person to win two Nobel Prizes, in 1903 and 1911.",
    "Hi! Can you help me plan a trip?": "Of course! I'd be happy to help. Where would you like to go, and "
    "for how many days? If you tell me your budget and what you enjoy, such as hiking, museums or food, I "
    "can suggest a route and some places to stay.",
    "Translate 'good morning' into Spanish.": 'In Spanish, "good morning" is "buenos días". Later in the '
    'day, people say "buenas tardes", and after dark they say "buenas noches". All three are polite, and '
    "you can use them with friends or strangers.",
}
VERIFICATION = {
    "Why is the sky blue?": "The sky is blue because the air scatters short waves of sunlight more than long "
    "ones, so blue light reaches our eyes from every direction.",
}


def prompt(question):
    return f"<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n"


def export():
    builder = [sys.executable, "-m", "onnxruntime_genai.models.builder", "-p", "fp32", "-e", "cpu"]
    folders = ["-i", ".", "-o", "export", "-c", "cache"]
    subprocess.run(
        [*builder, *folders, "--extra_options", "hf_token=false"], env=os.environ | OFFLINE, check=True
    )
    for path in Path("export").iterdir():
        path.replace(path.name)
    shutil.rmtree("cache", ignore_errors=True)


def whole_cache(session, tokens):
    """The keys and values of all the tokens, by the name of the past input that takes them."""
    pasts = {each.name: each.shape[1] for each in session.get_inputs() if each.name.startswith("past")}
    feeds = {name: np.zeros((1, heads, 0, 64), np.float32) for name, heads in pasts.items()}
    feeds |= {"input_ids": np.array([tokens]), "attention_mask": np.ones((1, len(tokens)), np.int64)}
    presents = [name.replace("past_key_values", "present") for name in pasts]
    return dict(zip(pasts, session.run(presents, feeds), strict=True))


def sample(tokens, cache, start, length):
    """What a graph of `length` tokens is fed when the first `start` are in the cache."""
    new, past = tokens[start : start + length], SLOTS - length
    mask = np.zeros((1, SLOTS), np.int64)
    mask[:, past - start : past + len(new)] = 1
    before = ((0, 0), (0, 0), (past - start, 0), (0, 0))
    return {
        "input_ids": np.pad([new], ((0, 0), (0, length - len(new)))),
        "attention_mask": mask,
        **{name: np.pad(values[:, :, :start], before) for name, values in cache.items()},
    }


def save(path, samples):
    np.savez(path, **{name: np.stack([each[name] for each in samples]) for name in samples[0]})


def write_samples(folder=Path()):
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    session = onnxruntime.InferenceSession(folder / "model.onnx", providers=["CPUExecutionProvider"])

    def chats(texts):
        for question, answer in texts.items():
            tokens = tokenizer.encode(f"{prompt(question)}{answer}<|im_end|>").ids[:SLOTS]
            yield tokens, whole_cache(session, tokens)

    known, unseen = list(chats(CALIBRATION)), list(chats(VERIFICATION))
    save("prefill.npz", [sample(*chat, start, PREFILL) for chat in known for start in (0, PREFILL)])
    save("decode.npz", [sample(tokens, cache, len(tokens) - 1, 1) for tokens, cache in known])
    save("verify_prefill.npz", [sample(*chat, 0, PREFILL) for chat in unseen])
    save("verify_decode.npz", [sample(*chat, PREFILL, 1) for chat in unseen])


if __name__ == "__main__":
    export()
    write_samples()
