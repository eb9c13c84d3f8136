/* A job's rms_norm as a call of ovd_dispatch, on the test's own memory and a stream of its own. */
#pragma once

#include "tests/client/job.h"
#include "tests/client/place.h"

#define NORM_WORKSPACE_BYTES 1024

/* It points into itself, so it must not be moved. */
struct norm {
    struct job job; /* has the client, the sizes and eps */
    struct job_data copy;
    char *memory; /* a struct job_data, with 16 bytes to spare */
    char *workspace;
    struct ovd_view views[JOB_TENSORS];
    struct ovd_call call;
    struct ovd_call_result result;

    int allocations; /* calls of `allocate`, which gives `workspace` or the output's usual place */
    uint64_t allocated_bytes;
};

void norm_init(struct norm *norm, ovd_client *client);

/* These make no assertion, so any thread or child may call them. */

/* Points the tensors at other memory, without copying their contents. */
void norm_move(struct norm *norm, char *memory);

/*
 * Each writes new inputs, and outputs that are surely wrong. The second adds the value that
 * triggers the overrides in tests/faulty.
 */
bool norm_fill(struct norm *norm, unsigned seed);
bool norm_fill_with_magic(struct norm *norm);

int norm_dispatch(struct norm *norm, int timeout_ms);
bool norm_is_right(struct norm *norm);
bool norm_is_untouched(struct norm *norm);

/* Fills the tensors and calls. Returns the route, or -1 for an error or the wrong outputs. */
int norm_route(struct norm *norm);

/* As norm_route, with OVD_CALL_WAIT. */
int norm_final_route(struct norm *norm);

/* `by` is "reference" or an override's name without its back end. NULL matches anything. */
void norm_check(struct norm *norm, int route, int expected, const char *by, const char *reason,
                const char *file, int line);

#define assert_served(norm, route, by) \
    norm_check(norm, norm_route(norm), route, by, NULL, __FILE__, __LINE__)
#define assert_comes_to_serve(norm, route, by) \
    norm_check(norm, norm_final_route(norm), route, by, NULL, __FILE__, __LINE__)
#define assert_declined(norm, reason) \
    norm_check(norm, norm_route(norm), OVD_DECLINED, NULL, reason, __FILE__, __LINE__)
