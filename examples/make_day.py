"""A made-up day of chat, quiet at night and busy in the afternoon: python examples/make_day.py > day.csv"""

import math
import random

DAY_S = 86_400
NIGHT_PER_S, PEAK_PER_S = 0.3, 5.0

draw, now_s = random.Random(0), 0.0
print("timestamp,input_tokens,output_tokens")
while (now_s := now_s + draw.expovariate(PEAK_PER_S)) < DAY_S:
    daylight = math.sin(math.pi * (now_s / DAY_S - 1 / 12)) ** 4
    if draw.random() * PEAK_PER_S < NIGHT_PER_S + (PEAK_PER_S - NIGHT_PER_S) * daylight:
        prompt, reply = min(6000, draw.lognormvariate(6.4, 0.7)), min(800, draw.lognormvariate(5.0, 0.5))
        print(f"{now_s:.2f},{prompt:.0f},{reply:.0f}")
