name: NVIDIA H100 PCIe
like: h100-sxm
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
network_gbs: 23.7
fit:
  weight_bandwidth: 0.8981
  kv_bandwidth: 0.7464
  matmul_compute: 0.9111
  serial_share: 0.4909
  layer_us: 37.8
  memory_clock_share: 0.0207
  memory_pj: 25.25
  core_byte_pj: 63.65
  kv_byte_pj: 33.43
  flop_pj: 0.967
  active_share: 0.1539
  voltage_floor: 0.7182
  voltage_knee: 0.4884
  voltage_curve: 1.532
