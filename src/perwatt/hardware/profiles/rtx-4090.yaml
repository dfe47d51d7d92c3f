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
  weight_bandwidth: 0.8988
  matmul_compute: 0.9198
  layer_us: 28.34
  memory_clock_share: 0.01939
  memory_pj: 156.1
  idle_floor: 0.874
  voltage_floor: 0.5774
  voltage_knee: 0.608
  voltage_curve: 0.9716
