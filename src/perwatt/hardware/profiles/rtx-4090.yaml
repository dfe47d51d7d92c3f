name: NVIDIA GeForce RTX 4090
like: h100-sxm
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
min_clock_mhz: 210
network_gbs: 23.7
fit:
  weight_bandwidth: 0.8785
  kv_bandwidth: 0.9465
  matmul_compute: 0.9193
  layer_us: 21.32
  memory_knee: 0.8305
  memory_clock_share: 0.03212
  memory_pj: 253.1
  idle_floor: 0.5522
  voltage_floor: 0.2956
  voltage_knee: 0.6534
  voltage_curve: 0.8968
