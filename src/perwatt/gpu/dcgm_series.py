"""The series of dcgm-exporter that we read. Version 4.9.0 renamed them, and changed most of their units."""

MIB = 1 << 20

# For each reading, its series with the newest name first, and the factor that gives the unit in the reading's name.
SERIES: dict[str, dict[str, float]] = {
    "power_w": {"DCGM_FI_DEV_BOARD_POWER_WATTS": 1, "DCGM_FI_DEV_POWER_USAGE": 1},
    "energy_j": {"DCGM_FI_DEV_GPU_ENERGY_JOULES_TOTAL": 1, "DCGM_FI_DEV_TOTAL_ENERGY_CONSUMPTION": 1e-3},
    "power_limit_w": {"DCGM_FI_DEV_BOARD_POWER_LIMIT_REQUESTED_WATTS": 1, "DCGM_FI_DEV_POWER_MGMT_LIMIT": 1},
    "sm_clock_mhz": {"DCGM_FI_DEV_SM_CLOCK_HERTZ": 1e-6, "DCGM_FI_DEV_SM_CLOCK": 1},
    "temperature_c": {"DCGM_FI_DEV_GPU_TEMP_CELSIUS": 1, "DCGM_FI_DEV_GPU_TEMP": 1},
    "utilization_pct": {"DCGM_FI_DEV_GPU_UTIL_RATIO": 100, "DCGM_FI_DEV_GPU_UTIL": 1},
    "memory_utilization_pct": {"DCGM_FI_DEV_MEMORY_UTIL_RATIO": 100, "DCGM_FI_DEV_MEM_COPY_UTIL": 1},
    "memory_used_bytes": {"DCGM_FI_DEV_FB_USED_BYTES": 1, "DCGM_FI_DEV_FB_USED": MIB},
    "memory_free_bytes": {"DCGM_FI_DEV_FB_FREE_BYTES": 1, "DCGM_FI_DEV_FB_FREE": MIB},
    "memory_bytes": {"DCGM_FI_DEV_FB_CAPACITY_BYTES": 1, "DCGM_FI_DEV_FB_TOTAL": MIB},
    "event_bits": {"DCGM_FI_DEV_CLOCKS_EVENT_REASONS": 1, "DCGM_FI_DEV_CLOCK_THROTTLE_REASONS": 1},
    "sw_power_cap_s": {"DCGM_FI_DEV_GPU_POWER_THROTTLE_SECONDS_TOTAL": 1, "DCGM_FI_DEV_POWER_VIOLATION": 1e-9},
    "sw_thermal_s": {"DCGM_FI_DEV_GPU_THERMAL_THROTTLE_SECONDS_TOTAL": 1, "DCGM_FI_DEV_THERMAL_VIOLATION": 1e-9},
}
READING_OF = {name: (reading, factor) for reading, names in SERIES.items() for name, factor in names.items()}


def is_reading(value: float) -> bool:
    """Of a value as exported. DCGM marks a blank with a value just under 2^31, or from 2^47 up."""
    return 0 <= value < 2**47 and not 0x7FFFFFF0 <= value <= 0x7FFFFFFF
