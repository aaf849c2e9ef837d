"""Where the rehearsal keeps its files. Clients import this, so it stays light."""

import os
from pathlib import Path


def cache_dir() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "sagestream"


def default_ready_file(kind: str) -> Path:
    return cache_dir() / f"{kind}.json"
