"""The inference engine of one loaded model: continuous batching over a KV cache, for any backend.

Start at `core.EngineCore.step`, which schedules a batch, executes it, and updates each request from its logits.

    core                the step loop of a model that generates
    pooling             the step loop of a model that embeds or reranks
    request             one request, with a `completion` for each of its choices
    prompt, truncation  a tokenized prompt, and how it is cut to the context length
    sequence            the unit of scheduling: the tokens that are known, and how many of them are computed
    config              the limits within which the scheduler works
    sched/              which sequences run in a step, and how many tokens each computes
    kv_cache/           prefix matching, slots, eviction, and offloading to RAM and disk
    multimodal          the encoding of a prompt's images
    spec_decode/        draft tokens for speculative decoding
    model_runner        the execution of a scheduled step, through a backend's `ModelExecutor`
    sampling/           from logits to a token
    structured_output/  grammars and schemas that constrain the sampler
    output/             from tokens to text, reasoning and tool calls
    tokens              token arrays, and how they represent images
"""
