name: NVIDIA L40S
like: rtx-4090
pattern: L40S
memory_gib: 44.99
bandwidth_gbs: 864
tflops: 362
power_limit_w: 350
min_power_limit_w: 100
idle_w: 85
lowest_clock_idle_w: 61
parked_w: 37
max_clock_mhz: 2520
link_gbs: 20
