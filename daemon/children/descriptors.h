/*
 * How the supervisor shares out RLIMIT_NOFILE, so that nothing a client holds can keep an operator
 * out, or stop the daemon from opening a file or starting a child.
 *
 * Connections, children and compiled code each have a share, and are counted against it. Every
 * other descriptor that the daemon holds for a client, such as a buffer, is renumbered to lie above
 * those shares. Linux always gives out the lowest free number, so the low numbers stay available.
 */
#pragma once

#include "base/error.h"

#define DESCRIPTORS_MAX_CLIENTS 576

struct descriptor_shares {
    unsigned limit;
    unsigned children; /* processes other than executors, which take two descriptors each */
    unsigned clients;
    unsigned operators; /* connections beyond those of `clients` */
    unsigned http;
    unsigned code;
    unsigned unread;                /* sent to clients, and still in their sockets */
    int first_ledger, first_buffer; /* the lowest numbers that these may have */
};

/*
 * Sets aside what is open by now, and room for each device's executor and backup. The supervisor
 * calls it once, when it has opened its own files.
 */
void descriptors_count_fixed(int device_count);

/* Computed from the current limit at each call, since prlimit can change it. */
struct descriptor_shares descriptors_shares(void);

/* Closes `fd` and returns a copy numbered `first` or above, or ERR_LIMIT if none is free. */
int descriptors_keep(int fd, int first, struct error *err);
