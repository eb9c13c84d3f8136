#include "daemon/roles/backend/progress.h"

#include "base/clock.h"

static struct executor_shm *shared;

void progress_init(struct executor_shm *shm)
{
    shared = shm;
}

uint64_t progress_mark(enum phase phase)
{
    uint64_t now_ns = clock_now_ns();

    shared->progress = (now_ns & ~SHM_PHASE_MASK) | phase;
    return now_ns;
}

void progress_touch_outputs(void)
{
    shared->outputs = 0;
}
