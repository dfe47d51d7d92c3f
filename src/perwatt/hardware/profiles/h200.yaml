name: NVIDIA H200
like: h100-sxm
grade: fitted
basis: vLLM's step logs of a dense and an MoE model, paced and unpaced; no run with a lower limit or clock
pattern: \bH200$
memory_gib: 140.4
bandwidth_gbs: 4800
idle_w: 122
gain_error: {pace: 1.18}
fit:
  weight_bandwidth: 0.8673
  kv_bandwidth: 0.8425
  matmul_compute: 0.7831
  expert_bandwidth: 1.0
  expert_compute: 0.4935
  serial_share: 0.2086
  expert_spread: 1.0
  routing_passes: 16.45
  layer_us: 43.92
  expert_layer_us: 12.82
  launch_us: 1218.0
  api_latency_us: 7320.0
  memory_pj: 40.43
  core_byte_pj: 70.22
  kv_byte_pj: 75.64
  flop_pj: 1.032
  active_share: 0.0489
