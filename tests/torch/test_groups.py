"""Groups of their own: beside Gloo and DDP, with device maps, and with workers that die."""

import copy
import os
import signal
import socket

import psutil
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

from splitstep.torch import DistributedOptimizer, RemoteModule, autograd, rpc
from tests.rpc.cluster import free_port, wait_until
from tests.torch.workers import identity, join, live_contexts, run_ranks, wait_for_no_contexts

pytestmark = pytest.mark.processes


class Head(nn.Module):
    def __init__(self):
        super().__init__()
        self.shared, self.extra = nn.Linear(4, 4), nn.Linear(4, 4)

    def forward(self, x, rank):
        return (self.extra(self.shared(x)) if rank else self.shared(x)).square().mean()


def beside_ddp(rank, port, rpc_first):
    """Each rank has a replica of the head, and a table on the other rank."""
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), GLOO_SOCKET_IFNAME="lo")
    starts = [
        lambda: join(rank, 2, "env://"),
        lambda: dist.init_process_group("gloo", rank=rank, world_size=2),
    ]
    for start in starts if rpc_first else reversed(starts):
        start()
    torch.manual_seed(0)
    head, tables = Head(), [nn.Embedding(5, 4) for _ in range(2)]
    ddp = DistributedDataParallel(
        copy.deepcopy(head), find_unused_parameters=True, gradient_as_bucket_view=rpc_first
    )
    table = RemoteModule(f"w{1 - rank}", identity, (tables[rank],))
    rrefs = [*map(rpc.RRef, ddp.parameters()), *table.remote_parameters()]
    optimizer = DistributedOptimizer(torch.optim.SGD, rrefs, lr=0.1)
    groups = [{"params": head.parameters()}, {"params": tables[0].parameters(), "lr": 0.2}]
    local = torch.optim.SGD([*groups, {"params": tables[1].parameters(), "lr": 0.2}], lr=0.1)
    for _ in range(3):
        ids = torch.randint(5, (2, 2, 6))
        local.zero_grad()
        sum(head(tables[r](ids[half, r]), r) / 2 for r in range(2) for half in range(2)).backward()
        local.step()
        with autograd.context() as context_id:
            with ddp.no_sync():
                autograd.backward(context_id, [ddp(table(ids[0, rank]), rank)])
            autograd.backward(context_id, [ddp(table(ids[1, rank]), rank)])
            optimizer.step(context_id)
    assert_close([rref.to_here() for rref in rrefs], [*head.parameters(), tables[rank].weight])
    assert all(parameter.grad is None for parameter in ddp.parameters())
    rpc.shutdown()
    join(rank, 2, "env://")  # The store still holds the first group's address.
    assert rpc.rpc_sync(1 - rank, identity, (5,)) == 5
    rpc.shutdown()
    dist.barrier()
    dist.destroy_process_group()


@pytest.mark.parametrize("rpc_first", [False, True])
def test_beside_gloo_and_ddp_on_one_port(rpc_first):
    run_ranks(beside_ddp, 2, free_port(), rpc_first)


def again_and_again(rank, port):
    for world_size in (2, 2, None):
        join(rank, world_size, f"tcp://127.0.0.1:{port}")
        if rank == 1:
            assert rpc.rpc_sync("w0", identity, (5,)) == 5
        elif world_size is None:
            wait_until(lambda: "w1" in rpc._get_current_rpc_agent().group.directory)
            wait_until(lambda: len(rpc._get_current_rpc_agent().get_worker_infos()) == 1)
        rpc.shutdown()


def test_one_port_serves_group_after_group():
    run_ranks(again_and_again, 2, free_port())


def test_a_port_that_is_taken_is_named():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"tcp://127.0.0.1:{taken.getsockname()[1]}"
        with pytest.raises(RuntimeError, match=f"cannot take {address}.*in use"):
            join(0, 1, address)


def crash_in_a_fixed_group(rank, init_method):
    join(0, 1, init_method)
    os.kill(os.getpid(), signal.SIGKILL)


def test_no_dynamic_group_starts_beside_a_fixed_one_that_lost_rank_0(meet):
    run_ranks(crash_in_a_fixed_group, 1, meet, killed=[0])
    with pytest.raises(RuntimeError, match="mixes statically and dynamically"):
        join(1, None, meet)
    for world_size in (1, None):
        join(0, world_size, meet)
        rpc.shutdown()


