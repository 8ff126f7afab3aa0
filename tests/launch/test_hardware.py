"""How a host's cores and GPUs are found and shared out. The GPUs and cgroups here are made-up files."""

import os
from importlib.metadata import EntryPoint

import pytest

from splitstep import _cores as cores
from splitstep._launch import gpus, hardware, places, ranks
from splitstep._launch.events import LaunchError
from splitstep._launch.gpus import Gpus, find_gpus
from splitstep._launch.options import LaunchOptions


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return root


@pytest.fixture
def install(monkeypatch, tmp_path):
    """Says which JAX plugin is installed, and what PyTorch is built for."""

    def pretend(jax=None, cuda=None, hip=None):
        plugins = [EntryPoint(jax, "plugin", "jax_plugins")] if jax else []
        monkeypatch.setattr(gpus, "entry_points", lambda group: plugins)
        write(
            tmp_path, {"torch/version.py": f"cuda: Optional[str] = {cuda!r}\nhip: Optional[str] = {hip!r}\n"}
        )
        spec = gpus.importlib.util.spec_from_file_location("torch", tmp_path / "torch/__init__.py")
        monkeypatch.setattr(gpus.importlib.util, "find_spec", lambda name: spec)

    return pretend


def shares(found, devices, trainers):
    environs = [hardware.trainer_environ(1, devices, found, place, trainers) for place in range(trainers)]
    assert all(("JAX_NUM_CPU_DEVICES" in each) == bool(devices and not found.for_jax) for each in environs)
    return [environ["CUDA_VISIBLE_DEVICES"] for environ in environs]


@pytest.mark.parametrize("for_jax", [True, False])
def test_trainers_get_disjoint_gpus(for_jax):
    five = Gpus("45678", for_jax)
    assert shares(five, None, 1) == ["4,5,6,7,8"]
    assert shares(five, None, 2) == ["4,5", "6,7"]
    assert shares(five, 1, 3) == ["4", "5", "6"]


def test_too_few_gpus_are_refused_for_jax_and_dealt_in_turn_for_pytorch():
    with pytest.raises(LaunchError, match="need 6 GPUs, and this host has 5"):
        shares(Gpus("45678", for_jax=True), 3, 2)
    assert shares(Gpus("01"), None, 3) == ["0", "1", "0"]
    assert shares(Gpus("0"), 4, 2) == ["0", "0"]


def test_gpus_count_only_if_a_framework_would_use_them(install, tmp_path):
    visible = {"CUDA_VISIBLE_DEVICES": "2,GPU-ab12"}

    def found(environ):
        result = find_gpus(environ, tmp_path)
        return list(result.ids), result.for_jax

    install()
    assert found(visible) == ([], False)
    install(jax="xla_cuda12")
    assert found(visible) == (["2", "GPU-ab12"], True)
    assert found(visible | {"JAX_PLATFORMS": "cpu"}) == found({"CUDA_VISIBLE_DEVICES": ""}) == ([], False)
    install(cuda="13.0")
    assert found(visible) == (["2", "GPU-ab12"], False)


@pytest.mark.processes
def test_nvidia_gpus_are_found_by_their_device_files_or_under_wsl2_by_their_tool(install, tmp_path):
    install(jax="xla_cuda12")
    write(tmp_path, {"dev/nvidia3": "", "dev/nvidiactl": ""})
    assert find_gpus({}, tmp_path).ids == ["0"]
    tool = "usr/lib/wsl/lib/nvidia-smi"
    write(tmp_path, {"dev/dxg": "", tool: "#!/bin/sh\nprintf 'GPU 0: A\\n  MIG 1g\\nGPU 1: B\\n'"})
    (tmp_path / tool).chmod(0o755)
    assert find_gpus({}, tmp_path).ids == ["0", "1"]


@pytest.mark.parametrize("build", [{"jax": "xla_rocm7"}, {"hip": "7.0"}])
def test_amd_gpus_are_found_and_selected(build, install, tmp_path):
    install(**build)
    for node, minor in enumerate([0, 128, 129, 130]):
        write(
            tmp_path, {f"sys/class/kfd/kfd/topology/nodes/{node}/properties": f"drm_render_minor {minor}\n"}
        )
    write(tmp_path, {"dev/dri/renderD128": "", "dev/dri/renderD130": ""})
    assert find_gpus({}, tmp_path).ids == ["0", "1"]
    assert find_gpus(hardware.server_environ(1), tmp_path).ids == ()
    under_slurm = find_gpus({"ROCR_VISIBLE_DEVICES": "4,6", "CUDA_VISIBLE_DEVICES": "4,6"}, tmp_path)
    environ = hardware.trainer_environ(1, None, under_slurm, 1, 2)
    assert environ["HIP_VISIBLE_DEVICES"] == environ["CUDA_VISIBLE_DEVICES"] == "1"


