"""The Python API of comfy-aimdo 0.6.2, served by aimdo. docs/comfyui.md lists the differences."""
