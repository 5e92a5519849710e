# What has been released. Add to it, and never take away. See README.md.
options:
  run: >
    --prompt --prompt-ids --prompts --batch --chat --max-new-tokens --ignore-eos --temperature
    --top-k --top-p --seed --checkpoint-defaults --stop --weights --device --max-context --sms
    --deadline --trace --view --tensor-parallel --share-gpu --json --set
    --min-p --presence-penalty --frequency-penalty --repetition-penalty --logit-bias --logprobs
    --schema --tools --tool-choice --parallel-tool-calls --no-parallel-tool-calls --template-var
    --prefix-cache --no-prefix-cache --cache-gb --messages
    --quantize --adapter
  chat: >
    --system --max-new-tokens --temperature --top-k --top-p --seed --checkpoint-defaults --stop
    --weights --device --max-context --tensor-parallel --share-gpu --set
    --min-p --presence-penalty --frequency-penalty --repetition-penalty --logit-bias --logprobs
    --schema --tools --tool-choice --parallel-tool-calls --no-parallel-tool-calls --template-var
    --prefix-cache --no-prefix-cache --cache-gb --json
    --quantize --adapter
  check: --resolved --json --tensor-parallel --set --quantize
  import: -o --output --family --revision --ignore --force
  emit: -o --output --kind --gpu --sms --tensor-parallel --set --quantize
  simulate: -o --output --gpu --context --sms --what-if --tensor-parallel --set --quantize
  view: --demo --api-key --against --tensor-parallel --set --quantize
  report: --against --kind --step --by --what-if --perfetto --json --html --tensor-parallel --set --quantize
  graph: -o --output --level --layer --kind --step --tensor-parallel --set --quantize
  verify: >
    --weights --prompt --prompt-ids --prompt-tokens --max-context --layers --dump --layer -o
    --output --tensor-parallel --json --set
    --quantize --adapter
  bench: >
    --batch --prompt-tokens --new-tokens --weights --baseline --device --sms --tensor-parallel
    --share-gpu --json --set
    --quantize --adapter
  tune: >
    -o --output --prompt-tokens --new-tokens --weights --device --sms --tensor-parallel --share-gpu
    --json --set
    --quantize
  schema: ""
  doctor: --json

# A command line, and the keys that it prints with --json: at the top, and at each path below that.
json:
  run {tiny} --device cpu --max-new-tokens 2:
    .: >
      text token_ids finish_reason device prompt_tokens first_token_ms ms_per_token reused_tokens
      seed error
  run {tiny} --device cpu --max-new-tokens 1 --logprobs 1:
    .: content reasoning tool_calls logprobs
    logprobs: token_id logprob top
    logprobs.top: token_id logprob
  check {whole} --resolved:
    .: >
      spec checkpoint parameters bytes_per_token bytes_per_cached_token device_weight_bytes
      device_bytes_per_cached_token ranks sms ops tasks events floor_us notes unused params
      schedule tensors ties
    quantize: format matrices parameters quantized not_quantized
    quantize.held_in_bfloat16: weight reason
    parallel: exchanges bytes_put_per_token
    parallel.weights: weight held count
    fused: op core steps count
    not_fused: value reader reason count cost_us
    branches: at condition times_true times_false
  bench {tiny} --device cpu --prompt-tokens 1 --new-tokens 2:
    .: >
      spec device device_name ranks gpus batch prompt_tokens new_tokens ms_per_step runs_ms
      tokens_per_second first_token_ms floor_ms ratio_to_floor bytes_per_step bandwidth_gb_s void
  tune {tiny} --device cpu --sms 2 --set num_hidden_layers=1:
    .: >
      spec ranks file device_name sms prompt_tokens new_tokens simulated schedule ms_per_step
      defaults_ms_per_step
    tried: schedule simulated_ms measured_ms
  verify {mistaken} --prompt-tokens 5:
    .: spec passed reference prompt_tokens unfused_error fused_error gate
    layers: layer values agreed largest_error
    divergence: name file line layer called_from error against params notes
    divergence.last_agreed: name file line layer called_from
  verify {tiny} --prompt-tokens 2 --dump logits -o {folder}/logits.npy:
    .: file shapes
  report {trace}:
    .: >
      spec measured_on device_name kind steps step_us floor_us hang experts simulated_for what_if
      against
    states_us: waiting handoff working starved idle
    findings: kind cost_us text task op layer sm line what_if
    ops: >
      op cost_us floor_us critical_us working_us starved_us handoff_us blamed_us megabytes gb_s
      count line
    stalls: op stall us percent blamed line
    lines: >
      line ops cost_us floor_us critical_us working_us starved_us handoff_us blamed_us megabytes
      gb_s text
    layers: >
      layer cost_us floor_us critical_us working_us starved_us handoff_us blamed_us megabytes gb_s
    sms: sm working_us starved_us handoff_us waiting_us idle_us critical_us tasks megabytes gb_s
  report {two_ranks}:
    .: ranks shared_gpu exchanges
    communication: >
      exchanges put_bytes hidden_us exposed_us hidden_percent by_byte_percent critical_us
  doctor:
    .: version python ok
    findings: name status found help details

# What `bench --baseline --json` adds under `baseline`, which takes a GPU to print.
baseline: >
  ms_per_step runs_ms tokens_per_second first_token_ms ratio_to_floor launches_per_step ring_tiles
  blocks_per_sm tiles_in_flight prefetch_tiles
