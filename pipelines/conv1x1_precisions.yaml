# The Conv1x1 reference at each precision, ending in one table. conv1x1_lpbq.yaml has the blockwise form.
default: false
model:
  script: conv1x1.py
encodings:
  calibration: calibration.npz
targets: [SM8650]
profile: {route: hextimate, soc: SA8255}
matrix:
  precision: [w8a8, w4a8, w8a16, w4a16, fp16]
