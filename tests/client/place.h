/* A test's own memory and streams: the host's or, if fixture_backend() is cuda, a GPU's. */
#pragma once

#include "tests/client/fixture.h"

#define PLACE_EXIT_SKIPPED 77

/* Call it first in main. If there is no such GPU it says so, and gives false. */
bool place_open(void);

bool place_is_gpu(void);
int64_t place_gpu(void);      /* for ovd_call */
void *place_new_stream(void); /* it does not wait for the default stream; NULL on the host */

/* Aligned to 256 bytes, and kept until the test ends. For the test's own thread. */
void *place_allocate(size_t bytes);

/* Each waits for the stream. They make no assertion, so any thread or child may call them. */
bool place_put(void *to, const void *from, size_t bytes, void *stream);
bool place_get(void *to, const void *from, size_t bytes, void *stream);

int place_teardown(void **state);

#define lease_test(test) cmocka_unit_test_setup_teardown(test, fixture_setup, place_teardown)
