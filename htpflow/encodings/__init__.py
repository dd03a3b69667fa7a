"""One Encoding type: its readers and writer, calibration, and the QDQ model."""
