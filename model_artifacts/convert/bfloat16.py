"""Stores a transformers checkpoint in bfloat16, one shard at a time: python bfloat16.py SOURCE_DIR OUTPUT_DIR"""

import json
import shutil
import sys
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

INDEX = "model.safetensors.index.json"


class ConversionError(Exception):
    pass


def convert(source: Path, output: Path) -> None:
    shards = sorted(source.glob("*.safetensors"))
    _check_shards(source, {shard.name for shard in shards})
    total_bytes = sum(_cast(shard, output / shard.name) for shard in shards)
    for path in source.iterdir():
        if path.name == "config.json":
            _write_json(output / path.name, _with_bfloat16(_read_json(path)))
        elif path.name == INDEX:
            _write_json(output / INDEX, _read_json(path) | {"metadata": {"total_size": total_bytes}})
        elif path.is_file() and path not in shards:
            shutil.copyfile(path, output / path.name)


def _check_shards(source: Path, present: set[str]) -> None:
    if "model.safetensors" in present:
        return
    if not (source / INDEX).is_file():
        raise ConversionError(f"The model has neither model.safetensors nor {INDEX}. Check the manifest's files.")
    if missing := sorted(set(_read_json(source / INDEX)["weight_map"].values()) - present):
        raise ConversionError(f"{INDEX} names {', '.join(missing)}, which the manifest's files do not include.")


def _cast(shard: Path, target: Path) -> int:
    """Returns the bytes of the tensors written."""
    tensors = {}
    with safe_open(shard, framework="pt") as stored:
        for name in stored.keys():  # noqa: SIM118 - not a dict
            tensor = stored.get_tensor(name)
            tensors[name] = tensor.to(torch.bfloat16) if tensor.is_floating_point() else tensor
    save_file(tensors, target, metadata={"format": "pt"})
    print(f"{shard.name}: {shard.stat().st_size >> 20} MiB to {target.stat().st_size >> 20} MiB")
    return sum(tensor.nbytes for tensor in tensors.values())


def _with_bfloat16(config: Any) -> Any:
    if not isinstance(config, dict):
        return config
    return {k: "bfloat16" if k in ("dtype", "torch_dtype") else _with_bfloat16(v) for k, v in config.items()}


def _read_json(path: Path) -> Any:
    return json.loads(path.read_bytes())


def _write_json(path: Path, document: Any) -> None:
    path.write_text(json.dumps(document, indent=2), encoding="utf-8")


if __name__ == "__main__":
    try:
        convert(Path(sys.argv[1]), Path(sys.argv[2]))
    except (ConversionError, SafetensorError) as error:
        sys.exit(str(error))
