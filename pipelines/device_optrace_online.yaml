# A trace on a device that compiles the DLC itself.
default: false   # needs the QAIRT SDK and an attached SM8650
model:
  script: conv1x1.py
encodings:
  calibration: calibration.npz
targets: [SM8650]
profile:
  route: optrace
  prepare: online
  runs: 20
