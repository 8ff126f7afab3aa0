"""The JAX front end: turns a loss and an optax optimizer into the engine's pulls and steps.

Start reading at `trainer`.

| Module | Its job |
|---|---|
| `trainer` | `Trainer`, the public class |
| `inputs` | A step's batch and arguments, checked and flattened |
| `ragged` | `Ragged`: bags of different lengths, and their padding |
| `fitting`, `in_flight` | `fit`'s loop, which draws a batch while the step before it is computed |
| `forward_backward`, `compiled` | Runs the user's function on the rows that it looks up |
| `host_lookups` | On a CPU, gathers rows and sums their gradients outside XLA |
| `frontend` | What the engine asks of JAX: start values, update rules and all-reduces |
| `rule`, `initializer` | What runs on a shard: the optax update, and parts of the init function |
| `padded_rows` | For `rule`: the rows of the few tables that XLA must update |
| `keys` | The PRNG key of a step |
| `verifier` | `splitstep run --verify` |
| `load`, `serving` | Reads a checkpoint into a pytree, or runs a function on its rows |
| `transpiler/` | Rewrites the user's functions into all those programs |
| `spmd/` | `pmap`, `data_parallel`, and JAX's collectives between trainers |
"""

import jax

from splitstep._cluster import tracer

_COMPILE_EVENTS = (
    "/jax/core/compile/jaxpr_to_mlir_module_duration",
    "/jax/core/compile/backend_compile_duration",
)


def _count_compiling(event: str, duration_secs: float, **details: object) -> None:
    if event in _COMPILE_EVENTS:
        tracer.attribute("compiling", f"compile {details.get('fun_name', '')}", duration_secs)


jax.monitoring.register_event_duration_secs_listener(_count_compiling)
