"""Puts a question into the model's own chat template."""

import json
import re
from typing import Any

from transformers import AutoProcessor, ProcessorMixin

# The processors of Qwen-VL and its like also load one for video, which needs torchvision. No video is ever sent.
_all_parts = vars(ProcessorMixin)["get_attributes"].__func__
ProcessorMixin.get_attributes = classmethod(lambda cls: [part for part in _all_parts(cls) if part != "video_processor"])


def load_processor(weights: str, options_json: str) -> Any:
    return AutoProcessor.from_pretrained(weights, local_files_only=True, **json.loads(options_json))


class PromptBuilder:
    def __init__(self, processor: Any) -> None:
        self._processor = processor
        added = processor.tokenizer.added_tokens_decoder.values()
        controls = [token.content for token in added if token.special and len(token.content) > 1]
        self._control_start = re.compile(f"(?={'|'.join(map(re.escape, controls))})(.)", re.DOTALL)

    def build(self, question: str) -> str:
        # A space breaks up a control token. Left whole, "<|image|>" would fail its batch and "<|eot_id|>" end the turn.
        text = self._control_start.sub(r"\1 ", question)
        turn = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": text}]}
        return self._processor.apply_chat_template([turn], add_generation_prompt=True, tokenize=False)