def environ_of(rank, launcher, monkeypatch, variables, devices=None):
    """What one of two trainers on one host is started with."""
    told = {
        "srun": {"SLURM_PROCID": rank, "SLURM_STEP_NUM_TASKS": 2, "SLURM_GTIDS": "0,1"},
        "torchrun": {"RANK": rank, "WORLD_SIZE": 2, "LOCAL_RANK": rank, "LOCAL_WORLD_SIZE": 2},
        "mpirun": {"PMI_RANK": rank, "PMI_SIZE": 2, "MPI_LOCALRANKID": rank, "MPI_LOCALNRANKS": 2},
    }[launcher] | {"SLURM_JOB_ID": 1, "SLURM_STEP_ID": 0, "SPLITSTEP_SECRET": "key", **variables}
    for name in ("JAX_PLATFORMS", "PJRT_NPROC"):
        monkeypatch.delenv(name, raising=False)
    for name, value in told.items():
        monkeypatch.setenv(name, str(value))
    return ranks.commands(LaunchOptions(trainers=2, devices=devices), places.find_place(os.environ), None)[
        0
    ].environ


@pytest.mark.parametrize(
    ("launcher", "variables", "devices", "visible", "expected"),
    [
        ("srun", {"SLURM_GPUS_ON_NODE": 8}, None, ["0,1,2,3", "4,5,6,7"], ["0,1,2,3", "4,5,6,7"]),
        ("srun", {"SLURM_GPUS_PER_TASK": 4}, None, ["0,1,2,3", "4,5,6,7"], ["0,1,2,3", "4,5,6,7"]),
        ("srun", {"SLURM_GPUS_PER_TASK": "a100:2"}, None, ["0,1"] * 2, ["0,1"] * 2),  # Numbered by cgroup.
        ("srun", {"SLURM_TRES_PER_TASK": "cpu=4,gres/gpu=1"}, None, ["0"] * 2, ["0"] * 2),
        ("srun", {"SLURM_GPUS_PER_TASK": 1, "SLURM_GPUS_ON_NODE": 2}, None, ["0,1"] * 2, ["0", "1"]),
        ("srun", {"SLURM_GPUS_ON_NODE": 4}, None, ["0,1,2,3"] * 2, ["0,1", "2,3"]),
        ("srun", {"SLURM_GPUS_ON_NODE": 1}, None, ["0"] * 2, None),
        ("srun", {"SLURM_GPUS_ON_NODE": 2}, 2, ["0,1"] * 2, None),
        ("torchrun", {}, None, ["3"] * 2, None),
        ("mpirun", {}, None, ["0", "1"], ["0", "1"]),
    ],
)
def test_ranks_divide_only_the_gpus_that_they_share(
    launcher, variables, devices, visible, expected, install, monkeypatch
):
    def given(rank):
        seen = variables | {"CUDA_VISIBLE_DEVICES": visible[rank]}
        return environ_of(rank, launcher, monkeypatch, seen, devices)["CUDA_VISIBLE_DEVICES"]

    install(jax="xla_cuda12")
    if expected is None:
        with pytest.raises(LaunchError, match="GPUs, and this host has"):
            given(0)
    else:
        assert [given(0), given(1)] == expected


@pytest.mark.parametrize(
    ("launcher", "bound", "cpuset", "quota", "threads"),
    [
        ("srun", 4, 64, 99, 4),
        ("srun", 8, 8, 99, 4),
        ("mpirun", 16, 24, 99, 12),
        ("torchrun", 8, 64, 99, 4),
        ("srun", 64, 64, 5.5, 3),
    ],
    ids=["own cores", "shared cpuset", "bound to a socket", "taskset", "quota"],
)
def test_ranks_divide_only_the_cores_that_they_share(launcher, bound, cpuset, quota, threads, monkeypatch):
    masks = [set(range(bound))]
    monkeypatch.setattr(os, "sysconf", lambda name: 64)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: masks[-1])
    monkeypatch.setattr(os, "sched_setaffinity", lambda _, mask: masks.append(set(mask) & set(range(cpuset))))
    monkeypatch.setattr(cores, "quota", lambda: quota)
    assert environ_of(0, launcher, monkeypatch, {})["PJRT_NPROC"] == str(threads)
    assert masks[-1] == masks[0]


@pytest.mark.parametrize(
    ("memberships", "files", "expected"),
    [
        ("0::/pod/box", {"pod/cpu.max": "250000 100000", "pod/box/cpu.max": "max 100000"}, 2.5),
        ("0::/", {"cpu.max": "max 100000\n"}, float("inf")),
        (
            "3:cpuset:/\n2:cpu,cpuacct:/docker/1",
            {"cpu,cpuacct/cpu.cfs_quota_us": "50000\n", "cpu,cpuacct/cpu.cfs_period_us": "100000\n"},
            0.5,
        ),
        ("1:cpu:/", {"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, float("inf")),
    ],
)
def test_the_tightest_cgroup_quota_counts(memberships, files, expected, tmp_path):
    write(tmp_path / "sys/fs/cgroup", files)
    assert cores.quota(write(tmp_path, {"proc/self/cgroup": memberships})) == expected
