name: NVIDIA GB10
like: h100-sxm
grade: fitted
basis: vLLM runs on one DGX Spark, all at its usual clock
pattern: GB10
memory_gib: 119.7
bandwidth_gbs: 273
tflops: 123
fp8: true
unified_memory: true
power_limit_w: 140
idle_w: 12
max_clock_mhz: 2496
min_power_limit_w: null
min_clock_mhz: 210
link_gbs: 25
network_gbs: 23.7
fit:
  weight_bandwidth: 0.8539
  kv_bandwidth: 0.7654
  matmul_compute: 0.462
  attention_compute: 1.0
  quantized_bandwidth: 0.9284
  quantized_compute: 0.7534
  expert_bandwidth: 1.0
  expert_compute: 1.0
  expert_spread: 0.8348
  routing_passes: 6.9
  layer_us: 27.32
  expert_layer_us: 123.8
  memory_pj: 58.45
  core_byte_pj: 17.98
  kv_byte_pj: 34.88
  flop_pj: 1.296
  active_share: 0.05263
