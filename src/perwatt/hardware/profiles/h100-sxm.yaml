name: NVIDIA H100 80GB HBM3
grade: fitted
basis: power-limit sweeps of Qwen3-8B, and ML.ENERGY's runs of dense and MoE models
pattern: H100.*(HBM3|SXM)
memory_gib: 79.65
bandwidth_gbs: 3350
tflops: 1070
fp8: true
power_limit_w: 700
min_power_limit_w: 200
idle_w: 115
lowest_clock_idle_w: 73 # published, as are the next two: see docs/simulator.md
parked_w: 73
wake_ms: 137
min_clock_mhz: 345
max_clock_mhz: 1980
link_gbs: 450
network_gbs: 50
gain_error: {gpu: 1.44}
fit:
  weight_bandwidth: 0.826
  kv_bandwidth: 0.9459
  link_bandwidth: 0.9191
  matmul_compute: 0.9192
  attention_compute: 0.5576
  quantized_bandwidth: 0.6842
  quantized_compute: 0.5931
  expert_bandwidth: 1.0
  expert_compute: 0.3534
  serial_share: 0.4084
  expert_spread: 0.8715
  activation_passes: 2.775
  routing_passes: 27.97
  layer_us: 27.28
  expert_layer_us: 50.1
  all_reduce_us: 7.815
  top_p_ps: 208.0
  host_step_us: 853.9
  host_sequence_us: 17.08
  launch_us: 389.5
  memory_knee: 0.1944
  memory_clock_share: 0.03211
  api_latency_us: 3660.0
  api_request_us: 1500.0
  api_prompt_token_us: 0.9439
  api_output_token_us: 10.0
  api_chunk_us: 15.0
  memory_pj: 47.62
  core_byte_pj: 66.23
  kv_byte_pj: 77.72
  flop_pj: 1.224
  active_share: 0.07594
  idle_floor: 0.6533
  voltage_floor: 0.5209
  voltage_knee: 0.55
  voltage_curve: 0.9046
