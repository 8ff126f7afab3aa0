"""Rewrites a loss, an optax optimizer and an init function into programs for trainers and shards.

It is pure: jaxprs in, a `Plan` out, with no I/O. Start reading at `transpile`.

| Module | Its job |
|---|---|
| `transpile` | The steps, in order |
| `model` | What is known before the first batch: params, optimizer, lazy tables |
| `loss/` | Finds the tables, and splits the loss into an id program and a gradient program |
| `optimizer/` | Splits the update over shards |
| `init/` | Splits the start values over shards |
| `keyed/` | Carries 64-bit keys through a 32-bit trace to their look-ups |
| `plan`, `traffic` | The plan as users read it, and the bytes that it predicts |
| `leaves`, `calls` | Pytrees and calls as flat arrays |
| `tracing`, `jaxprs`, `dataflow`, `row_axes` | Tools for reading jaxprs |
| `naming`, `exported` | Naming programs, and exporting them for servers |
"""
