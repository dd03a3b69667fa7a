"""The toolchain in Qualcomm's QAIRT SDK."""
