"""Workers for tests. They are forked from a server that has imported PyTorch, which takes seconds."""

import contextlib
import gc
import multiprocessing
import multiprocessing.connection

import torch

from splitstep.torch import rpc
from splitstep.torch._contexts import contexts
from tests.rpc.cluster import SECRET, wait_until

PRELOADED = ["splitstep.torch", "torch._dynamo", "torch.distributed.optim", "torch.testing", "pytest"]
NAMES = ["w0", "w1", "w2"]
processes = multiprocessing.get_context("forkserver")


def join(rank, world_size, init_method, **settings):
    options = rpc.TensorPipeRpcBackendOptions(
        init_method=init_method, secret=SECRET, join_timeout=60, **settings
    )
    rpc.init_rpc(f"w{rank}", rank=rank, world_size=world_size, rpc_backend_options=options)


def serve(rank, world_size, init_method):
    torch.set_num_threads(1)
    join(rank, world_size, init_method)
    rpc.shutdown()


@contextlib.contextmanager
def started(function, ranks, *args):
    with contextlib.ExitStack() as stack:
        workers = [processes.Process(target=function, args=(rank, *args)) for rank in ranks]
        for worker in workers:
            worker.start()
            stack.callback(worker.join)
            stack.callback(worker.kill)
        yield workers


def run_ranks(function, world_size, *args, killed=()):
    """Run `function(rank, *args)` in new processes. All must succeed, but those that are to be `killed`."""
    with started(function, range(world_size), *args) as workers:
        running = {worker.sentinel: rank for rank, worker in enumerate(workers)}
        while running:
            ended = multiprocessing.connection.wait(running, 120)
            assert ended, f"ranks {list(running.values())} did not end"
            rank = running.pop(ended[0])
            workers[rank].join()
            assert workers[rank].exitcode == (-9 if rank in killed else 0), f"rank {rank}: see its stderr"


def live_contexts():
    return len(contexts().live)


def wait_for_no_contexts(names=NAMES):
    wait_until(lambda: not any(rpc.rpc_sync(name, live_contexts) for name in names))


def is_freed(reference):
    """Whether a weak reference is dead, once cycles have been collected."""
    gc.collect()
    return reference() is None


def identity(value):
    return value
