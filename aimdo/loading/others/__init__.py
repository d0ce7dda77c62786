"""Living with the offloading of accelerate and diffusers, before `offload` and after it."""
