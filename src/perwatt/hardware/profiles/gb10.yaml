name: NVIDIA GB10
pattern: GB10
memory_gib: 119.7
bandwidth_gbs: 273
tflops: 123
fp8: true
unified_memory: true
power_limit_w: 140
idle_w: 12
max_clock_mhz: 2496
