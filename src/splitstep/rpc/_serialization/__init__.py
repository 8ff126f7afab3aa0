"""Turns values and exceptions into a pickle plus out-of-band buffers, and back. It does no I/O.

| Module | Its job |
|---|---|
| `flat` | The fast path: calls and results made only of scalars, arrays and tensors |
| `pickling` | Any other value |
| `tensors` | PyTorch's dense tensors, for both paths |
| `failure` | Exceptions, which must arrive even when they cannot be pickled |
"""
