"""Puts an engine together from its options."""

import logging
import weakref

from forerun.backends import Backend, open_backend
from forerun.backends.cpu.limits import trim
from forerun.backends.opening import has_nvidia_gpu
from forerun.config import EngineConfig
from forerun.engine.engine import Engine
from forerun.engine.request import InputProcessor
from forerun.engine.scheduler import Scheduler
from forerun.errors import DeviceError
from forerun.models.disk.cache import DiskCache
from forerun.models.disk.folder import Folder
from forerun.models.disk.key import key_of
from forerun.models.heads.assistant import is_assistant
from forerun.models.heads.blocks.config import block_method
from forerun.models.heads.eagle3 import is_eagle3
from forerun.models.heads.head import Head
from forerun.models.loader import build_model, open_checkpoint
from forerun.models.overrides import overridden
from forerun.models.passes import pass_limits
from forerun.models.runner import Runner
from forerun.models.weights import Progress
from forerun.sampling.grammar import Grammars
from forerun.speculation.loading import find_drafter, load_speculator
from forerun.text import Tokenizer

_log = logging.getLogger("forerun")


def load_engine(
    config: EngineConfig,
    on_load: Progress | None = None,
    chat_template: str | None = None,
    runner_type: type[Runner] = Runner,
) -> tuple[Engine, InputProcessor]:
    """Whatever can be refused cheaply is refused before the weights are read."""
    backend = _open_backend(config)
    folder = None
    if config.prefix_cache_dir and runner_type is Runner:  # training must see every token
        _require_persistence(hasattr(backend, "arithmetic"), config)
        folder = Folder(config.prefix_cache_dir, int(config.prefix_cache_gb * 1e9))
    checkpoint = open_checkpoint(config.model, config.revision, config.lora)
    checkpoint.config = overridden(checkpoint.config, config.hf_overrides or {})
    checkpoint.require(
        not is_assistant(checkpoint), "this is an assistant; give it as the drafter of its model"
    )
    has_one_layer = checkpoint.config.get("num_hidden_layers", 1) == 1
    checkpoint.require(
        not (block_method(checkpoint) or (is_eagle3(checkpoint) and has_one_layer)),
        "this is a draft head; give it as the drafter of its model",
    )
    model = build_model(checkpoint)
    tokenizer = Tokenizer(checkpoint.files, chat_template, config.special_tokens_in_messages)
    end_of_turn_ids = checkpoint.end_of_turn_ids(tokenizer.eos_id)
    found = find_drafter(config.speculative_config, checkpoint, model, tokenizer)
    head = found if isinstance(found, Head) else None
    trim()  # or what the vocabulary freed would add to the weights' peak
    runner = runner_type(
        checkpoint, model, backend, config, on_load, head, isinstance(found, tuple)
    )

    scheduler = Scheduler(runner.kv, config.max_num_seqs, config.max_num_batched_tokens)
    speculator = load_speculator(found, runner, config, on_load)
    if hasattr(backend, "warm_up"):
        limits = pass_limits(config, runner.max_len)
        backend.warm_up(limits, on_load or (lambda done, total: None))
        scheduler.max_outputs = limits.outputs
    processor = InputProcessor(
        tokenizer,
        checkpoint.generation_config,
        end_of_turn_ids,
        model.vocab_size,
        runner.max_len,
        runner.kv.capacity,
        Grammars(tokenizer, model.vocab_size, end_of_turn_ids),
        sorted({size for drafter in speculator.drafters for size in drafter.ngram_sizes}),
    )
    disk = _open_disk(runner, folder, config) if folder else None
    engine = Engine(runner, tokenizer, scheduler, speculator)
    if disk:
        weakref.finalize(engine, disk.close)  # which also runs at exit
    del checkpoint, found, head  # so that what only they hold is given back too
    trim()
    return engine, processor


def _open_backend(config: EngineConfig) -> Backend:
    backend = open_backend(config.device, config.threads)
    if config.device == "auto" and has_nvidia_gpu():
        _log.warning(
            "running on the CPU, and not on this machine's NVIDIA GPU; device cuda uses it"
        )
    if config.gpu_memory_utilization is None:
        return backend
    if hasattr(backend, "limit_memory"):
        backend.limit_memory(config.gpu_memory_utilization)
    else:
        _log.warning(
            "gpu_memory_utilization is ignored on this device: the KV cache grows as it is needed, "
            "up to kv_cache_tokens"
        )
    return backend


def _open_disk(runner: Runner, folder: Folder, config: EngineConfig) -> DiskCache | None:
    _require_persistence(runner.kv.is_persistent, config)
    key = key_of(runner, folder)
    return runner.kv.use_disk(folder, key) if key else None


def _require_persistence(has_it: bool, config: EngineConfig) -> None:
    if not has_it:
        raise DeviceError(
            f"prefix_cache_dir cannot be used on {config.device}, whose backend is no "
            "PersistentBackend; leave the option out"
        )
