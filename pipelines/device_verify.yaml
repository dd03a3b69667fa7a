# One FCB, run on each device and held to the numeric gates. `htpflow devices` lists the names.
default: false   # needs the QAIRT SDK, and your devices' names below
model:
  script: conv1x1.py
encodings:
  calibration: calibration.npz
targets: [SM8550, SM8650]
verify:
  devices: [FIRST_SERIAL, SECOND_SERIAL]
gates:
  max_lsb: 1
