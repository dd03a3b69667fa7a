# One matrix product as a native convolution: the smallest build that shows every gate.
model:
  script: conv1x1.py
encodings:
  precision: w8a8
  calibration: calibration.npz   # written by the script
targets: [SM8650]
gates:
  kernels:
    conv1x1: [Conv2d_w_scale, q::ConvLayer_s1.opt]
  max_lsb: 1
