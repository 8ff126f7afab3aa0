"""A shard's arrays in host memory, and the work on their rows. No framework.

| Module | Its job |
|---|---|
| `store` | `Store`: one shard's partitions |
| `rule` | `UpdateRule` and `Initializer`: what a front end hands a shard to run on its store |
| `gradients` | Weighted sums of gradients, in a fixed order |
| `rows` | Moving rows, and finding distinct ids |
"""
