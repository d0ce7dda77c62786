"""Back ends: the only code that calls a driver. `base.Backend` is the whole interface."""
