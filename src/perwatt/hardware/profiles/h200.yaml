name: NVIDIA H200
like: h100-sxm
pattern: \bH200$
memory_gib: 140.4
bandwidth_gbs: 4800
