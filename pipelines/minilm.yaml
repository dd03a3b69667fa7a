# all-MiniLM-L6-v2 as published, at W8A16. Build it with `./do minilm`.
default: false
model:
  hub: Xenova/all-MiniLM-L6-v2
  file: onnx/model.onnx
  dims: {batch_size: 1, sequence_length: 128}
encodings:
  precision: w8a16
  calibration: minilm.npz   # the texts of minilm.py, tokenised
targets: [SM8650]
