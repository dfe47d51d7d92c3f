/* A stand-in for libnvidia-ml.so.1, with cards whose power is known exactly.
 *
 * Card N is the folder $STANDIN_NVML/N, with one number a file, so its state outlives any process. A reading whose
 * file is absent is "not supported". nvml.py makes the folders and documents the files.
 */
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

enum { OK, INVALID = 2, UNSUPPORTED = 3, TOO_SMALL = 7, NO_DRIVER = 9, LOST = 15 };
typedef uintptr_t Card; /* the index plus one, since a handle is never null */
typedef unsigned long long u64;
typedef struct { unsigned id, scope; int64_t at, latency; unsigned type, status; union { unsigned u32; u64 u64; } value; } Field;
typedef struct { unsigned pid; u64 memory; unsigned instance, compute_instance; } Process;
/* Power is constant from `since` on, so energy is exact. */
typedef struct { double joules, capped_s, since, watts, watts_before, capped; } Ledger;

static char root[2048];

static double now(void) {
    char path[4200];
    double set_s;
    snprintf(path, sizeof path, "%s/now_s", root); /* a test's own clock, where it has set one */
    FILE *file = fopen(path, "r");
    if (file) {
        if (fscanf(file, "%lf", &set_s) != 1) abort();
        fclose(file);
        return set_s;
    }
    struct timespec t;
    clock_gettime(CLOCK_MONOTONIC, &t);
    return t.tv_sec + t.tv_nsec / 1e9;
}

static FILE *open_file(Card card, const char *name, const char *mode) {
    char path[4096];
    snprintf(path, sizeof path, "%s/%d/%s", root, (int)card - 1, name);
    return fopen(path, mode);
}

static double get(Card card, const char *name, double otherwise) {
    FILE *file = open_file(card, name, "r");
    double value = otherwise;
    if (file && fscanf(file, "%lf", &value) != 1) value = otherwise;
    if (file) fclose(file);
    return value;
}

static int has(Card card, const char *name) { return get(card, name, -1) >= 0; }

/* Whole or absent, whenever the writer is killed. */
static void put(Card card, const char *name, const char *text) {
    char partial[4200], path[4096];
    snprintf(path, sizeof path, "%s/%d/%s", root, (int)card - 1, name);
    snprintf(partial, sizeof partial, "%s.%d", path, getpid());
    FILE *file = fopen(partial, "w");
    fputs(text, file);
    fclose(file);
    rename(partial, path);
}

static double clock_mhz(Card card) {
    double lock = get(card, "lock_mhz", 0);
    return lock && !has(card, "ignores_setters") ? lock : get(card, "max_clock_mhz", 0);
}

static Ledger ledger(Card card) {
    Ledger l = {1e6, 2156.97, now(), 0, 0, 0}; /* counters run from driver load, so they start large */
    FILE *file = open_file(card, "ledger", "r");
    if (file && fscanf(file, "%lf %lf %lf %lf %lf %lf", &l.joules, &l.capped_s, &l.since, &l.watts, &l.watts_before, &l.capped) != 6) abort();
    if (file) fclose(file);
    return l;
}

/* The card wants `draw_w` at its top clock, less in proportion at a lower one, and gets no more than its limit. */
static void rebase(Card card) {
    Ledger l = ledger(card);
    double t = now(), wanted = get(card, "draw_w", 0) * clock_mhz(card) / get(card, "max_clock_mhz", 1);
    double limit = get(card, "limit_w", 1e9), watts = wanted < limit ? wanted : limit;
    char text[256];
    snprintf(text, sizeof text, "%f %f %f %f %f %d", l.joules + l.watts * (t - l.since), l.capped_s + l.capped * (t - l.since),
             t, watts, l.watts ? l.watts : watts, wanted > limit);
    put(card, "ledger", text);
}

void standin_rebase(const char *folder, int index) {
    snprintf(root, sizeof root, "%s", folder);
    rebase(index + 1);
}

