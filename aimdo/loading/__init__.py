"""From modules, checkpoints and libraries to offloaded models."""
