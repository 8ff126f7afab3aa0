"""Finds the tables in a loss, and splits it into an id program and a gradient program.

| Module | Its job |
|---|---|
| `programs` | The programs of one trace of a user's function |
| `tables` | Which params are tables, and the function on buffers of their rows |
| `routes` | Follows a param through nested jaxprs to its look-ups |
| `reads` | Recognises the primitives that read single rows |
| `replay` | Evaluates a jaxpr with its look-ups replaced |
"""
