"""The clients behind the page. The browser never sees them, nor the credentials that they hold."""

from functools import lru_cache
from typing import Literal

from sagestream.client import AsyncTritonClient, AsyncVoiceClient, Endpoint, SagestreamError
from sagestream.client.endpoint import EndpointLike, locate

Kind = Literal["voice", "triton"]


class Endpoints:
    """Looks each endpoint up at every call, so that a rehearsal may be started or restarted while the page is open."""

    def __init__(
        self, voice: EndpointLike, triton: EndpointLike, *, region: str | None = None, profile: str | None = None
    ) -> None:
        self._chosen = {"voice": voice, "triton": triton}
        self._voice = lru_cache(1)(lambda endpoint: AsyncVoiceClient(endpoint, region=region, profile=profile))
        self._triton = lru_cache(1)(lambda endpoint: AsyncTritonClient(endpoint, region=region, profile=profile))

    def voice(self) -> AsyncVoiceClient:
        return self._voice(self._locate("voice"))

    def triton(self) -> AsyncTritonClient:
        return self._triton(self._locate("triton"))

    def _locate(self, kind: Kind) -> Endpoint:
        return locate(self._chosen[kind], kind)

    def describe(self) -> dict[str, str]:
        return {"voice": self._describe("voice"), "triton": self._describe("triton")}

    def _describe(self, kind: Kind) -> str:
        try:
            endpoint = self._locate(kind)
        except SagestreamError:
            return f"waiting for `sagestream local {kind}`"
        return f"{endpoint.name} · {'rehearsal' if endpoint.rehearsal else 'SageMaker'}"
