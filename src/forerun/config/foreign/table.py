"""The one table of other engines' options.

A row has names and their rule. `NAME=` takes a value and `NAME=...` several. A bare name is a
switch, which also answers to `--no-NAME`, and to `--disable-X` if it is `--enable-X`. Python's
keywords are the same names with underscores.
"""

from forerun.config.foreign import values
from forerun.config.foreign.rules import (
    AS_IT_IS,
    Notice,
    Refusal,
    Rule,
    Substitute,
    by_value,
    count,
    file_text,
    ignored,
    literal,
    mapping,
    positive,
    refused,
    sets,
    truth,
    unless,
)

Rows = list[tuple[str, Rule]]

_ALREADY = ignored(AS_IT_IS.reason)
_KERNELS = ignored("Forerun chooses its own kernels")
_SCHEDULING = ignored("Forerun schedules in its own way, within --max-num-seqs")
_MEMORY = ignored("the KV cache grows as it is needed, up to --kv-cache-tokens")
_PLACEMENT = ignored("the whole model runs on one device, which --device chooses")
_LOADING = ignored("Forerun reads weights in its own way")
_PROCESSES = ignored("an engine is one process on one device")
_LOGGING = ignored("the log has a line for each request, and /metrics is always on")
_HTTP = ignored("the HTTP server has its own limits and settings")
_MEDIA = ignored("only text is supported")
_ADAPTER_LIMITS = ignored("one adapter is merged into the weights, and needs no limits")
_DRAFTING = ignored("drafts are planned from measured costs, and never change a reply")
_PARSERS = ignored("tool calls and thoughts are always parsed, as the chat template writes them")
_NO_CODE = ignored("a checkpoint's code is never run")

_ONE_DEVICE = "a model runs on one device; use --quantization to fit it, and --replicas for more"
_NO_CLUSTER = "engines do not share a model or a cache; use --replicas and --ray-address"
_NO_ADAPTERS = "one adapter is merged for all requests; give it as --lora"
_NO_PLUGINS = "plug-ins of this kind are not supported; leave it out"
_NO_SAMPLER = "this sampler is not supported; use --top-p, --top-k, --min-p or a penalty"
_ONLY_TEXT = "only text is supported; leave it out"
_ONLY_GENERATING = "Forerun only generates text; use another server for this"
_PROXY = "use a reverse proxy in front of --host and --port"
_ABSENT = "Forerun has no such feature; leave it out"

_ROPE = "hf_overrides.rope_scaling"

_INT8_CACHE = Substitute(
    {"kv_cache_dtype": "int8"}, "keys and values are both cached in int8, with a scale for each"
)
_DEVICE = by_value({"none": {"device": "cpu"}, "cuda0": {"device": "cuda"}}, sets("device"))

TABLE: dict[str, Rows] = {}

# Forerun's own options, with values as the others write them.
TABLE["own"] = [
    ("--max-model-len=", sets("max_model_len", unless("auto", -1))),
    ("--max-num-batched-tokens=", sets("max_num_batched_tokens", count)),
    ("--quantization= -q=", values.quantization),
    ("--speculative-config=", sets("speculative_config")),
    ("--hf-overrides=", sets("hf_overrides")),
    ("--threads=", sets("threads", unless(-1, read=literal))),
    ("--device=", _DEVICE),
    (
        "--kv-cache-dtype=",
        by_value(
            {name: {"kv_cache_dtype": name} for name in ("auto", "float16", "float32", "int8")}
            | dict.fromkeys(
                (
                    "q8_0",
                    "fp8",
                    "fp8_e4m3",
                    "fp8_e5m2",
                    "int8_per_token_head",
                    "fp8_per_token_head",
                ),
                _INT8_CACHE,
            ),
            refused("use auto, float16, float32 or int8"),
        ),
    ),
]

TABLE["serve"] = [
    ("--served-model-name=...", sets("served_model_name")),
    ("--alias= -a=", sets("served_model_name", lambda names: names.split(","))),
    ("--api-key=...", values.one_key),
    ("--api-key-file=", values.key_file),
    ("--cors-origins=", sets("allowed_origins")),
    ("--draft=", values.draft),
    ("--lora-modules=...", values.named_adapter),
]

