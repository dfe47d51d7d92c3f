#!/bin/sh
# Written by perwatt, from a simulated study. Changes: none
set -eu
exec vllm serve qwen3-8b
