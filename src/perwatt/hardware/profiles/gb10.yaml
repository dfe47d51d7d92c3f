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
  weight_bandwidth: 0.8597
  kv_bandwidth: 0.7578
  matmul_compute: 0.4616
  attention_compute: 0.9999
  quantized_bandwidth: 0.9382
  quantized_compute: 0.7004
  expert_bandwidth: 1.0
  expert_compute: 0.7639
  expert_spread: 0.8494
  layer_us: 26.33
  expert_layer_us: 138.8
  memory_pj: 27.0
  core_byte_pj: 32.04
  kv_byte_pj: 28.44
  flop_pj: 1.245
  active_share: 0.08655
