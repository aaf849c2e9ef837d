from pathlib import Path

from triton_steps import backend
from triton_steps.similarity import Scoring, verdict


class TritonPythonModel:
    def initialize(self, args: dict[str, str]) -> None:
        self.scoring = Scoring.load(Path(backend.parameters(args)["weights"]))

    def execute(self, requests: list[backend.Request]) -> list[backend.Response]:
        scores = [self.scoring.probability(backend.array(request, "logits")) for request in requests]
        return [backend.response(SCORE=rows, VERDICT=[verdict(float(row)) for row in rows]) for rows in scores]
