name: NVIDIA A100-SXM4-80GB
pattern: A100.SXM.*80GB
memory_gib: 80
bandwidth_gbs: 2039
tflops: 312
power_limit_w: 400
min_power_limit_w: 100
idle_w: 80
max_clock_mhz: 1410
link_gbs: 300
