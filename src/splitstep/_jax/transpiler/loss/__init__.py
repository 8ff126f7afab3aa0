"""Finds the tables in a loss, and splits it into an id program and a gradient program.

| Module | Its job |
|---|---|
| `programs` | The programs of one trace of a user's function |
| `tables` | Which params are tables, and the function on buffers of their rows |
| `results` | Checks what a loss returns |
| `advice` | Warns of a loss that trains nothing, or that costs more than it seems to |
| `draws` | Gives each trainer its own draws from the random streams in `state` |
| `missed` | Finds the dense params that are also looked up |
| `dependencies` | Which inputs each value depends on |
| `routes` | Follows a param through nested jaxprs to its look-ups |
| `reads` | Recognises the primitives that read single rows |
| `replay` | Evaluates a jaxpr with its look-ups replaced |
"""
