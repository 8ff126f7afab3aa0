"""Plain data and interfaces that the front ends, the engine and the shards share. No I/O, no framework.

| Module | Its job |
|---|---|
| `arrays` | Arrays without their values, rows of an array, and buffers in host memory |
| `model` | `ModelSpec`: what the engine knows of a model |
| `programs` | `RowProgram`: an update rule as element-wise operations |
| `messages` | What trainers, shards and the coordinator say to each other in a step |
| `strategies` | `AllReduce`, `Servers`, `Hybrid` and `Geo` |
| `paths` | Which arrays a user means by `"embed/item"` or `"embed/*"` |
| `state` | How the trainers' new values of the model's state become one |
| `layout` | Which shard holds which rows |
| `keyed` | Keyed tables: their settings, string hashes, and which shard holds which key |
| `plan` | How a plan is shown, as text and as HTML |
| `warning` | Warnings that point at the user's line |
| `key_counts` | The figures that shards report for keyed tables |
"""
