/* The daemon's command line. */
#pragma once

#include "daemon/children/machine.h"

#define OPTIONS_MAX_FOLDERS 64

/* Paths are NULL where the default applies. */
struct options {
    const char *socket, *state, *policy;
    char *override_folders[OPTIONS_MAX_FOLDERS];
    size_t override_folder_count;
    enum machine_choice backend;
    const char *devices, *group;
    uint64_t idle_exit_ms, reference_timeout_ms, stall_timeout_ms, spin_ns;
    uint64_t idle_stop_ms; /* 0 for never */
    uint64_t cache_limit_bytes, client_memory_bytes, gpu_memory_bytes;
    struct sockaddr_storage http; /* AF_UNSPEC for none */
    bool answered;                /* --help or --version was given, and has been printed */
};

int options_parse(int argc, char **argv, struct options *options, struct error *err);
