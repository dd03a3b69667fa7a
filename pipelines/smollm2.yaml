# SmolLM2-135M-Instruct at W8A16: prefill and decode in four parts, for two SoCs. Build it with `./do smollm2`.
default: false
model:
  script: smollm2.py
  inputs:
    - {hub: HuggingFaceTB/SmolLM2-135M-Instruct, file: model.safetensors}
    - {hub: HuggingFaceTB/SmolLM2-135M-Instruct, file: config.json}
    - {hub: HuggingFaceTB/SmolLM2-135M-Instruct, file: generation_config.json}
    - {hub: HuggingFaceTB/SmolLM2-135M-Instruct, file: tokenizer.json}
    - {hub: HuggingFaceTB/SmolLM2-135M-Instruct, file: tokenizer_config.json}
  dims: {batch_size: 1, total_sequence_length: 64, kv_cache_dim: 64}
graphs:
  prefill:
    dims: {sequence_length: 32, past_sequence_length: 32}
    calibration: prefill.npz
    inputs: verify_prefill.npz
  decode:
    dims: {sequence_length: 1, past_sequence_length: 63}
    calibration: decode.npz
    inputs: verify_decode.npz
encodings:
  precision: w8a16
  overrides:
    "present.*": {symmetric: true}   # attention then reads the cache in 16 bits, not 8
split: {parts: 4}
targets: [SM8650, SM8750]
genai: {}   # `htpflow package` then writes the files for ONNX Runtime GenAI
