/* What the daemon runs on: a back end, its devices and the compilers. A child finds them out. */
#pragma once

#include <stdbool.h>
#include <uv.h>

#include "base/error.h"
#include "kernels/backend.h"
#include "ovd_override.h"
#include "proto/frame.h"

#define MACHINE_MAX_DEVICES WIRE_MAX_DEVICES
#define MACHINE_MIN_SM 80

struct device {
    int index;       /* in machine.devices */
    unsigned number; /* CUDA's ordinal, or the N of hostN */
    char name[48];
    char model[96];
    char arch[24];
    struct ovd_target target;
};

struct compiler_info {
    char version[96];
    char identity[64];
    char problem[256];
};

struct machine {
    enum backend backend;
    char why_host[256]; /* set when `auto` found no GPU to use */
    struct device devices[MACHINE_MAX_DEVICES];
    int device_count;
    struct compiler_info cc, nvrtc;
    char driver[32];
};

enum machine_choice { MACHINE_AUTO, MACHINE_CUDA, MACHINE_HOST };

/* Runs the loop until the child has answered. `devices` is a list with commas, or NULL for all. */
int machine_probe(uv_loop_t *loop, enum machine_choice choice, const char *devices,
                  struct machine *machine, struct error *err);

/* By name or number. An empty name means the first. */
int machine_find_device(const struct machine *machine, const char *name,
                        const struct device **device, struct error *err);
