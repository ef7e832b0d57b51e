/* Two GPUs whose readings are the files $FAKE_NVML/<gpu>.<name>. See nvml.py. */
#include <stdio.h>
#include <stdlib.h>

typedef unsigned long long u64;
enum { OK = 0, NOT_SUPPORTED = 3, NO_DRIVER = 9, TIMEOUT = 10, LOST = 15 };
static int devices[2] = {0, 1};
static u64 xids_told[2];

static int load(int *gpu, const char *name, u64 *value) {
    char path[4096];
    snprintf(path, sizeof path, "%s/%d.%s", getenv("FAKE_NVML"), *gpu, name);
    FILE *file = fopen(path, "r");
    int found = file && fscanf(file, "%llu", value) == 1;
    if (file) fclose(file);
    return found ? OK : NOT_SUPPORTED;
}

static int get(int *gpu, const char *name, u64 *value) {
    u64 lost = 0;
    load(gpu, "lost", &lost);
    return lost == 1 ? LOST : lost ? lost : load(gpu, name, value);
}

static int get32(int *gpu, const char *name, unsigned *value) {
    u64 wide = 0;
    int result = get(gpu, name, &wide);
    *value = wide;
    return result;
}

static int hold(int held) {
    char path[4096];
    snprintf(path, sizeof path, "%s/held", getenv("FAKE_NVML"));
    if (held) fclose(fopen(path, "w")); else remove(path);
    return OK;
}

int nvmlInitWithFlags(unsigned flags) { u64 _; return load(devices, "no_driver", &_) ? hold(1) : NO_DRIVER; }
int nvmlShutdown(void) { return hold(0); }
int nvmlDeviceGetCount_v2(unsigned *count) { *count = 2; return OK; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, int **gpu) { u64 _; return get(*gpu = devices + index, "lost", &_); }
int nvmlDeviceGetUUID(int *gpu, char *text, unsigned size) { snprintf(text, size, "GPU-fake-%d", *gpu); return OK; }
int nvmlDeviceGetName(int *gpu, char *text, unsigned size) { snprintf(text, size, "Fake GPU"); return OK; }
int nvmlDeviceGetUtilizationRates(int *gpu, unsigned *rates) { return get32(gpu, "utilization", rates); }
int nvmlDeviceGetPowerUsage(int *gpu, unsigned *value) {
    u64 error;
    return load(gpu, "power_error", &error) ? get32(gpu, "power", value) : error;
}
int nvmlDeviceGetEnforcedPowerLimit(int *gpu, unsigned *value) { return get32(gpu, "power_limit", value); }
int nvmlDeviceGetTotalEnergyConsumption(int *gpu, u64 *value) { return get(gpu, "energy", value); }

int nvmlDeviceGetTotalEccErrors(int *gpu, int uncorrected, int counter, u64 *value) {
    return get(gpu, uncorrected ? "uncorrected" : "corrected", value);
}

int nvmlDeviceGetRemappedRows(int *gpu, unsigned *corrected, unsigned *uncorrected, unsigned *pending, unsigned *failed) {
    *corrected = *failed = 0;
    get32(gpu, "remap_pending", pending);
    return get32(gpu, "remapped", uncorrected);
}

#ifdef OLD_DRIVER
int nvmlDeviceGetTemperature(int *gpu, int sensor, unsigned *value) { return get32(gpu, "temperature", value); }
int nvmlDeviceGetCurrentClocksThrottleReasons(int *gpu, u64 *value) { return get(gpu, "throttle", value); }
int nvmlDeviceGetMemoryInfo(int *gpu, u64 *memory) { get(gpu, "total", memory); return get(gpu, "used", memory + 2); }
#else
int nvmlDeviceGetTemperatureV(int *gpu, unsigned *fields) { return get32(gpu, "temperature", fields + 2); }
int nvmlDeviceGetCurrentClocksEventReasons(int *gpu, u64 *value) { return get(gpu, "throttle", value); }
int nvmlDeviceGetMemoryInfo_v2(int *gpu, u64 *memory) { get(gpu, "total", memory + 1); return get(gpu, "used", memory + 4); }

struct field { unsigned id, scope; long long time, latency; unsigned type, result, value; };

int nvmlDeviceGetFieldValues(int *gpu, int count, struct field *field) {
    field->result = get32(gpu, "recovery_action", &field->value);
    return OK;
}

int nvmlEventSetFree(void *set) { return OK; }
int nvmlEventSetCreate(void **set) { *set = devices; return OK; }
int nvmlDeviceRegisterEvents(int *gpu, u64 types, void *set) { return OK; }

struct event { int *gpu; u64 type, data; };

int nvmlEventSetWait_v2(void *set, struct event *event, unsigned timeout) {
    for (int index = 0; index < 2; index++) {
        u64 count = 0;
        load(devices + index, "xids", &count);
        if (xids_told[index] < count) {
            xids_told[index]++;
            event->gpu = devices + index;
            return load(event->gpu, "xid", &event->data);
        }
    }
    return TIMEOUT;
}
#endif
