name: NVIDIA GeForce RTX 4090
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
