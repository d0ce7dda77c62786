"""Where weights wait while they are not on the device."""
