"""The process that takes requests. It reads the tokenizer, and none of the weights."""

import contextlib
import time
from collections.abc import Iterator

from forerun.config import EngineConfig
from forerun.engine.request import InputProcessor
from forerun.errors import ForerunError
from forerun.models.loader import build_model, open_checkpoint
from forerun.replicas import identity
from forerun.replicas.deployment import Deployment, deployed
from forerun.replicas.registry import Registry, Report
from forerun.replicas.relay import Relay
from forerun.sampling.grammar import Grammars
from forerun.text import Tokenizer

_MAX_FIRST_POLLS = 3


@contextlib.contextmanager
def open_frontend(
    config: EngineConfig,
    replicas: int,
    address: str | None,
    max_queued: int,
    chat_template: str | None = None,
    gap_seconds: float = 0.0,
) -> Iterator[tuple[Relay, InputProcessor]]:
    checkpoint = open_checkpoint(config.model, config.revision, config.lora)
    build_model(checkpoint)  # which refuses an unknown family before Ray has to start
    tokenizer = Tokenizer(checkpoint.files, chat_template, config.special_tokens_in_messages)
    with deployed(config, replicas, address, gap_seconds) as deployment:
        reports = _first_reports(deployment)
        with contextlib.closing(Registry(reports, deployment.reports)) as registry:
            if registry.identity[identity.TOKENIZER] != identity.digest_of_tokenizer(tokenizer):
                raise ForerunError(f"the replicas' {config.model} has another tokenizer than ours")
            terms = registry.terms
            grammars = Grammars(tokenizer, terms.vocab_size, terms.end_of_turn_ids)
            capacity = replicas * config.max_num_seqs + max_queued
            yield (
                Relay(registry, deployment.call, capacity),
                InputProcessor(tokenizer, *terms, grammars),
            )


def _first_reports(deployment: Deployment) -> list[Report]:
    for _ in range(_MAX_FIRST_POLLS):
        with contextlib.suppress(Exception):  # as in `Registry.poll`
            if reports := deployment.reports():
                return reports
        time.sleep(1)
    raise ForerunError("the replicas started, but none of them answers")
