"""Finds the GPUs that JAX or PyTorch could use on this host, without loading either or a driver."""

import importlib.util
import os
import re
import shutil
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib.metadata import entry_points
from pathlib import Path

HIDDEN = {"CUDA_VISIBLE_DEVICES": "", "HIP_VISIBLE_DEVICES": "-1"}
_LISTING_SECONDS = 30.0


@dataclass(frozen=True)
class Gpus:
    """A host's usable GPUs, as the `variables` that select among them name them."""

    ids: Sequence[str] = ()
    for_jax: bool = False  # If not, only PyTorch can use them.
    variables: Sequence[str] = ("CUDA_VISIBLE_DEVICES",)


def find_gpus(environ: Mapping[str, str] = os.environ, root: Path = Path("/")) -> Gpus:
    """Return the NVIDIA or else the AMD GPUs here, if an installed framework is built for them."""
    vendors = {"cuda": (_nvidia, ["CUDA_VISIBLE_DEVICES"]), "rocm": (_amd, list(HIDDEN))}
    for platform, (list_ids, variables) in vendors.items():
        if ids := list_ids(environ, root):
            for_jax = _jax_uses(platform, environ)
            if for_jax or _torch_uses(platform):
                return Gpus(ids, for_jax, variables)
    return Gpus()


def _nvidia(environ: Mapping[str, str], root: Path) -> list[str]:
    if "CUDA_VISIBLE_DEVICES" in environ:
        return _listed(environ["CUDA_VISIBLE_DEVICES"])
    if not (root / "dev/dxg").exists():
        return _numbered(len(list(root.glob("dev/nvidia[0-9]*"))))
    # WSL2 has one device file for all GPUs, of any make.
    tool = shutil.which("nvidia-smi", path=f"{root / 'usr/lib/wsl/lib'}:{environ.get('PATH', '')}")
    if tool is None:
        return []
    try:
        listing = subprocess.run([tool, "-L"], capture_output=True, timeout=_LISTING_SECONDS).stdout
    except (OSError, subprocess.TimeoutExpired):
        return []
    return _numbered(sum(line.startswith(b"GPU ") for line in listing.splitlines()))


def _amd(environ: Mapping[str, str], root: Path) -> list[str]:
    if "HIP_VISIBLE_DEVICES" in environ:
        return _listed(environ["HIP_VISIBLE_DEVICES"])
    if "ROCR_VISIBLE_DEVICES" in environ:  # HIP numbers, from 0, the GPUs that this leaves.
        return _numbered(len(_listed(environ["ROCR_VISIBLE_DEVICES"])))
    if "CUDA_VISIBLE_DEVICES" in environ:
        return _listed(environ["CUDA_VISIBLE_DEVICES"])
    count = 0
    for node in root.glob("sys/class/kfd/kfd/topology/nodes/*/properties"):
        try:
            minor = re.search(r"^drm_render_minor (\d+)$", node.read_text(), re.MULTILINE)
        except OSError:  # A cgroup keeps this one from us.
            continue
        # CPUs are nodes too, and a container lists GPUs whose device files it lacks.
        count += minor is not None and (root / f"dev/dri/renderD{minor[1]}").exists()
    return _numbered(count)


def _jax_uses(platform: str, environ: Mapping[str, str]) -> bool:
    allowed = (environ.get("JAX_PLATFORMS") or "gpu").split(",")
    return (platform in allowed or "gpu" in allowed) and any(
        platform in plugin.name for plugin in entry_points(group="jax_plugins")
    )


def _torch_uses(platform: str) -> bool:
    """Return whether PyTorch is installed and built for `platform`, as its `version.py` records."""
    spec = importlib.util.find_spec("torch")
    if spec is None or spec.origin is None:
        return False
    version = Path(spec.origin).with_name("version.py")
    name = "hip" if platform == "rocm" else platform
    return version.is_file() and bool(re.search(rf"^{name}\b.*= *['\"]", version.read_text(), re.MULTILINE))


def _listed(text: str) -> list[str]:
    return [gpu for gpu in text.split(",") if gpu not in ("", "-1", "NoDevFiles")]


def _numbered(count: int) -> list[str]:
    return [str(number) for number in range(count)]
