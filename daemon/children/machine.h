/* What the daemon runs on: the back end, its devices and the compilers, as the probe found them. */
#pragma once

#include <stdbool.h>
#include <uv.h>

#include "base/error.h"
#include "kernels/contract/backend.h"
#include "ovd_override.h"
#include "proto/frame.h"

#define MACHINE_MAX_DEVICES WIRE_MAX_DEVICES
#define MACHINE_MIN_SM 80
#define MACHINE_OLD_DRIVER_BYTES 96

#define MACHINE_WHY_MPS \
    "the GPU is shared through MPS, where a fault on trial could end every job on it"
#define MACHINE_WHY_EXCLUSIVE \
    "the GPU is in exclusive-process mode, so no trial can be held beside a job"

struct device {
    int index;       /* in machine.devices */
    unsigned number; /* CUDA's ordinal, or the N of hostN */
    char name[48];
    char model[96];
    char arch[24];
    struct ovd_target target;
    bool is_exclusive, is_under_mps;           /* as they were when the daemon started */
    char old_driver[MACHINE_OLD_DRIVER_BYTES]; /* see machine_describe_old_driver */
};

struct compiler_info {
    char version[96];
    char identity[64];
    char headers_identity[64]; /* NVRTC's: that of the standard and toolkit headers */
    char problem[256];
    int cuda_version; /* NVRTC's, as 1000 × major + 10 × minor; otherwise 0 */
};

struct machine {
    enum backend backend;
    char why_host[256]; /* set when `auto` found no GPU to use */
    struct device devices[MACHINE_MAX_DEVICES];
    int device_count;
    struct compiler_info cc, nvrtc;
    char driver[32];
    int driver_version;       /* as 1000 × major + 10 × minor */
    const char *sandbox;      /* "full", "partial" or "none" */
    char sandbox_reason[192]; /* what Linux lacks; empty if the sandbox is full */
};

enum machine_choice { MACHINE_AUTO, MACHINE_CUDA, MACHINE_HOST };

/* Runs the loop until the child has answered. `devices` is a list with commas, or NULL for all. */
int machine_probe(uv_loop_t *loop, enum machine_choice choice, const char *devices,
                  struct machine *machine, struct error *err);

/* If the driver is older than NVRTC, writes a sentence with both versions. Else writes "". */
void machine_describe_old_driver(int driver_version, int nvrtc_version,
                                 char out[MACHINE_OLD_DRIVER_BYTES]);

/* `name` is a device's name or number. An empty one means the first device. */
int machine_find_device(const struct machine *machine, const char *name,
                        const struct device **device, struct error *err);
