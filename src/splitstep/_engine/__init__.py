"""Trains one model for one trainer, whichever framework computes its gradients. Start reading at `engine`.

A front end makes an `Engine` from a `ModelSpec` and a `Frontend`. For each step it calls `shards.pull`,
computes, and calls `step`, which pushes, reports and follows the commit.

| Module | Its job |
|---|---|
| `frontend` | What a front end gives the engine: `Frontend`, `Options` and each step's `StepResult` |
| `engine` | `Engine`: the step, joining and closing |
| `shards` | `ShardGroup`: pulls from and pushes to the shards, local or remote |
| `replicas` | `Replica`: places, sums and updates the params that every trainer holds |
| `geo` | `GeoSGD`: local steps, synchronized now and then |
| `loop` | What trainers do together between steps: `evaluate`, and `fit`'s callback |
| `starting` | Checks that all trainers make the same model, and gives them the same start values |
| `checkpoints`, `saving` | When to save and restore, and how |
| `series` | Adds a save to a series: in full or as changes, at once or in the background |
| `warm_start` | Start values from another model's checkpoint |
| `signals` | SIGTERM and Ctrl-C |
| `progress` | A trainer's figures, its warnings about the loss, and the bar that `fit` shows |
"""
