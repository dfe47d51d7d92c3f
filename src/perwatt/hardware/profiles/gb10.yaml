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
  weight_bandwidth: 0.8632
  kv_bandwidth: 0.8005
  matmul_compute: 0.4466
  attention_compute: 0.9998
  quantized_bandwidth: 0.9434
  quantized_compute: 0.6728
  expert_compute: 0.7644
  expert_spread: 0.8889
  layer_us: 27.25
  expert_layer_us: 228.8
  memory_pj: 18.99
  core_byte_pj: 23.54
  kv_byte_pj: 27.95
  flop_pj: 1.172
  active_share: 0.1159