def with_device(rank, init_method, device):
    if device == "lazy:0":
        import torch._lazy.ts_backend as backend

        backend.init()
    maps = {"w1": {"cpu": device}, "w0": {device: device}} if rank == 0 else {}
    join(rank, 3, init_method, device_maps=maps)
    if rank == 0:
        x = torch.tensor([1.0, 2.0], requires_grad=True)
        assert rpc.rpc_sync("w1", lambda x: str(x.device), (x,)) == device
        with autograd.context() as context_id:
            y = rpc.remote("w1", torch.mul, (x, x)).to_here()
            z = rpc.rpc_sync("w0", torch.mul, (y.to(device), 3))
            assert (str(y.device), str(z.device)) == ("cpu", device)
            unmapped = RemoteModule(f"w2/{device}", nn.ReLU)(z.cpu())
            autograd.backward(context_id, [unmapped.sum()])
            assert_close(autograd.get_gradients(context_id)[x], 6 * x)
        with pytest.raises(RuntimeError, match=f"no device mapping for {device}"):
            rpc.rpc_sync("w2", identity, (z,))
        with pytest.raises(RuntimeError, match=f"no device mapping for {device}"):
            rpc.rpc_sync("w2", torch.ones, (1,), {"device": device})
    rpc.shutdown()


@pytest.mark.parametrize("device", ["lazy:0", "cuda:0"])
def test_device_maps(meet, device):
    """PyTorch's lazy device takes the same path as a GPU, on any host."""
    if device == "cuda:0" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    run_ranks(with_device, 3, meet, device)


def test_bad_device_maps(meet):
    options = rpc.TensorPipeRpcBackendOptions(device_maps={"w1": {0: 1}})
    assert options.device_maps == {"w1": {torch.device("cuda:0"): torch.device("cuda:1")}}
    for clash in ({0: 2}, {1: 1}):
        with pytest.raises(ValueError, match="1-to-1"):
            options.set_device_map("w1", clash)
    with pytest.raises(ValueError, match="invalid indices"):
        join(0, 1, meet, device_maps={"w0": {99: 0}})
    with pytest.raises(ValueError, match=r"invalid target node names.*nobody"):
        join(0, 1, meet, device_maps={"nobody": {"cpu": "cpu"}})


def signal_in_backward(x, number):
    x = x * 1
    x.register_hook(lambda _: os.kill(os.getpid(), number))
    return x


def lose_a_worker(rank, init_method, lost):
    join(rank, 3, init_method, rpc_timeout=0)
    if rank == 0:
        with autograd.context() as context_id:
            x = rpc.rpc_sync("w1", rpc.rpc_sync, ("w2", torch.sin, (torch.ones(2, requires_grad=True),)))
            x = rpc.rpc_sync("w1", torch.sin, (rpc.rpc_sync(lost, signal_in_backward, (x, signal.SIGKILL)),))
            with pytest.raises(rpc.WorkerLostError, match=f"'w{lost}' was lost"):
                autograd.backward(context_id, [x.sum()])
        wait_for_no_contexts([name for name in range(3) if name != lost])
    if rank == lost:
        signal.pause()
    with pytest.raises(rpc.WorkerLostError, match=f"'w{lost}' was lost"):
        rpc.api._all_gather(None)
    with pytest.raises(rpc.WorkerLostError):
        if lost == 0:
            wait_until(lambda: rpc._get_current_rpc_agent().group.lost and not live_contexts())
        rpc.shutdown()


@pytest.mark.parametrize("lost", range(3))
def test_a_worker_that_dies_in_a_backward_pass_is_named_and_contexts_end(meet, lost):
    run_ranks(lose_a_worker, 3, meet, lost, killed=[lost])


def freeze_a_worker(rank, init_method):
    join(rank, 2, init_method)
    if rank == 0:
        pid = rpc.rpc_sync("w1", os.getpid)
        with autograd.context() as context_id:
            x = rpc.rpc_sync("w1", signal_in_backward, (torch.ones(2, requires_grad=True), signal.SIGSTOP))
            rpc._get_current_rpc_agent()._default_limit = 2.0
            with pytest.raises(rpc.RpcTimeoutError, match="'w1' timed out"):
                autograd.backward(context_id, [x.sum()])
        wait_until(lambda: psutil.Process(pid).status() == psutil.STATUS_STOPPED)
        os.kill(pid, signal.SIGCONT)
        rpc._get_current_rpc_agent()._default_limit = 60.0
        wait_for_no_contexts(["w1"])
    rpc.shutdown()


def test_a_frozen_worker_times_a_backward_pass_out(meet):
    run_ranks(freeze_a_worker, 2, meet)
