"""The verify and profile stages on a device."""
