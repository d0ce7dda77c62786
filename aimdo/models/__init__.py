"""Make offloaded weights behave as ordinary torch parameters.

A large parameter becomes a `WeightTensor` (tensor.py), which has no memory. An operation on it arrives in
dispatch.py, which gets a device address from access.py for the length of that operation. fast_path.py is a
shorter way for the common layers. layers.py has one for quantized layers and those with kernels
of their own. slots.py finds a module's tensors, pageable.py chooses among them, and adoption.py exchanges them.
Most other modules each keep one feature of torch working.
"""