TABLE["vLLM and FastDeploy"] = [
    ("--served-model-name=...", ignored("only a server needs a name")),
    ("-sc=", sets("speculative_config", mapping)),
    ("--model=", sets("model")),
    ("--tokenizer=", sets("tokenizer", str)),
    ("--seed=", sets("seed", unless(-1, read=literal))),
    ("--chat-template=", sets("chat_template")),
    ("--default-chat-template-kwargs=", sets("chat_template_kwargs", mapping)),
    ("--override-generation-config=", values.generation_overrides),
    (
        "--generation-config=",
        by_value(
            {"auto": AS_IT_IS, "vllm": {"neutral_sampling": True}},
            refused("use auto or vllm, and --override-generation-config"),
        ),
    ),
    ("--rope-scaling=", values.rope_scaling),
    ("--rope-theta=", sets("hf_overrides.rope_theta", positive)),
    ("--spec-method=", sets("speculative_config.method")),
    ("--spec-model= --speculative-model=", sets("speculative_config.model")),
    ("--spec-tokens= --num-speculative-tokens=", values.draft_length),
    ("--ngram-prompt-lookup-max=", sets("speculative_config.max_ngram_size", literal)),
    ("--ngram-prompt-lookup-min=", sets("speculative_config.min_ngram_size", literal)),
    ("--data-parallel-size= -dp=", by_value({1: AS_IT_IS}, sets("replicas"))),
    ("--max-num-queued-reqs=", sets("max_queued_requests", count)),
    ("--download-dir=", sets("HF_HUB_CACHE")),
    ("--hf-token=", by_value({True: AS_IT_IS}, sets("HF_TOKEN"))),
    (
        "--dtype= --lm-head-fp32",
        ignored("weights keep their precision, unless --quantization is set"),
    ),
    ("--trust-remote-code --code-revision=", _NO_CODE),
    (
        "--enable-auto-tool-choice --tool-call-parser= --reasoning-parser= --enable-reasoning",
        _PARSERS,
    ),
    (
        """--enable-chunked-prefill --enable-logprob --enable-output-caching
        --enable-prompt-tokens-details --enable-prompt-token-ids --enable-request-id-headers
        --enable-tokenizer-info-endpoint --exclude-tools-when-tool-choice-none
        --language-model-only --disable-fastapi-docs""",
        by_value({True: AS_IT_IS}, ignored("it cannot be turned off")),
    ),
    ("--max-logprobs=", ignored("the limit on logprobs is fixed")),
    (
        "--chat-template-content-format= --cohere-is-reasoning-model --cohere-format=",
        ignored("a template always gets a message's content as text"),
    ),
    (
        """--guided-decoding-backend= --guided-decoding-disable-any-whitespace=
        --structured-outputs-config= --tool-strict-level=""",
        ignored("structured outputs are always available, through llguidance"),
    ),
    (
        """--enforce-eager --compilation-config= -cc= --optimization-level= -O= --performance-mode=
        --attention-backend= --attention-config= -ac= --kernel-config= --moe-backend=
        --linear-backend= --mamba-backend= --mamba-ssu-algorithm= --mamba-prefill-backend=
        --gdn-prefill-backend= --kda-prefill-backend= --kda-decode-backend= --ir-op-priority=
        --sparse-indexer-topk-backend= --enable-flashinfer-autotune --monokernel
        --cudagraph-capture-sizes=... --max-cudagraph-capture-size= --max-seq-len-to-capture=
        --use-fp64-gumbel --model-impl= --additional-config= --engram-config=
        --enable-flash-late-interaction --disable-cascade-attn --use-cudagraph --use-warmup=
        --graph-optimization-config= --plas-attention-config= --enable-chunked-moe
        --chunked-moe-size= --allow-deprecated-quantization""",
        _KERNELS,
    ),
    (
        """--device-memory-utilization= --kv-cache-memory-bytes=
        --kv-cache-memory= --num-gpu-blocks-override= --block-size= --swap-space=
        --enable-extensible-kv-cache --prefix-caching-hash-algo= --prefix-match-unit=
        --prefix-cache-retention-interval= --kv-cache-dtype-skip-layers=...
        --kv-sharing-fast-prefill --swa-bounded-replay --mamba-cache-dtype= --mamba-cache-mode=
        --mamba-ssm-cache-dtype= --mamba-block-size= --enable-mamba-shared-prefix-checkpoint
        --enable-mamba-cache-stochastic-rounding --mamba-cache-philox-rounds= --use-replayssm
        --replayssm-buffer-len= --kv-offloading-size= --kv-offloading-backend=
        --disable-hybrid-kv-cache-manager --enable-cumem-allocator --watermark= --kv-cache-ratio=
        --prealloc-dec-block-slot-num-threshold= --static-decode-blocks= --write-policy=""",
        _MEMORY,
    ),
    (
        """--cpu-offload-gb= --cpu-offload-params=... --offload-backend= --offload-group-size=
        --offload-num-in-group= --offload-prefetch-step= --offload-params=... --device-ids=
        --numa-bind --numa-bind-nodes=... --numa-bind-cpus=...""",
        _PLACEMENT,
    ),
    (
        """--max-num-scheduled-tokens= --max-num-active-seqs= --max-num-inflight-kv-loads=
        --max-async-kv-loads-per-step= --max-num-queued-tokens= --long-prefill-token-threshold=
        --long-prefill-token-threshold-adaptive --max-num-partial-prefills=
        --max-long-partial-prefills= --scheduler-reserve-full-isl --prefill-schedule-interval=
        --enable-prefill-hold --prefill-hold-ttft-weight= --prefill-hold-max-wait=
        --cache-aware-admission-window= --cache-aware-admission-threshold= --async-scheduling
        --async-scheduling-depth= --stream-interval= --num-scheduler-steps=
        --enable-overlap-schedule --scheduler-max-size= --scheduler-ttl=""",
        _SCHEDULING,
    ),
    (
        """--safetensors-load-strategy= --safetensors-prefetch-num-threads=
        --safetensors-prefetch-block-size= --shuffle-safetensors-files --ignore-patterns=...
        --model-loader-extra-config= --use-tqdm-on-load --release-weight-page-cache
        --pt-load-map-location= --max-parallel-loading-workers= --checkpoint-prepare-on-startup
        --load-strategy= --tokenizer-mode= --config-format=""",
        _LOADING,
    ),
    (
        """--distributed-executor-backend= --master-addr= --master-port=
        --distributed-timeout-seconds= --cpu-distributed-timeout-seconds= --dcp-comm-backend=
        --dcp-q-replicate --dcp-kv-cache-interleave-size= --cp-kv-cache-interleave-size=
        --data-parallel-size-local= -dpl= --data-parallel-address= -dpa= --data-parallel-rpc-port=
        -dpp= --data-parallel-backend= -dpb= --data-parallel-coordinator-startup-timeout-seconds=
        --data-parallel-supervisor-port= --dp-supervisor-probe-interval-s= --dp-sync-interval=
        --dp-supervisor-probe-timeout-s= --dp-supervisor-probe-failure-threshold=
        --enable-expert-parallel -ep --enable-hc-sp --enable-batch-sharded-sampling
        --enable-ep-weight-filter --all2all-backend= --all2all-timeout-seconds= --enable-dbo
        --dbo-decode-token-threshold= --dbo-prefill-token-threshold= --dbo-schedule=
        --enable-shm-tensor-arena --elastic-ep-max-dp-size= --enable-eplb --eplb-config=
        --expert-placement-strategy= --disable-nccl-for-dp-synchronization
        --enable-nccl-comm-suspend --disable-custom-all-reduce --pp-microbatch-min-tokens=
        --enable-fault-tolerance --fault-tolerance-config= --watchdog-config=
        --api-server-count= -asc= --renderer-num-workers= --fail-on-environ-validation
        --headless-client-handshake-address= --workers= --engine-worker-queue-port=
        --cache-queue-port= --pd-comm-port= --rdma-comm-ports= --cache-transfer-protocol=
        --enable-flashinfer-allreduce-fusion --use-internode-ll-two-stage
        --disable-sequence-parallel-moe --shutdown-comm-group-if-worker-idle
        --scheduler-host= --scheduler-port= --scheduler-db= --scheduler-password=
        --scheduler-topic= --scheduler-min-load-score= --scheduler-load-shards-num=
        --scheduler-sync-period= --scheduler-expire-period= --scheduler-reader-parallel=
        --scheduler-release-load-expire-period= --scheduler-writer-parallel=
        --scheduler-reader-batch-size= --scheduler-writer-batch-size=""",
        _PROCESSES,
    ),
    (
        """--logging-config= --log-level= --uvicorn-log-level= --disable-log-stats
        --enable-log-requests --enable-log-outputs --enable-log-deltas --max-log-len=
        --log-error-stack --aggregate-engine-logging --disable-uvicorn-access-log
        --disable-access-log-for-endpoints= --show-hidden-metrics-for-version=
        --per-request-spec-decode-metrics= --kv-cache-metrics --kv-cache-metrics-sample=
        --custom-histogram-buckets= --cudagraph-metrics --enable-mfu-metrics
        --enable-logging-iteration-details --jit-monitor-mode= --jit-monitor-verbose
        --enable-per-request-metrics --enable-server-load-tracking""",
        _LOGGING,
    ),
    ("--metrics-port=", ignored("/metrics is served on --port")),
    (
        """--allow-credentials --allowed-methods= --allowed-headers= --enable-offline-docs
        --h11-max-incomplete-event-size= --h11-max-header-count= --sse-keep-alive-interval=
        --shutdown-timeout= --endpoint-plugin-stop-timeout= --fingerprint-mode=
        --fingerprint-value= --max-tokenize-tokens= --max-waiting-time= --max-concurrency=
        --timeout= --timeout-graceful-shutdown=""",
        _HTTP,
    ),
    (
        """--limit-mm-per-prompt= --allowed-local-media-path= --allowed-media-domains=...
        --media-io-kwargs= --mm-processor-kwargs= --mm-processor-cache-gb=
        --mm-processor-cache-type= --mm-processor-device= --mm-hasher-algorithm=
        --mm-shm-cache-max-object-size-mb= --mm-shm-cache-buffer-name= --mm-encoder-tp-mode=
        --mm-encoder-attn-backend= --mm-encoder-attn-dtype= --mm-encoder-fp8-scale-path=
        --mm-encoder-fp8-scale-save-path= --mm-encoder-fp8-scale-save-margin=
        --mm-encoder-fp8-scale-save-every-wrap --interleave-mm-strings --skip-mm-profiling
        --video-pruning-rate= --video-pruning-method= --mm-tensor-ipc= --mm-ipc-gpu-memory-gb=
        --mm-device-do-normalize --mm-tensor-refs-config= --trust-request-mm-kwargs
        --disable-chunked-mm-input --encoder-cache-size= --ec-manager-config=
        --max-encoder-cache= --max-processor-cache=""",
        _MEDIA,
    ),
    (
        """--max-loras= --max-lora-rank= --max-expert-lora-rank= --lora-split-k-reduction=
        --lora-dtype= --enable-tower-connector-lora --max-cpu-loras= --fully-sharded-loras
        --lora-target-modules=... --enable-lora-embedding-modules --specialize-active-lora
        --enable-mixed-moe-lora-format --enable-moe-shared-loras --max-lora-cls-labels=""",
        _ADAPTER_LIMITS,
    ),
    (
        """--tensor-parallel-size= --tensor-parallel= -tp= --pipeline-parallel-size= -pp=
        --decode-context-parallel-size= -dcp= --prefill-context-parallel-size= -pcp= --nnodes=""",
        refused(_ONE_DEVICE, 1),
    ),
    (
        """--node-rank= --data-parallel-rank= -dpn= --data-parallel-start-rank= -dpr=
        --local-data-parallel-id=""",
        refused(_NO_CLUSTER, 0),
    ),
    (
        """--headless --data-parallel-hybrid-lb -dph --data-parallel-external-lb -dpe
        --data-parallel-multi-port-external-lb -dpm --enable-elastic-ep --enable-scale-out
        --kv-transfer-config= --kv-events-config= --ec-transfer-config= --ec-events-config=
        --model-share-config= --ips= --router=""",
        refused(_NO_CLUSTER),
    ),
    ("--splitwise-role=", refused(_NO_CLUSTER, "mixed")),
    ("--scheduler-name=", refused(_NO_CLUSTER, "local")),
    ("--kvcache-storage-backend=", refused("use --prefix-cache-dir")),
    ("--enable-lora", by_value({True: {"needs_lora": True}}, refused(_NO_ADAPTERS))),
    ("--lora-modules=... --default-mm-loras=", refused(_NO_ADAPTERS)),
    (
        """--enable-mm --enable-mm-output --enable-mm-embeds --mm-encoder-only
        --enable-prompt-embeds""",
        refused(_ONLY_TEXT),
    ),
    ("--task= --runner= --convert=", refused(_ONLY_GENERATING, "auto", "generate", "none")),
    (
        "--pooler-config= --override-pooler-config= --diffusion-config= -dc=",
        refused(_ONLY_GENERATING),
    ),
    (
        """--logits-processors=... --io-processor-plugin= --reasoning-parser-plugin=
        --tool-parser-plugin= --tool-server= --middleware= --worker-extension-cls=
        --scheduler-cls= --model-class-overrides= --tokenizer-base-url=""",
        refused(_NO_PLUGINS),
    ),
    ("--worker-cls=", refused(_NO_PLUGINS, "auto")),
    (
        """--ssl-keyfile= --ssl-certfile= --ssl-ca-certs= --ssl-ciphers= --enable-ssl-refresh
        --root-path= --uds=""",
        refused(_PROXY),
    ),
    ("--ssl-cert-reqs=", refused(_PROXY, 0)),
    (
        "--load-format= --load-choices=",
        by_value(
            {"dummy": Refusal("real weights are needed; give a checkpoint or a GGUF")}, _LOADING
        ),
    ),
    ("--tokenizer-revision=", refused("use --revision, which covers the tokenizer", "main")),
    ("--hf-config-path= --model-config-name=", refused("use --hf-overrides", "config.json")),
    ("--disable-sliding-window", refused("set the model's window with --hf-overrides")),
    ("--quantization-config=", refused("use --quantization")),
    ("--logprobs-mode=", refused("logprobs are the model's own; leave it out", "raw_logprobs")),
    ("--scheduling-policy=", refused("requests are taken in order; leave it out", "fcfs")),
    ("--response-role=", refused("replies come from the assistant; leave it out", "assistant")),
    ("--skip-tokenizer-init --tokens-only", refused("leave it out; a prompt may be token ids")),
    ("--masked-token-ids=...", refused("give logit_bias in each request")),
    ("--return-tokens-as-token-ids", refused("give return_tokens_as_token_ids in each request")),
    ("--enable-force-include-usage", refused("give stream_options.include_usage in each request")),
    (
        "--enable-early-stop --early-stop-config=",
        refused("give repetition_detection in each request"),
    ),
    ("--trust-request-chat-template", refused("use --chat-template")),
    (
        "--reasoning-config= --reasoning-effort-map= --anthropic-disabled-thinking-effort=",
        ignored("efforts and the tags of thoughts follow from the chat template"),
    ),
    (
        """--enable-sleep-mode --sleep-mode-backend= --sleep-mode-offload-cudagraph
        --sleep-preserve-parameter-names=... --weight-transfer-config= --dynamic-load-weight
        --rsync-config=""",
        refused("weights stay as they were loaded; stop the engine and start another"),
    ),
    ("--controller-port=", refused(_ABSENT, -1)),
    (
        """--enable-return-routed-experts --routing-replay-config= --return-sampling-mask
        --enable-keep-sampling-mask --enable-entropy --enable-trace-replay --aux-output-config=
        --watermark-config= --profiler-config= --otlp-traces-endpoint= --grpc --grpc-port=
        --collect-detailed-traces=... --enable-layerwise-nvtx-tracing --ray-workers-use-nsight""",
        refused(_ABSENT),
    ),
]

