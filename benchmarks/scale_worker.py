"""One job of the scale benchmark. Each trainer repeats one batch of its own, which the plan was made for."""

import dataclasses
import json
import sys

import numpy as np

import splitstep as ss
from benchmarks.ctr import jax_model, workload
from splitstep._cluster.context import current_context
from splitstep._cluster.settings import server_name


def counters(job):
    """For each server: its bytes, both ways, and the calls that it has had."""
    agent = current_context().transport.agent
    found = [
        agent.rpc_sync(
            server_name(server), lambda: dataclasses.replace(current_context().transport.agent.traffic())
        )
        for server in range(job.servers)
    ]
    return np.array([(t.bytes_sent + t.bytes_received, t.messages_received) for t in found])


def main():
    job, steps = ss.job(), int(sys.argv[1])
    batch, marks = next(workload.batches(job.index)), []
    with ss.Trainer(jax_model.loss_fn, jax_model.adagrad(), jax_model.init) as trainer:
        for count in (1, steps):
            trainer.fit([batch] * count)
            marks += [counters(job)] if job.index == 0 else []
            predictions = job.all_gather(trainer.plan._traffic)
    if job.index == 0:
        nbytes, calls = (marks[1] - marks[0]).T
        figures = {
            "bytes": (nbytes / steps).tolist(),
            "calls": (calls - 1).sum() / steps,  # Less the call that read the counters.
            "planned": sum(np.add(traffic.sent, traffic.received) for traffic in predictions).tolist(),
            "planned_calls": sum(traffic.messages for traffic in predictions),
        }
        print(json.dumps(figures))


if __name__ == "__main__":
    main()
