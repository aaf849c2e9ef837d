"""Runs model.onnx where Triton has no onnxruntime backend, as in NVIDIA's wheel. The image never loads this file."""

from pathlib import Path

import numpy as np
import onnxruntime

from triton_steps import backend


class TritonPythonModel:
    def initialize(self, args: dict[str, str]) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = int(backend.parameters(args)["cpu_threads"])
        graph = Path(args["model_repository"], args["model_version"], "model.onnx")
        self.session = onnxruntime.InferenceSession(graph, options, providers=["CPUExecutionProvider"])
        self.names = [tensor.name for tensor in self.session.get_inputs()]

    def execute(self, requests: list[backend.Request]) -> list[backend.Response]:
        inputs = {name: [backend.array(request, name) for request in requests] for name in self.names}
        (logits,) = self.session.run(["logits"], {name: np.concatenate(parts) for name, parts in inputs.items()})
        ends = np.cumsum([len(part) for part in inputs["input_ids"]])
        return [backend.response(logits=part) for part in np.split(logits, ends[:-1])]
