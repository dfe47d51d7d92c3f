name: NVIDIA GeForce RTX 4090
grade: fitted
basis: vLLM rate sweeps for time, and one llama.cpp power-limit sweep for power
pattern: RTX 4090$
memory_gib: 23.99
bandwidth_gbs: 1008
tflops: 177
fp8: true
power_limit_w: 450
min_power_limit_w: 150
idle_w: 55
max_clock_mhz: 2700
link_gbs: 12
fit:
  weight_bandwidth: 0.8988
  kv_bandwidth: 0.95
  link_bandwidth: 1.0
  matmul_compute: 0.9198
  attention_compute: 0.479
  quantized_bandwidth: 0.6868
  quantized_compute: 0.5887
  expert_bandwidth: 1.0
  expert_compute: 0.1536
  serial_share: 0.5015
  expert_spread: 1.0
  activation_passes: 2.168
  layer_us: 28.34
  expert_layer_us: 69.89
  all_reduce_us: 7.897
  top_p_ps: 202.4
  host_step_us: 893.4
  host_sequence_us: 16.46
  memory_clock_share: 0.01939
  api_request_us: 1500.0
  api_prompt_token_us: 1.417
  api_output_token_us: 10.0
  api_chunk_us: 15.0
  memory_pj: 156.1
  core_byte_pj: 80.65
  kv_byte_pj: 76.28
  flop_pj: 1.245
  active_share: 0.04733
  idle_floor: 0.874
  voltage_floor: 0.5774
  voltage_knee: 0.608
  voltage_curve: 0.9716
