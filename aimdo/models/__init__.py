"""From nn.Module to regions.

`install` takes a model over. Its large parameters become `WeightTensor`s (`tensor.py`), which ask the
device's `Streamer` for real memory for the length of one operation. `layers.py` is a shorter way to the same
place for common layers. `plan.py` learns the order of uses, so that the `Ring` can copy ahead.

Below the tensors nothing imports torch, so that the simulator can run the same code.

`entry`, `kernel_state` and `writes` see to it that an operation does to a stand-in what it does to a plain tensor.
`loading` matches a model with files, and `pretrained` builds one for them. The other modules each keep one
of torch's habits working: `conversion`, `packed`, `picks`, `autocast` and `tracing`.
"""