TABLE["llama.cpp"] = [
    ("-m=", sets("model")),
    ("--hf-repo= -hf= -hfr=", sets("model", values.hub_gguf)),
    ("--hf-file= -hff=", sets("hub_file")),
    ("--model-url= -mu=", values.hub_url),
    ("-hft=", sets("HF_TOKEN")),
    ("--offline", sets("HF_HUB_OFFLINE", int)),
    ("--ctx-size= -c=", sets("context", unless(0))),
    ("--kv-unified -kvu", sets("unified")),
    ("--kv-unified-per-slot=", sets("max_model_len", count)),
    ("--parallel= -np=", sets("max_num_seqs", unless(-1))),
    ("-t=", sets("threads", unless(-1))),
    ("--ubatch-size= -ub=", sets("max_num_batched_tokens", count)),
    ("--cache-prompt", sets("enable_prefix_caching")),
    (
        "--cache-type-k= -ctk= --cache-type-v= -ctv=",
        by_value(
            {
                "f16": Notice("keys and values share one format, which is f16 by default"),
                "f32": {"kv_cache_dtype": "float32"},
                "q8_0": _INT8_CACHE,
            },
            refused("use f16, f32 or q8_0"),
        ),
    ),
    ("-dev=", _DEVICE),
    ("-s=", sets("seed", unless(-1, read=literal))),
    ("--temp= --temperature=", sets("temperature", literal)),
    ("--top-k=", sets("top_k", literal)),
    ("--top-p=", sets("top_p", literal)),
    ("--min-p=", sets("min_p", literal)),
    ("--repeat-penalty= --repetition-penalty=", sets("repetition_penalty", literal)),
    ("--presence-penalty=", sets("presence_penalty", literal)),
    ("--frequency-penalty=", sets("frequency_penalty", literal)),
    ("--n-predict= --predict= -n=", sets("max_tokens", unless(-1, -2))),
    ("--reasoning-budget=", sets("thinking_token_budget", literal)),
    ("--ignore-eos", sets("ignore_eos")),
    ("--special -sp", sets("skip_special_tokens", lambda shown: not shown)),
    ("--grammar=", sets("structured_outputs.grammar")),
    ("--grammar-file=", sets("structured_outputs.grammar", file_text)),
    ("--json-schema= -j=", sets("structured_outputs.json")),
    ("--json-schema-file= -jf=", sets("structured_outputs.json", file_text)),
    ("--reverse-prompt= -r=", sets("stop")),
    ("--chat-template-file=", sets("chat_template")),
    ("--chat-template-kwargs=", sets("chat_template_kwargs", mapping)),
    ("--reasoning= -rea=", by_value({"auto": AS_IT_IS}, sets("thinking", truth))),
    (
        "--reasoning-effort=",
        sets("chat_template_kwargs.reasoning_effort", unless("default", read=str)),
    ),
    ("--rope-scale=", sets(f"{_ROPE}.factor", positive)),
    ("--rope-freq-scale=", sets(f"{_ROPE}.factor", lambda scale: 1 / positive(scale))),
    ("--rope-freq-base=", sets("hf_overrides.rope_theta", unless(0, read=positive))),
    ("--yarn-orig-ctx=", sets(f"{_ROPE}.original_max_position_embeddings", unless(0))),
    ("--yarn-beta-fast=", sets(f"{_ROPE}.beta_fast", unless(-1, read=positive))),
    ("--yarn-beta-slow=", sets(f"{_ROPE}.beta_slow", unless(-1, read=positive))),
    ("--yarn-ext-factor= --yarn-attn-factor=", refused("use --hf-overrides", -1, 1)),
    ("--model-draft= --spec-draft-model= -md=", sets("speculative_config.model")),
    (
        "--hf-repo-draft= --spec-draft-hf= -hfd= -hfrd=",
        sets("speculative_config.model", values.hub_gguf),
    ),
    ("--spec-type=", values.draft_types),
    ("--spec-draft-n-max= --draft-max= --draft-n=", values.draft_length),
    ("--jinja", refused("a chat template is always Jinja; give yours with --chat-template", True)),
    (
        "--reasoning-format=",
        by_value({"none": Refusal("use /v1/completions for raw text")}, _PARSERS),
    ),
    ("--skip-chat-parsing", refused("use /v1/completions for raw text")),
    (
        "--cont-batching -cb -nocb -no-kvu --batch-size= -b= --slot-prompt-similarity= -sps=",
        _SCHEDULING,
    ),
    ("--spec-default", _ALREADY),
    (
        """--n-gpu-layers= --gpu-layers= -ngl= --split-mode= -sm= --tensor-split= -ts= --main-gpu=
        -mg= --override-tensor= -ot= --cpu-moe -cmoe --n-cpu-moe= -ncmoe= --n-cpu-ffn= -ncffn=
        --moe-cache-mib= --moe-cache-cpu-share= --kv-offload -kvo -nkvo --op-offload --no-host
        --fit= -fit= --fit-target= -fitt= --fit-ctx= -fitc= --numa= --spec-draft-device= -devd=
        --device-draft= --spec-draft-ngl= -ngld= --gpu-layers-draft= --n-gpu-layers-draft=
        --spec-draft-override-tensor= -otd= --override-tensor-draft= --spec-draft-cpu-moe -cmoed
        --cpu-moe-draft --spec-draft-n-cpu-moe= --spec-draft-ncmoe= -ncmoed= --n-cpu-moe-draft=""",
        _PLACEMENT,
    ),
    (
        """--threads-batch= -tb= --cpu-mask= -C= --cpu-range= -Cr= --cpu-strict= --prio= --poll=
        --cpu-mask-batch= -Cb= --cpu-range-batch= -Crb= --cpu-strict-batch= --prio-batch=
        --poll-batch= --spec-draft-threads= -td= --threads-draft= --spec-draft-threads-batch=
        -tbd= --threads-batch-draft= --spec-draft-cpu-mask= -Cd= --cpu-mask-draft=
        --spec-draft-cpu-range= -Crd= --cpu-range-draft= --spec-draft-cpu-strict=
        --cpu-strict-draft= --spec-draft-prio= --prio-draft= --spec-draft-poll= --poll-draft=
        --spec-draft-cpu-mask-batch= -Cbd= --cpu-mask-batch-draft= --spec-draft-cpu-strict-batch=
        --cpu-strict-batch-draft= --spec-draft-prio-batch= --prio-batch-draft=
        --spec-draft-poll-batch= --poll-batch-draft=""",
        ignored("one pool of --threads does all the work"),
    ),
    ("--flash-attn -fa --repack -nr --backend-sampling -bs --warmup", _KERNELS),
    (
        """--swa-full --ctx-checkpoints= -ctxcp= --swa-checkpoints= --checkpoint-min-step= -cms=
        --cache-ram= -cram= --cache-idle-slots --cache-reuse= --defrag-thold= -dt=""",
        _MEMORY,
    ),
    (
        "--load-mode= -lm= --lazy-mode= -lzm= --mmap --mlock --direct-io -dio --check-tensors",
        _LOADING,
    ),
    (
        """--spec-draft-n-min= --draft-min= --draft-n-min= --spec-draft-n-ubatch=
        --spec-draft-p-split= --draft-p-split= --spec-draft-p-min= --draft-p-min=
        --spec-draft-backend-sampling --spec-draft-sampling= --spec-draft-type-k= -ctkd=
        --cache-type-k-draft= --spec-draft-type-v= -ctvd= --cache-type-v-draft= --ctx-size-draft=
        -cd= --spec-ngram-mod-n-min= --spec-ngram-mod-n-max= --spec-ngram-mod-n-match=
        --spec-ngram-simple-size-n= --spec-ngram-simple-size-m= --spec-ngram-simple-min-hits=
        --spec-ngram-map-k-size-n= --spec-ngram-map-k-size-m= --spec-ngram-map-k-min-hits=
        --spec-ngram-map-k4v-size-n= --spec-ngram-map-k4v-size-m= --spec-ngram-map-k4v-min-hits=
        --spec-ngram-size-n= --spec-ngram-size-m= --spec-ngram-min-hits= --lookup-cache-static=
        -lcs= --lookup-cache-dynamic= -lcd=""",
        _DRAFTING,
    ),
    (
        """--metrics --perf --log-disable --log-jsonl --log-colors --log-prefix --log-timestamps
        --verbose -v --log-verbose --verbosity= -lv= --log-verbosity= --tags=""",
        _LOGGING,
    ),
    (
        """--threads-http= -to= --sse-ping-interval= --cors-methods= --cors-headers=
        --cors-credentials --reuse-port""",
        _HTTP,
    ),
    (
        "--ui --webui --ui-config= --webui-config= --ui-config-file= --webui-config-file=",
        ignored("Forerun's own chat page is always at /"),
    ),
    (
        """--mmproj-auto --no-mmproj --mmproj-offload --mmproj-device= -mmdev= --image-min-tokens=
        --image-max-tokens= --mtmd-batch-max-tokens= --video-fps= --video-timestamp-interval=
        --video-ffmpeg-dir= --media-path= --media-allow-private-urls --tts-lang= --tts-voice=""",
        _MEDIA,
    ),
    (
        """--xtc-threshold= --dry-base= --dry-allowed-length= --dry-penalty-last-n=
        --dry-sequence-breaker= --adaptive-decay= --dynatemp-exp= --mirostat-lr= --mirostat-ent=""",
        ignored("the sampler that it tunes is off"),
    ),
    ("--escape -e", ignored("text is taken as it is typed")),
    ("--keep=", ignored("the context is never shifted")),
    ("--lora-init-without-apply", by_value({True: {"idle_lora": True}}, _ALREADY)),
    ("--lora-scaled=", values.scaled_adapter),
    ("--xtc-probability= --dry-multiplier= --dynatemp-range= --mirostat=", refused(_NO_SAMPLER, 0)),
    ("--top-n-sigma= --top-nsigma= --adaptive-target=", refused(_NO_SAMPLER, -1)),
    ("--typical= --typical-p=", refused(_NO_SAMPLER, 1)),
    (
        "--samplers= --sampler-seq= --sampling-seq=",
        refused("the order of samplers is fixed; leave it out"),
    ),
    ("--repeat-last-n=", refused("penalties cover the whole text; leave it out", -1)),
    ("--logit-bias= -l=", refused('give logit_bias as JSON, such as {"42": -100}, in a request')),
    ("--context-shift", refused("a reply ends with the context; raise --max-model-len")),
    ("--prefill-assistant", refused("give continue_final_message in each request")),
    (
        "--reasoning-preserve",
        refused("set the template's variable with --chat-template-kwargs", None),
    ),
    ("--reasoning-budget-message=", refused("a budget only closes the thought; leave it out")),
    ("--override-kv=", refused("use --hf-overrides, with the keys of a config.json")),
    ("--slot-save-path=", refused("use --prefix-cache-dir")),
    (
        "--log-file= --log-prompts-dir=",
        refused("redirect stderr, which has the log but no prompts"),
    ),
    ("--rpc=", refused(_ONE_DEVICE)),
    ("--ple= --shard=", refused("put all the parts of a GGUF in one folder")),
    ("--docker-repo= -dr=", refused("give a GGUF's path, or owner/repo:QUANT")),
    (
        "--control-vector= --control-vector-scaled= --control-vector-layer-range=...",
        refused(_ABSENT),
    ),
    ("--mmproj= -mm= --mmproj-url= -mmu=", refused(_ONLY_TEXT)),
    (
        "--embedding --embeddings --rerank --reranking --pooling= --embd-normalize=",
        refused(_ONLY_GENERATING),
    ),
    (
        "--ssl-key-file= --ssl-cert-file= --api-prefix= --path= --connect --connect-code=",
        refused(_PROXY),
    ),
    (
        """--tools= --tools-runtime= --allow-unauthenticated-tools --agent -ag --mcp-servers-config=
        --mcp-servers-json= --ui-mcp-proxy --webui-mcp-proxy --ui-mcp-proxy-allow-private-urls""",
        refused("the server runs no tools; let the client run them"),
    ),
    ("-no-ag", _ALREADY),
    (
        "--models-dir= --models-preset= --models-max= --models-memory-margin= --models-autoload",
        refused("a server has one model; start one for each, with its own --port"),
    ),
    (
        """--embd-gemma-default --fim-qwen-1.5b-default --fim-qwen-3b-default --fim-qwen-7b-default
        --fim-qwen-7b-spec --fim-qwen-14b-spec --fim-qwen-30b-default --gpt-oss-20b-default
        --gpt-oss-120b-default --vision-gemma-4b-default --vision-gemma-12b-default""",
        refused("there are no presets; name the model, as owner/repo:QUANT"),
    ),
    ("--spec-synth-len= --spec-synth-rates=", refused("use `forerun bench` to measure drafts")),
    ("--sleep-idle-seconds=", refused(_ABSENT, -1)),
    (
        "--props --slots --spm-infill --list-devices --cache-list -cl --completion-bash",
        refused(_ABSENT),
    ),
]

