/* A buffer's address in this process. The driver may be slow, so the lock is not held for it. */
#pragma once

#include "ovd.h"

/* Undoes ovd_buffer_map, if that was called. No other thread may have the buffer. */
void mapping_release(const ovd_buffer *buffer);
