"""Splits an init function, so that each shard makes only its own rows of the start values.

| Module | Its job |
|---|---|
| `programs` | The programs that a shard is handed |
| `split` | Which arrays can be made a few rows at a time |
| `rules` | How each primitive computes some rows of its result |
| `random_rows` | Some rows of a random draw, with JAX's bits |
"""
