"""The same figures twice: Prometheus text for /metrics, and CloudWatch's embedded metric format for stdout."""

import json
import random
import re
import time
from typing import Any

import prometheus_client

NAMESPACE = "sagestream"
DIMENSION = "EndpointName"
_GAUGES = {
    "ActiveStreams": "Live streams, on WebSockets and in sessions.",
    "ActiveSessions": "Live streams in stateful sessions.",
}
_COUNTERS = {
    "EncoderPasses": "Decodes run.",
    "Refusals": "Callers told that the instance is busy.",
    "Errors": "Streams and files ended by the server's own failure.",
    "AudioSeconds": "Audio received.",
}
UNITS = dict.fromkeys([*_GAUGES, *_COUNTERS], "Count") | {"AudioSeconds": "Seconds", "CommitLag": "Milliseconds"}
_MAX_VALUES = 100  # the format's limit for one metric in one record


def _prometheus_name(name: str) -> str:
    return NAMESPACE + re.sub("[A-Z]", lambda capital: f"_{capital[0].lower()}", name)


class Metrics:
    def __init__(self, endpoint_name: str) -> None:
        self._endpoint_name = endpoint_name
        registry = self._registry = prometheus_client.CollectorRegistry()
        self._gauges = {
            n: prometheus_client.Gauge(_prometheus_name(n), h, registry=registry) for n, h in _GAUGES.items()
        }
        self._counters = {
            n: prometheus_client.Counter(_prometheus_name(n), h, registry=registry) for n, h in _COUNTERS.items()
        }
        self._lag = prometheus_client.Histogram(
            "sagestream_commit_lag_seconds", "From a live decode falling due to its result.", registry=registry
        )
        self._values: dict[str, float] = dict.fromkeys([*_GAUGES, *_COUNTERS], 0)
        self._lags: list[int] = []
        self._lags_seen = 0

    def set(self, name: str, value: int) -> None:
        self._gauges[name].set(value)
        self._values[name] = value

    def add(self, name: str, amount: float = 1) -> None:
        self._counters[name].inc(amount)
        self._values[name] += amount

    def lag(self, seconds: float) -> None:
        self._lag.observe(seconds)
        self._lags_seen += 1
        if len(self._lags) < _MAX_VALUES:
            self._lags.append(round(seconds * 1000))
        elif (place := random.randrange(self._lags_seen)) < _MAX_VALUES:  # a uniform sample of the period
            self._lags[place] = round(seconds * 1000)

    def prometheus(self) -> bytes:
        return prometheus_client.generate_latest(self._registry)

    def take_record(self) -> str:
        """One log line with the gauges, and with all that was counted since the last one."""
        values: dict[str, Any] = {name: round(value, 3) for name, value in self._values.items()}
        if self._lags:
            values["CommitLag"] = self._lags
        self._values |= dict.fromkeys(_COUNTERS, 0)
        self._lags, self._lags_seen = [], 0
        directive = {
            "Namespace": NAMESPACE,
            "Dimensions": [[DIMENSION]],
            "Metrics": [{"Name": name, "Unit": UNITS[name]} for name in values],
        }
        header = {"Timestamp": int(time.time() * 1000), "CloudWatchMetrics": [directive]}
        return json.dumps({"_aws": header, DIMENSION: self._endpoint_name, **values}, separators=(",", ":"))
