"""Keyed tables in JAX: carries 64-bit keys through a 32-bit trace to their look-ups.

A 64-bit input enters a program as two int32 arrays. The user's function is traced on the low half, as JAX
would see it. Each move in that trace is then repeated on the high half, and any other use gets a check that
the high half holds nothing. The padding of a `Ragged` is followed in the same way, in any model.

| Module | Its job |
|---|---|
| `calls` | Splits a call's keys into halves, and joins those of the results |
| `rewrite` | Replays a jaxpr with the high halves, the checks and the keyed look-ups in it |
| `values` | `Keys`, the traced value that has both halves, and the operations on it |
| `settings` | Checks the optimizer and the start values of a model with keyed tables |
"""
