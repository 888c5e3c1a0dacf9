"""Fields of other servers that would change a reply and that this one lacks, and what to use.

A field that would change nothing needs no entry: like any unknown one, it is logged and ignored.
"""

from collections.abc import Mapping
from typing import Any

# Each field, with the values beside null that leave the reply as it is.
Unsupported = Mapping[str, tuple[Any, ...]]

EVERYWHERE: Unsupported = {
    "moderation": (),
    # vLLM's and FastDeploy's
    "allowed_token_ids": (),
    "bad_words": ([],),
    "bad_words_token_ids": ([],),
    "completion_token_ids": ([],),
    "disable_chat_template": (False,),
    "enable_thinking": (),
    "guided_whitespace_pattern": (),
    "include_draft_logprobs": (False,),
    "include_reasoning": (True,),
    "length_penalty": (1,),
    "logits_processors": ([],),
    "logits_processors_args": ({},),
    "previous_input_messages": ([],),
    "prompt_embeds": (),
    "prompt_logprobs": (),
    "prompt_token_ids": (),
    "response_max_tokens": (),
    "return_prompt_text": (False,),
    "return_token_offsets": (False,),
    "return_tokens_as_token_ids": (False,),
    "structural_tag": (),
    "temp_scaled_logprobs": (False,),
    "top_p_normalized_logprobs": (False,),
    "use_beam_search": (False,),
    "watermarking": (False,),
    # llama.cpp's
    "adaptive_target": (-1,),
    "dry_multiplier": (0,),
    "dynatemp_range": (0,),
    "grammar_lazy": (False,),
    "lora": ([],),
    "mirostat": (0,),
    "n_cmpl": (1,),
    "n_predict": (-1,),
    "n_probs": (0,),
    "post_sampling_probs": (False,),
    "reasoning_budget_message": ("",),
    "top_n_sigma": (-1,),
    "typical_p": (1,),
    "xtc_probability": (0,),
}

IN_CONVERSATIONS: Unsupported = {
    "add_special_tokens": (False,),
    "chat_template": (),
    "documents": ([],),
}

_ADVICE = {
    "logit_bias": (
        "allowed_token_ids",
        "bad_words",
        "bad_words_token_ids",
        "logits_processors_args",
    ),
    "/v1/completions, whose prompt may be text or ids": (
        *("completion_token_ids", "disable_chat_template", "prompt_token_ids", "prompt_embeds"),
        *("add_special_tokens", "echo"),
    ),
    "/v1/chat/completions": (
        *("enable_thinking", "include_reasoning", "prompt_logprobs", "return_token_ids"),
        *("return_tokens_as_token_ids", "n", "n_cmpl", "tools"),
    ),
    "return_token_strs": ("with_pieces",),
    "/tokenize": ("return_prompt_text", "return_token_offsets"),
    "logprobs, which are taken before temperature and filters": (
        *("include_draft_logprobs", "temp_scaled_logprobs", "top_p_normalized_logprobs"),
        *("n_probs", "post_sampling_probs"),
    ),
    "temperature, top_k, top_p or min_p": (
        *("adaptive_target", "dynatemp_range", "mirostat", "top_n_sigma", "typical_p"),
        "xtc_probability",
    ),
    "repetition_penalty or repetition_detection": ("dry_multiplier",),
    "n, for several samples": ("use_beam_search", "length_penalty"),
    "structured_outputs": ("guided_whitespace_pattern", "logits_processors"),
    "tools": ("structural_tag", "grammar_lazy", "functions"),
    "tool_choice": ("function_call",),
    "max_tokens": ("response_max_tokens", "max_output_tokens"),
    "max_output_tokens": ("max_tokens", "max_completion_tokens"),
    "reasoning_effort": ("reasoning",),
    "reasoning.effort": ("reasoning_effort",),
    "text.format": ("response_format",),
    "truncate_prompt_tokens": ("truncation",),
    "chat_template_kwargs": ("documents",),
    "the server's flag --chat-template": ("chat_template",),
    "a model with the adapter merged into it": ("lora",),
    "input with the whole conversation, as nothing is stored": (
        *("previous_response_id", "conversation", "previous_input_messages", "prompt"),
    ),
}
INSTEAD = {field: advice for advice, fields in _ADVICE.items() for field in fields}
