name: NVIDIA A100-SXM4-80GB
like: h100-sxm
grade: fitted
basis: Splitwise's prefill times and ML.ENERGY's 2024 runs; no run with a power limit
pattern: A100.SXM.*80GB
memory_gib: 80
bandwidth_gbs: 2039
tflops: 312
power_limit_w: 400
min_power_limit_w: 100
idle_w: 80
lowest_clock_idle_w: 64
parked_w: 64
wake_ms: 209
max_clock_mhz: 1410
link_gbs: 300
fp8: false
min_clock_mhz: 210
network_gbs: 23.7
fit:
  matmul_compute: 0.7012
  memory_knee: 0.709
  memory_pj: 86.87
  core_byte_pj: 70.01
  flop_pj: 1.41
  idle_floor: 0.8046
  voltage_knee: 0.6856
