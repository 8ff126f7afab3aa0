"""Starts the processes of a job, on this host, on Ray or under another launcher, and sees them end.

A job's processes are its trainers, its servers and, in most jobs, a coordinator. The launcher
imports no framework. `supervisor` drives a `WorkerGroup`, which one of the three starters gives it.

| Module | Its job |
|---|---|
| `options` | What the user asked for, and each process's settings |
| `events` | What processes are seen to do, and the `WorkerGroup` interface |
| `supervisor` | Sees a job through: signals, failures, replacements and restarts |
| `replacements` | Decides which lost processes are replaced |
| `root_cause` | Decides which process failed first |
| `one_host` | Starts a job on this host |
| `places`, `ranks` | Read our rank under Slurm, MPI, torchrun or Kubernetes, and start its process |
| `ray_cluster`, `ray_placement`, `ray_actor`, `resources` | Start a job on Ray |
| `local` | `ss.local`: servers for the current process |
| `gpus`, `hardware` | Find a host's GPUs, and share them and its cores among its processes |
| `processes`, `subreaper`, `lines` | Run a process, end its descendants, and read its output |
| `worker`, `script` | The entry point of a started process, and how it runs the user's code |
| `jax_import` | Connects the trainers' JAX runtimes when a script first imports JAX |
| `trace` | Writes the timeline of all processes |
"""
