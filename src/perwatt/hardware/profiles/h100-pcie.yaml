name: NVIDIA H100 PCIe
grade: fitted
basis: power-limit sweeps of Qwen3-8B
pattern: H100 PCIe
memory_gib: 79.65
bandwidth_gbs: 2000
tflops: 819
fp8: true
power_limit_w: 350
min_power_limit_w: 200
idle_w: 80
min_clock_mhz: 345
max_clock_mhz: 1755
link_gbs: 50
fit:
  weight_bandwidth: 0.8981
  kv_bandwidth: 0.7464
  link_bandwidth: 1.0
  matmul_compute: 0.9111
  attention_compute: 0.479
  quantized_bandwidth: 0.6868
  quantized_compute: 0.5887
  expert_bandwidth: 1.0
  expert_compute: 0.1536
  serial_share: 0.4909
  expert_spread: 1.0
  activation_passes: 2.168
  layer_us: 37.8
  expert_layer_us: 69.89
  all_reduce_us: 7.897
  top_p_ps: 202.4
  host_step_us: 893.4
  host_sequence_us: 16.46
  memory_clock_share: 0.0207
  api_request_us: 1500.0
  api_prompt_token_us: 1.417
  api_output_token_us: 10.0
  api_chunk_us: 15.0
  memory_pj: 25.25
  core_byte_pj: 63.65
  kv_byte_pj: 33.43
  flop_pj: 0.967
  active_share: 0.1539
  idle_floor: 0.6536
  voltage_floor: 0.7182
  voltage_knee: 0.4884
  voltage_curve: 1.532
