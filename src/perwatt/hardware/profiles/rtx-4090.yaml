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
  weight_bandwidth: 0.8954
  kv_bandwidth: 0.95
  link_bandwidth: 0.9832
  matmul_compute: 0.92
  attention_compute: 0.5688
  quantized_bandwidth: 0.6881
  quantized_compute: 0.5921
  expert_bandwidth: 1.0
  expert_compute: 0.1525
  serial_share: 0.5183
  expert_spread: 1.0
  activation_passes: 2.344
  layer_us: 25.78
  expert_layer_us: 72.45
  all_reduce_us: 7.664
  top_p_ps: 198.0
  host_step_us: 900.3
  host_sequence_us: 15.92
  memory_clock_share: 0.01885
  memory_pj: 156.4
  core_byte_pj: 77.76
  kv_byte_pj: 77.98
  flop_pj: 1.162
  active_share: 0.06751
  idle_floor: 0.891
  voltage_floor: 0.5876
  voltage_knee: 0.5759
  voltage_curve: 0.9209
