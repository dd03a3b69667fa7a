# The SDK's own programs, from the converter to a Hextimate estimate with its QHAS page.
default: false   # needs the QAIRT SDK
model:
  script: conv1x1.py
encodings:
  calibration: calibration.npz
toolchain: sdk
targets: [SA8255]
profile:
  route: hextimate
