# A trace on a device of the context that this machine compiled.
default: false   # needs the QAIRT SDK and an attached SM8650
model:
  script: conv1x1.py
encodings:
  calibration: calibration.npz
targets: [SM8650]
profile:
  route: optrace
  prepare: offline
  runs: 20
