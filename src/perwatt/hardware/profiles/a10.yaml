name: NVIDIA A10
like: h100-sxm
pattern: \bA10\b
memory_gib: 22.49
bandwidth_gbs: 600
tflops: 125
fp8: false
power_limit_w: 150
min_power_limit_w: 100
idle_w: 44
max_clock_mhz: 1695
link_gbs: 20
network_gbs: 12
# Guesses for GDDR6 and an 8 nm chip. No measurement stands behind them.
# The knee is the RTX 3090's, a GPU of the same chip, scaled by their bandwidths.
fit: {memory_pj: 110, flop_pj: 2.6, memory_knee: 0.52}