TABLE["speculative_config"] = [
    ("--method=", values.method),
    ("--quantization=", values.draft_quantization),
    ("--enable-adaptive-verification", by_value({True: AS_IT_IS}, _DRAFTING)),
    (
        """--draft-tensor-parallel-size= --tensor-parallel-size=
        --draft-decode-context-parallel-size=""",
        refused("a drafter runs on its model's device; leave it out", 1),
    ),
    (
        """--enforce-eager --draft-enable-eplb --moe-backend= --attention-backend= --kv-cache-dtype=
        --max-model-len= --code-revision= --index-share-for-mtp-iteration --draft-load-config=
        --draft-lm-head-quantization= --use-local-argmax-reduction --draft-sample-method=
        --num-speculative-tokens-per-batch-size= --suffix-decoding-corpus-tokens=
        --dspark-draft-topk=
        --prefill-skip-draft-verification --prefill-context-kv-only --draft-temperature-scale=
        --disable-by-batch-size= --disable-padded-drafter-batch --speculative-token-tree=
        --num-gpu-block-expand-ratio= --num-extra-cache-layer=""",
        _DRAFTING,
    ),
    (
        "--rejection-sample-method=",
        refused("it would change the reply; leave it out", "standard", "block"),
    ),
    (
        """--synthetic-acceptance-rates= --synthetic-acceptance-length= --fly-window-size=
        --fly-entropy-threshold= --fly-entropy-top-k=""",
        refused("it would change the reply; leave it out"),
    ),
    ("--parallel-drafting", ignored("a drafter's own files say whether it guesses a block")),
    (
        "--xpress-topc= --speculator-options=",
        refused("this kind of drafter is not supported; use mtp, eagle3, dflash or dspark"),
    ),
    ("--revision= --subfolder=", refused("download the drafter, and give its folder", "main")),
]

