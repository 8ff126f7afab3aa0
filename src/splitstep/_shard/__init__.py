"""A shard of a model's arrays, and the process that serves shards. No framework, unless a rule needs one.

| Module | Its job |
|---|---|
| `shard` | `Shard`: answers pulls, stages pushes and applies commits |
| `server` | `Server`: the process that holds a shard of each model, or copies of two |
| `copying` | How a server that replaces a lost one gets its shards |
| `saving` | A shard's part in a save or a restore |
| `keyed_saving` | Saves and restores keyed tables' keys, counts and ages |
"""
