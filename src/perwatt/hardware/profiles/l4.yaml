name: NVIDIA L4
like: rtx-4090
pattern: \bL4\b
memory_gib: 22.49
bandwidth_gbs: 300
tflops: 121
power_limit_w: 72
min_power_limit_w: 40
idle_w: 20
max_clock_mhz: 2040
link_gbs: 20
