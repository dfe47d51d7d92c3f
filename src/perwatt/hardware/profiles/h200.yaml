name: NVIDIA H200
like: h100-sxm
grade: fitted
basis: vLLM's step logs of a dense and an MoE model, paced and unpaced; no run with a lower limit or clock
pattern: \bH200$
memory_gib: 140.4
bandwidth_gbs: 4800
idle_w: 122
fit:
  weight_bandwidth: 0.8524
  kv_bandwidth: 0.8416
  matmul_compute: 0.783
  expert_bandwidth: 1.0
  expert_compute: 0.3263
  serial_share: 0.2119
  layer_us: 42.15
  expert_layer_us: 14.05
  launch_us: 1220.0
  api_latency_us: 8776.0
  api_request_us: 2843.0
  memory_pj: 40.85
  core_byte_pj: 69.62
  kv_byte_pj: 76.02
  flop_pj: 1.033
  active_share: 0.04908
