"""The commit and the hardware that produced a result."""

import os
import platform
import subprocess
from pathlib import Path
from typing import Any

import torch

_CHECKOUT = Path(__file__).resolve().parents[3]


def commit(checkout: Path = _CHECKOUT) -> str | None:
    """The commit that this code came from, or ``None`` if it was installed from a wheel."""
    if stated := os.environ.get("AFFINET_COMMIT"):
        return stated
    if not ((checkout / ".git").exists() and (checkout / "src" / "affinet").is_dir()):
        return None

    def git(*arguments: str) -> str:
        command = ["git", "--no-optional-locks", "-C", str(checkout), *arguments]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()

    try:
        changed = git("status", "--porcelain", "--", "src")
        return git("rev-parse", "HEAD") + ("+uncommitted" if changed else "")
    except (OSError, subprocess.CalledProcessError):
        return None


def _processor() -> str:
    info = Path("/proc/cpuinfo")
    line = info.read_text().partition("model name")[2].partition("\n")[0] if info.exists() else ""
    return line.partition(":")[2].strip() or platform.processor() or platform.machine()


def hardware(device: torch.device) -> dict[str, Any]:
    gpu = None if device.type == "cpu" else device.type
    return {
        "cpu": _processor(),
        "threads": torch.get_num_threads(),
        "gpu": torch.cuda.get_device_name(device) if gpu == "cuda" else gpu,
        "torch": str(torch.__version__),
    }
