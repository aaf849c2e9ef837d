"""Checks that the instance types exist and can hold the models."""

import re
from collections.abc import Callable, Iterator

from sagestream.config.instances import InstanceType, has_nvidia_gpu
from sagestream.config.manifests import weights_gib
from sagestream.config.problems import Problem, closest
from sagestream.config.settings import EndpointSettings, Settings, SimilaritySettings, VlmSettings

WHISPER_ATTENTION_HEADS = 20

# Estimates of the GPU memory that a model takes beyond its weights: a CUDA context, then activations and caches.
WHISPER_OVERHEAD_MIB = 5000
SIMILARITY_OVERHEAD_MIB, SIMILARITY_MIB_PER_PAIR = 600, 50
VLM_OVERHEAD_MIB, VLM_MIB_PER_QUESTION = 1100, 2000

Shortfall = Callable[[Settings, InstanceType], str | None]


def check_hardware(settings: Settings) -> Iterator[Problem]:
    for name in settings.instance_types:
        if not re.fullmatch(r"ml\.[a-z0-9-]+\.[a-z0-9]+", name):
            fix = 'Name the table as in [instance_types."ml.g7e.2xlarge"].'
            yield Problem("instance_types", name, "This is not the name of a SageMaker instance type.", fix)
    yield from _instance_types(settings, "voice", settings.voice, _voice_shortfall)
    yield from _instance_types(settings, "triton", settings.triton, _triton_shortfall)
    yield from _replicas(settings)


def _instance_types(
    settings: Settings, section: str, endpoint: EndpointSettings, lacks: Shortfall
) -> Iterator[Problem]:
    known = settings.known_instance_types
    first = known.get(endpoint.instance_type)
    for index, name in enumerate(endpoint.all_instance_types):
        key = f"{section}.fallback_instance_types" if index else f"{section}.instance_type"
        instance = known.get(name)
        if instance is None:
            yield _unknown_type(key, name, settings, lacks)
        elif instance.gpus == 0:
            yield Problem(key, name, "It has no GPU.", _cheapest_fix(settings, lacks))
        elif cause := lacks(settings, instance):
            fix = _cheapest_fix(settings, lacks)
            if section == "triton" and settings.triton.vlm.enabled:
                fix += " Or switch the VLM off, with triton.vlm.enabled=false."
            yield Problem(key, name, cause, fix, (f"{section}.vlm.enabled",))
        elif name in endpoint.all_instance_types[:index]:
            yield Problem(key, name, "This type is named twice.", "Name each type once.")
        elif first and first.gpus and instance.gpus != first.gpus:
            cause = (
                f"It has {_gpus(instance.gpus)} and {endpoint.instance_type} has {first.gpus}; one size must fit both."
            )
            fix = f"Use a type with {_gpus(first.gpus)}, or remove the fallbacks (-c {key}=)."
            yield Problem(key, name, cause, fix, (f"{section}.instance_type",))


def _unknown_type(key: str, name: str, settings: Settings, lacks: Shortfall) -> Problem:
    known = settings.known_instance_types
    tidy = "ml." + re.sub(r"^ml[._-]", "", name.lower())
    if tidy in known:
        return Problem(
            key, name, 'SageMaker\'s instance types are in lower case and begin with "ml.".', f"Write {tidy}."
        )
    if re.fullmatch(r"ml\.[a-z]+\d[a-z0-9-]*\.\w+", tidy) and not has_nvidia_gpu(tidy):
        return Problem(key, name, "It has no NVIDIA GPU.", _cheapest_fix(settings, lacks))
    guess = closest(tidy, known)
    describe = f'If it is a new type, give its gpus and gpu_memory_mib under [instance_types."{tidy}"].'
    fix = f"Did you mean {guess}? {describe}" if guess else describe
    return Problem(key, name, "sagestream does not know this type.", fix, (f"instance_types.{name}",))


def _cheapest_fix(settings: Settings, lacks: Shortfall) -> str:
    fitting = [
        (instance.usd_per_hour or float("inf"), instance.gpus, name)
        for name, instance in settings.known_instance_types.items()
        if instance.gpus and not lacks(settings, instance)
    ]
    return f"Use a type that fits, such as {min(fitting)[2]}." if fitting else "Use smaller batches or fewer copies."


def _voice_shortfall(settings: Settings, instance: InstanceType) -> str | None:
    needed = round(weights_gib(settings.voice) * 1024) + WHISPER_OVERHEAD_MIB
    if instance.gpu_memory_mib < needed:
        return _too_little(instance, needed)
    if not instance.bfloat16:
        return "Its GPU is older than Ampere, and the speech server is set up for Ampere or newer."
    return None


def _triton_shortfall(settings: Settings, instance: InstanceType) -> str | None:
    similarity, vlm = settings.triton.similarity, settings.triton.vlm
    needed = _needed_mib(similarity, SIMILARITY_OVERHEAD_MIB, SIMILARITY_MIB_PER_PAIR)
    needed += _needed_mib(vlm, VLM_OVERHEAD_MIB, VLM_MIB_PER_QUESTION)
    if instance.gpu_memory_mib < needed:
        return _too_little(instance, needed)
    if vlm.enabled and not instance.bfloat16:
        return "Its GPU is older than Ampere, and the VLM computes in bfloat16."
    if vlm.enabled and instance.memory_gib and instance.memory_gib < weights_gib(vlm):
        return f"It has {instance.memory_gib} GiB of host memory, too little to load {weights_gib(vlm)} GiB of weights."
    return None


def _needed_mib(model: SimilaritySettings | VlmSettings, overhead_mib: int, mib_per_request: int) -> int:
    if not model.enabled:
        return 0
    estimate = round(weights_gib(model) * 1024) + overhead_mib + mib_per_request * model.max_batch_size
    return (model.gpu_memory_mib or estimate) * model.instances_per_gpu


def _too_little(instance: InstanceType, needed_mib: int) -> str:
    return f"It has too little GPU memory: {instance.gpu_memory_mib:,} MiB a GPU, for an estimated {needed_mib:,} MiB."


def _replicas(settings: Settings) -> Iterator[Problem]:
    voice = settings.voice
    instance = settings.known_instance_types.get(voice.instance_type)
    if not instance or not instance.gpus:
        return
    width, replicas = voice.tensor_parallel_size, voice.data_parallel_size
    has = f"{voice.instance_type} has {_gpus(instance.gpus)}"
    if instance.gpus % width or WHISPER_ATTENTION_HEADS % width:
        cause = f"{has} and Whisper has {WHISPER_ATTENTION_HEADS} attention heads; the size must divide both."
        yield Problem("voice.tensor_parallel_size", width, cause, "Use 1.", ("voice.instance_type",))
    elif replicas and replicas * width != instance.gpus:
        cause = f"These replicas take {_gpus(replicas * width)}, and {has}."
        fix = f"Use {instance.gpus // width}, or remove it."
        other_keys = ("voice.instance_type", "voice.tensor_parallel_size")
        yield Problem("voice.data_parallel_size", replicas, cause, fix, other_keys)


def _gpus(count: int) -> str:
    return "1 GPU" if count == 1 else f"{count} GPUs"
