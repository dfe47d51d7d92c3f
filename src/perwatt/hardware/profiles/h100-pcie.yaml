name: NVIDIA H100 PCIe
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
