# ResNet-50 in fp16, which needs no calibration.
default: false
model:
  script: resnet50.py
  inputs:
    - {hub: microsoft/resnet-50, file: model.safetensors}
encodings: {precision: fp16}
targets: [SM8550, SM8650, SM8750, SM8850]
verify:
  inputs: photographs.npz
profile: {route: hextimate, soc: SA8255}
gates: {min_sqnr_db: 40}
