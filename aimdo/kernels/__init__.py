"""The GPU kernels. They only move or decode data, and each stands beside the same thing in plain torch."""
