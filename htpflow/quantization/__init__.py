"""From the float model to the QDQ model: calibration, encodings and the HTP passes."""
