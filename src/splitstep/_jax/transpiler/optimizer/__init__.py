"""Splits an optax optimizer over shards, by analysing the jaxpr of one update.

| Module | Its job |
|---|---|
| `split` | The analysis, step by step |
| `trace` | The update as a dataflow graph |
| `rows` | Which values follow a param's rows |
| `untouched` | What happens to rows that have no gradient |
| `lazy_rows` | Statistics over the touched rows alone |
| `lowering` | A table's part of the update as row programs, which the store runs |
| `stages`, `partials` | Stages, between which the store and the shards give partial reductions |
| `evaluation` | Evaluates the graph on one shard's rows |
| `programs` | The programs that a shard is handed |
| `local` | Those of the shard inside a trainer, which may span a GPU and the CPU |
"""
