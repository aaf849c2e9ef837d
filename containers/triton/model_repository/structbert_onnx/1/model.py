"""Runs model.onnx where Triton has no onnxruntime backend, as in NVIDIA's wheel. The image never loads this file."""

from pathlib import Path

import numpy as np
import onnxruntime

from triton_steps import backend

_GROUP_TOKENS = 8


class TritonPythonModel:
    def initialize(self, args: dict[str, str]) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = int(backend.parameters(args)["cpu_threads"])
        graph = Path(args["model_repository"], args["model_version"], "model.onnx")
        self.session = onnxruntime.InferenceSession(graph, options, providers=["CPUExecutionProvider"])
        self.names = [tensor.name for tensor in self.session.get_inputs()]
        self.labels = self.session.get_outputs()[0].shape[1]

    def execute(self, requests: list[backend.Request]) -> list[backend.Response]:
        inputs = {name: [backend.array(request, name) for request in requests] for name in self.names}
        logits = self.run({name: np.concatenate(parts) for name, parts in inputs.items()})
        ends = np.cumsum([len(part) for part in inputs["input_ids"]])
        return [backend.response(logits=part) for part in np.split(logits, ends[:-1])]

    def run(self, batch: dict[str, np.ndarray]) -> np.ndarray:
        """A CPU pays in full for padding, so pairs of like length run together."""
        groups = batch["attention_mask"].sum(axis=1) // _GROUP_TOKENS
        logits = np.empty((len(groups), self.labels), dtype=np.float32)
        for group in np.unique(groups):
            chosen = groups == group
            (logits[chosen],) = self.session.run(["logits"], {name: rows[chosen] for name, rows in batch.items()})
        return logits
