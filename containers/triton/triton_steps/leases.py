"""Tells the VLM's steps that a caller has left.

Triton does not pass an ensemble's cancellation to a step that has already been queued, and can crash on one. So the
front holds an empty file, named as the request, for as long as it wants the answer. The steps look for it before
reading a picture and after each token.
"""

import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_PREFIX = "lease-"


class Leases:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    @contextmanager
    def hold(self) -> Iterator[str]:
        """Gives the id to send the request under."""
        lease = self.folder / f"{_PREFIX}{uuid.uuid4().hex}"
        self.folder.mkdir(exist_ok=True)
        lease.touch()
        try:
            yield lease.name
        finally:
            lease.unlink(missing_ok=True)

    def has_ended(self, request_id: str) -> bool:
        return request_id.startswith(_PREFIX) and not (self.folder / request_id).exists()
