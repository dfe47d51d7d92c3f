name: NVIDIA H100 80GB HBM3
pattern: H100.*(HBM3|SXM)
memory_gib: 79.65
bandwidth_gbs: 3350
tflops: 1070
fp8: true
power_limit_w: 700
min_power_limit_w: 200
idle_w: 115
min_clock_mhz: 345
max_clock_mhz: 1980
link_gbs: 450
network_gbs: 50
