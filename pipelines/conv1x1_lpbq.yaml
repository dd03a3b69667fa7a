# The Conv1x1 reference with 4-bit weights in blocks (LPBQ), and no transposes at its edges.
default: false
model:
  script: conv1x1.py
encodings:
  precision: w4a16
  block_size: 32
  calibration: calibration.npz
io: {layout: channel_last}
targets: [SM8650]
profile: {route: hextimate, soc: SA8255}
gates:
  kernels:
    conv1x1: q::ConvLayer_s1.opt
  max_lsb: 1