static int readable(Card card, const char *name) {
    if (has(card, "delay_s")) usleep(get(card, "delay_s", 0) * 1e6);
    return has(card, "lost") ? LOST : has(card, name) ? OK : UNSUPPORTED;
}

#define NEEDS(name) do { int status = readable(card, name); if (status) return status; } while (0)
#define GIVES(name, value) { NEEDS(name); *out = (value); return OK; }

static int set(Card card, const char *name, double value) {
    char text[64];
    if (has(card, "lost")) return LOST;
    if (has(card, "setter_error")) return get(card, "setter_error", 0);
    FILE *log = open_file(card, "calls", "a");
    fprintf(log, "%s %g\n", name, value);
    fclose(log);
    if (has(card, "ignores_setters") && !strcmp(name, "limit_w")) return OK;
    int changes = get(card, name, 0) != value;
    snprintf(text, sizeof text, "%f", value);
    put(card, name, text);
    rebase(card);
    if (changes && has(card, "kills_setter")) raise(SIGKILL);
    return OK;
}

static int text_of(Card card, const char *name, char *out, unsigned size) {
    FILE *file = open_file(card, name, "r");
    int found = file && fgets(out, size, file);
    if (file) fclose(file);
    return has(card, "lost") ? LOST : found ? OK : UNSUPPORTED;
}

int nvmlInitWithFlags(unsigned flags) {
    const char *folder = getenv("STANDIN_NVML");
    if (!folder) return NO_DRIVER;
    if (strcmp(root, folder)) snprintf(root, sizeof root, "%s", folder);
    return get(1, "init_error", OK);
}
int nvmlShutdown(void) { return OK; }
const char *nvmlErrorString(int status) { return "Stand-in Error"; }

int nvmlDeviceGetCount_v2(unsigned *out) {
    for (*out = 0; has(*out + 1, "draw_w");) ++*out;
    return OK;
}
int nvmlDeviceGetHandleByIndex_v2(unsigned index, Card *out) { *out = index + 1; return OK; }
int nvmlDeviceGetUUID(Card card, char *out, unsigned size) { return text_of(card, "uuid", out, size); }
int nvmlDeviceGetName(Card card, char *out, unsigned size) { return text_of(card, "name", out, size); }

int nvmlDeviceGetTotalEnergyConsumption(Card card, u64 *out) {
    NEEDS("counter_tick_s");
    Ledger l = ledger(card);
    double tick = get(card, "counter_tick_s", 0), t = tick ? (u64)(now() / tick) * tick : now();
    double joules = l.joules + l.watts * (t > l.since ? t - l.since : 0) - get(card, "counter_loss_j", 0);
    *out = 1000 * get(card, "counter_stuck_j", joules);
    return OK;
}

/* As from Ampere on: the mean of the last second. */
int nvmlDeviceGetPowerUsage(Card card, unsigned *out) {
    NEEDS("mean_power");
    Ledger l = ledger(card);
    double share = now() - l.since < 1 ? now() - l.since : 1;
    *out = 1000 * (share * l.watts + (1 - share) * l.watts_before) + 0.5;
    return OK;
}

int nvmlDeviceGetFieldValues(Card card, int count, Field *fields) {
    NEEDS("draw_w");
    Ledger l = ledger(card);
    for (Field *f = fields; f < fields + count; f++) {
        f->status = OK;
        if (f->id == 186 && has(card, "instant_power")) f->type = 1, f->value.u32 = 1000 * l.watts + 0.5;
        else if (f->id == 74) f->type = 3, f->value.u64 = 1e9 * (l.capped_s + l.capped * (now() - l.since));
        else f->status = UNSUPPORTED;
    }
    return OK;
}

