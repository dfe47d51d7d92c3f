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
gain_error: {gpu: 2.16}
fit:
  weight_bandwidth: 0.8868
  kv_bandwidth: 0.6601
  matmul_compute: 0.9047
  serial_share: 0.3222
  layer_us: 34.55
  memory_knee: 0.1944
  memory_clock_share: 0.03634
  memory_pj: 28.74
  core_byte_pj: 49.29
  kv_byte_pj: 40.61
  flop_pj: 0.9107
  active_share: 0.2029
  idle_floor: 0.6568
  voltage_floor: 0.7365
  voltage_knee: 0.4823
  voltage_curve: 1.548