TABLE["SamplingParams"] = [
    ("--detokenize", by_value({True: AS_IT_IS}, ignored("a reply always has its text"))),
    ("--spaces-between-special-tokens", ignored("no space is put between special tokens")),
    (
        "--output-kind= --stream-interval= --skip-clone --flat-logprobs",
        ignored("results have one form, and `stream` gives deltas"),
    ),
    ("--skip-reading-prefix-cache", ignored("a prefix hit never changes a result")),
    ("--best-of=", refused("use n, and choose by cumulative_logprob", 1)),
    ("--bad-words= --allowed-token-ids=", refused("use logit_bias or structured_outputs")),
    ("--guided-decoding=", refused("use structured_outputs")),
    ("--logits-processors= --extra-args=", refused("use logit_bias or structured_outputs")),
    ("--truncate-prompt-tokens=", refused("cut the prompt's ids, from get_tokenizer()")),
    ("--prompt-logprob-token-ids= --prompt-logprob-start=", refused("use prompt_logprobs")),
    ("--watermarking --trace-decode-token-ids=", refused(_ABSENT)),
    ("--routed-experts-prompt-start=", refused(_ABSENT, 0)),
]

TABLE["LLM's methods"] = [
    ("--lora-request=", refused(_NO_ADAPTERS)),
    ("--priority=", ignored("prompts are taken in order")),
    ("--tokenization-kwargs=", refused("give the ids from get_tokenizer() as prompt_token_ids")),
    ("--mm-processor-kwargs=", _MEDIA),
    ("--chat-template-content-format=", ignored("a template always gets content as text")),
]
