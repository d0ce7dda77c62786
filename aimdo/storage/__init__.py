"""The host side of the weights: checkpoint files, and the cache of them in RAM."""
