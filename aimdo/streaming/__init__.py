"""The engine that moves a model's weights. It imports no torch, so the simulator runs the same code."""
