"""The engine's PyTorch front end. The script owns the loop, and its calls become the engine's.

| Module | Its job |
|---|---|
| `trainer` | `Trainer`: puts the rest together. Start reading here |
| `inventory` | Finds a model's tables, dense params and buffers, and refuses what cannot be exact |
| `weight`, `tensors` | The tensors that stand in for a table and its `.grad` |
| `lookups`, `id_programs` | The forward pass: pulls rows, those of all tables at once |
| `backward`, `gradients` | The backward pass: makes each gradient the job's, and keeps those of tables |
| `collectives` | Sums dense gradients by RPC, Gloo or NCCL |
| `stepping` | `optimizer.step`, and the moment between two steps at which a job may save |
| `optimizers`, `foreign` | What an optimizer keeps on the shards; classes that have no row program |
| `state_dicts` | `state_dict` and `load_state_dict`, of the model and the optimizers |
| `frontend`, `snapshots`, `encoding` | What the engine asks for; what a trainer holds, as JSON and arrays |
| `repeating` | How a replacement trainer finds its place in the loop |
| `deferred`, `start_values` | Tables that are constructed without memory |
| `plan` | The plan as users read it |
"""
