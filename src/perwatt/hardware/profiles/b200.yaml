name: NVIDIA B200
like: h100-sxm
grade: fitted
basis: ML.ENERGY's runs of dense and MoE models; no run with a lower limit or clock
pattern: \bB200$
memory_gib: 179.06
bandwidth_gbs: 7700
tflops: 2250
power_limit_w: 1000
min_power_limit_w: 300 # the driver allows 200, which is under the idle draw
idle_w: 235 # what is left of its least busy run
lowest_clock_idle_w: 182
parked_w: 182
max_clock_mhz: 1965
link_gbs: 900
graph_tokens: 1024
fit:
  weight_bandwidth: 0.8816
  kv_bandwidth: 0.9493
  matmul_compute: 0.9173
  quantized_bandwidth: 0.7419
  quantized_compute: 0.475
  expert_bandwidth: 0.6594
  expert_compute: 0.3212
  serial_share: 0.9971
  expert_spread: 0.8904
  routing_passes: 8.394
  layer_us: 38.17
  expert_layer_us: 20.04
  all_reduce_us: 11.89
  top_p_ps: 52.62
  host_step_us: 1432.0
  host_sequence_us: 47.13
  memory_pj: 36.98
  core_byte_pj: 49.21
  kv_byte_pj: 71.03
  flop_pj: 0.896
  active_share: 0.2172
