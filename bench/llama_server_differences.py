"""Which of llama-server's own tests run against Corral, why the others do not, and why some of them fail."""

SUITES = (
    *("basic", "chat_completion", "compat_anthropic", "compat_gcp", "compat_oai_responses", "completion"),
    *("ctx_shift", "embedding", "ignore_eos", "infill", "lora", "metrics", "rerank", "security", "sleep"),
    *("slot_save", "speculative", "template", "tokenize", "tool_call", "vision_api"),
)
"""The files that run. Apart from those in `LEFT_OUT`, their tests talk only to the server under test."""

NOT_RUN = {
    "compat_oai_speech": "It needs a GGUF model that speaks. Corral speaks only through an external backend.",
    "compat_oai_transcription": "It needs a GGUF model that hears. Corral hears only through an external backend.",
    "kv_keep_only_active": "Each test reads llama-server's log.",
    "mcp_servers": "Corral starts no MCP servers, and has no /tools.",
    "proxy": "Corral has no /cors-proxy. The tests also aim it at other hosts.",
    "realtime": "Corral has no /v1/realtime.",
    "router": "It drives the router's /models/load, /models/unload and presets, which Corral lacks, and downloads.",
    "spec_methods": "It is marked slow and heavy, and needs a GPU and trained models of 4 to 27 billion parameters.",
    "stream": "Corral has no /v1/stream to resume a reply from: a reply ends when its client leaves.",
    "systemone": "Corral has no /v1/systemone, and runs no decision models.",
    "tools_builtin": "Corral runs no tools on the server, and has no /tools.",
}
"""Each other file, with the reason. These are never loaded."""

LEFT_OUT = {
    "test_anthropic_vision_base64_with_multimodal_model": "It downloads an image.",
    "test_server_multiple_addresses": "It listens on further addresses.",
    "test_pinned_request_on_busy_slot": "It generates for minutes, to test the addressing of slots.",
    "test_vision_image_url_private_address": "It downloads an image. With --fetch-images, Corral takes any address.",
    "test_cors_origins_localhost_allows_same_origin": "It listens on every address, and probes the local network.",
    "test_tools_refuse_unauthenticated_network_bind": "It listens on every address. Corral has no /tools.",
    "test_tools_drive_by_exec_is_blocked": "It has the server run a shell. Corral has no /tools.",
    "test_cors_origins_defaults_to_localhost": "It turns on /tools and /cors-proxy, which Corral lacks.",
    "test_cors_proxy_only_forwards_explicit_proxy_headers": "Corral has no /cors-proxy.",
    "test_slot_save_restore": "Corral has no /slots.",
    "test_slot_restore": "Corral has no /slots.",
    "test_slot_erase": "Corral has no /slots.",
    "test_local_media_file": "A request to Corral can never name a file on the server.",
}
"""The tests of `SUITES` that are not run, by the start of their names, each with the reason."""

DIFFERENCES: dict[str, tuple[str, ...]] = {
    "Embeddings take no token ids, which OpenAI's clients make with another tokenizer.": (
        "test_embedding_mixed_input*",
    ),
    "An input gets one pooled vector, and never one for each token.": ("test_embedding_pooling_none*",),
    "Too long an input is refused in OpenAI's words, which its clients look for.": (
        "test_embedding_error_prompt_too_long",
        "test_context_size_exceeded*",
    ),
    "The test reads llama-server's log.": ("test_rerank_skips_prompt_cache*",),
    "/models lists every name that a request may use, without aliases, tags, capabilities or events.": (
        "test_server_model*",
        "test_*models_supports_multimodal_capability",
        "test_server_sleep",
    ),
    "Clients cannot address slots.": ("test_server_slots", "test_cancel_request", "test_metrics_slots_idle*"),
    "A template gets the nearest effort that it takes, so it refuses none.": (
        "test_reasoning_effort_rejected_by_template",
    ),
    "A stream's chunk may have empty content, as OpenAI's may, or several tokens.": (
        "test_n_probs_stream",
        "test_completion_without_tool_call_fast*STREAMED*",
        "test_chat_completion_with_timings_per_token",
        "test_logprobs_stream",
    ),
    "Deferred tools are offered at once, so that the prompt's start never changes.": (
        "test_deferred_tool_reference",
    ),
    "A reply has no __verbose. /apply-template shows the prompt.": (
        "test_chat_template_assistant_prefill*",
        "test_chat_template_continue_final_message_vllm_compat",
        "test_verbose_debug",
    ),
    "Of llama.cpp's built-in templates, there is only chatml.": (
        "test_apply_chat_template",
        "test_chat_template_continue_final_message_mutual_exclusion",
    ),
    "A history may end in two messages of the assistant.": ("test_invalid_chat_completion_req?messages7?",),
    "There is no return_progress or post_sampling_probs.": (
        "test_return_progress*",
        "test_metrics_timings_on_prompt_progress",
        "test_responses_stream_with_llama_telemetry",
        "test_n_probs_post_*",
    ),
    "A seed draws other tokens than llama-server's, and Corral's kernels round otherwise, so the words differ.": (
        "test_multi_requests_parallel*",
        "test_completion_parallel_slots*",
    ),
    "ignore_eos is reported by its name, and not as a logit_bias.": ("test_ignore_eos_populates_logit_bias",),
    "A constraint decides where its reply ends, so ignore_eos is no error beside it.": (
        "test_ignore_eos_with_grammar_rejected*",
    ),
    "A new image for a text model is a 400. Clients would repeat a request that gets a 500.": (
        "test_anthropic_tool_result_with_image",
        "test_anthropic_vision_format_accepted",
    ),
    "An empty list of messages is refused.": ("test_anthropic_empty_messages",),
    "Reasoning is off by default in Anthropic's API and on in OpenAI's, so their prompts differ.": (
        "test_anthropic_tool_reference",
    ),
    "Images cannot be embedded.": ("test_vision_embeddings*",),
    "There is no /predict for Google's Vertex AI.": ("test_gcp_predict*",),
    "/metrics is always on, and has Corral's own names, with a label for each model.": (
        "test_metrics_disabled",
        "test_metrics_prometheus_format",
        "test_metrics_prompt_processed_and_cached",
        "test_metrics_predicted_total_matches_requests",
        "test_metrics_embedding_prompt_is_counted",
        "test_server_sleep_read_only_endpoints",
        "test_server_sleep_metrics_buckets",
    ),
    "The test expects llama-server's very CORS headers. Corral's have small letters, and allow no cookies.": (
        "test_cors_options*",
    ),
    "A page's body must say that it is JSON, since a form can post plain text. Pages on localhost may call.": (
        "test_cors_origins_localhost_blocks_simple_requests*",
        "test_cors_origins_explicit_list*",
        "test_cors_origins_wildcard_keeps_allowing_all",
    ),
    "The prefix cache keeps a prompt under each adapter's scale, so going back to a scale reuses it.": (
        "test_lora_global_change_clears_slot_cache",
    ),
    "Drafts are made only while they save time, which the stand-in, as its own draft model, seldom does.": (
        "test_with_and_without_draft",
        "test_synth_*",
        "test_draft_*",
    ),
    "A reply ends when the context is full, also with context_shift.": ("test_with_ctx_shift",),
}
"""Each reason for a difference, with the patterns of the tests that it explains."""
