"""The commands that gather what a rule lacks."""

WATCH = "perwatt doctor --url URL"
PROBE = "perwatt doctor --url URL --probe"
THROTTLES = "timeout 60 nvidia-smi -q -l 10 > gpu.txt; perwatt doctor gpu.txt"
CEILINGS = "perwatt doctor --model NAME --tokens-per-s N"
