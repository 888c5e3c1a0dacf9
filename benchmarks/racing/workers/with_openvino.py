"""OpenVINO GenAI. The race turns its telemetry off, in the environment."""

from typing import Any

import numpy as np
import openvino
import openvino_genai as genai

from protocol import Generate, Ids, Stopwatch, serve


class Streamer(genai.StreamerBase):
    def __init__(self, watch: Stopwatch) -> None:
        super().__init__()
        self.watch = watch

    def write(self, token: int | Ids) -> genai.StreamingStatus:
        self.watch.tokens_came(len(token) if isinstance(token, list) else 1)
        return genai.StreamingStatus.RUNNING

    def end(self) -> None:
        pass


def load(
    model: str,
    properties: dict[str, Any],
    generation: dict[str, Any],
    draft: str | None = None,
    lookup: bool = False,
) -> Generate:
    scheduler = genai.SchedulerConfig()
    scheduler.enable_prefix_caching = False
    scheduler.max_num_batched_tokens = 512
    drafting: dict[str, Any] = {"prompt_lookup": True} if lookup else {}
    if draft:
        drafting["draft_model"] = genai.draft_model(draft, "CPU", **properties)
    pipeline = genai.ContinuousBatchingPipeline(model, scheduler, "CPU", properties | drafting)

    def generate(prompts: list[Ids], tokens: int, endless: bool, watch: Stopwatch) -> list[Ids]:
        config = pipeline.get_config()
        config.update_generation_config(
            do_sample=False, max_new_tokens=tokens, ignore_eos=endless, **generation
        )
        inputs = [openvino.Tensor(np.array([ids], np.int64)) for ids in prompts]
        streamer = Streamer(watch) if len(prompts) == 1 else None
        results = pipeline.generate(inputs, [config] * len(prompts), streamer)
        return [list(result.m_generation_ids[0]) for result in results]

    return generate


serve(load)
