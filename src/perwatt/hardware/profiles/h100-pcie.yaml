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
  weight_bandwidth: 0.8993
  kv_bandwidth: 0.7246
  link_bandwidth: 0.9832
  matmul_compute: 0.9029
  attention_compute: 0.5688
  quantized_bandwidth: 0.6881
  quantized_compute: 0.5921
  expert_bandwidth: 1.0
  expert_compute: 0.1525
  serial_share: 0.4506
  expert_spread: 1.0
  activation_passes: 2.344
  layer_us: 38.07
  expert_layer_us: 72.45
  all_reduce_us: 7.664
  top_p_ps: 198.0
  host_step_us: 900.3
  host_sequence_us: 15.92
  memory_clock_share: 0.02081
  memory_pj: 25.32
  core_byte_pj: 57.43
  kv_byte_pj: 37.77
  flop_pj: 0.9263
  active_share: 0.1821
  idle_floor: 0.6538
  voltage_floor: 0.7363
  voltage_knee: 0.4889
  voltage_curve: 1.584
