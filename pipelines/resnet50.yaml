# ResNet-50 at W8A8 for four phone SoCs, in one FCB.
model:
  script: resnet50.py
  inputs:
    - {hub: microsoft/resnet-50, file: model.safetensors}
encodings:
  precision: w8a8
  calibration: calibration.npz   # 32 crops, written by the script
targets: [SM8550, SM8650, SM8750, SM8850]
verify:
  inputs: photographs.npz        # a cat, an espresso and a tripod, held out of calibration
profile: {route: hextimate, soc: SA8255}