int nvmlDeviceGetCurrentClocksEventReasons(Card card, u64 *out) GIVES("events", (u64)get(card, "events", 0) | (ledger(card).capped ? 4 : 0))
int nvmlDeviceGetClockInfo(Card card, int kind, unsigned *out) GIVES("max_clock_mhz", clock_mhz(card))
int nvmlDeviceGetMaxClockInfo(Card card, int kind, unsigned *out) GIVES("max_clock_mhz", get(card, "max_clock_mhz", 0))
int nvmlDeviceGetTemperature(Card card, int sensor, unsigned *out) GIVES("temperature_c", get(card, "temperature_c", 0))
int nvmlDeviceGetPowerManagementLimit(Card card, unsigned *out) GIVES("limit_w", 1000 * get(card, "limit_w", 0) + 0.5)
int nvmlDeviceGetPowerManagementDefaultLimit(Card card, unsigned *out) GIVES("limit_w", 1000 * get(card, "max_limit_w", 0))

int nvmlDeviceGetPowerManagementLimitConstraints(Card card, unsigned *low, unsigned *high) {
    NEEDS("limit_w");
    *low = 1000 * get(card, "min_limit_w", 0), *high = 1000 * get(card, "max_limit_w", 0);
    return OK;
}

int nvmlDeviceGetUtilizationRates(Card card, unsigned out[2]) {
    NEEDS("utilization_pct");
    out[0] = get(card, "utilization_pct", 0), out[1] = has(card, "memory_gib") ? out[0] / 2 : 0;
    return OK;
}

int nvmlDeviceGetMemoryInfo(Card card, u64 out[3]) {
    NEEDS("memory_gib");
    out[0] = get(card, "memory_gib", 0) * (1 << 30), out[2] = 300 << 20, out[1] = out[0] - out[2];
    return OK;
}

static int list(unsigned *count, unsigned *out, unsigned first, unsigned second) {
    int fits = *count >= 2;
    *count = 2;
    if (fits) out[0] = first, out[1] = second;
    return fits ? OK : TOO_SMALL;
}

int nvmlDeviceGetSupportedMemoryClocks(Card card, unsigned *count, unsigned *out) {
    NEEDS("min_clock_mhz");
    return list(count, out, 6251, 405);
}

int nvmlDeviceGetSupportedGraphicsClocks(Card card, unsigned memory_mhz, unsigned *count, unsigned *out) {
    NEEDS("min_clock_mhz");
    return list(count, out, get(card, "max_clock_mhz", 0), get(card, "min_clock_mhz", 0));
}

/* Each line of `processes` is a process id and its MiB. An id above any real one stands for another namespace's. */
int nvmlDeviceGetComputeRunningProcesses_v3(Card card, unsigned *count, Process *out) {
    NEEDS("draw_w");
    FILE *file = open_file(card, "processes", "r");
    unsigned room = *count, pid, mib;
    char path[64];
    for (*count = 0; file && fscanf(file, "%u %u", &pid, &mib) == 2;) {
        snprintf(path, sizeof path, "/proc/%u/fd/2", pid); /* gone from a zombie too, as its memory is */
        if (pid <= 1 << 22 && access(path, F_OK)) continue;
        if (*count < room) out[*count] = (Process){pid, (u64)mib << 20, -1, -1};
        ++*count;
    }
    if (file) fclose(file);
    return *count > room ? TOO_SMALL : OK;
}

int nvmlDeviceSetPowerManagementLimit(Card card, unsigned mw) {
    NEEDS("limit_w");
    if (mw < 1000 * get(card, "min_limit_w", 0) || mw > 1000 * get(card, "max_limit_w", 0)) return INVALID;
    return set(card, "limit_w", mw / 1000.0);
}
int nvmlDeviceSetGpuLockedClocks(Card card, unsigned low, unsigned high) { return low > high ? INVALID : set(card, "lock_mhz", high); }
int nvmlDeviceResetGpuLockedClocks(Card card) { return set(card, "lock_mhz", 0); }
