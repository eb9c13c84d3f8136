#include "daemon/denials/mismatch_reports.h"

#include <sys/param.h>
#include <time.h>

#include "proto/frame.h"

#define CLEAN_CALLS 1000
#define EXPIRY_SECONDS 3600

/* Each repeat multiplies those, so a kernel that is wrong on rare data is audited until it comes.
 */
#define REPEAT_FACTOR 10
#define MAX_FACTOR 1000

#define MEMORY_SECONDS ((int64_t)7 * 24 * 3600)

static uint64_t factor_of(const Ovd__Mismatch *mismatch)
{
    return mismatch->clean_calls_needed / CLEAN_CALLS;
}

void mismatch_reports_add(struct faults *faults, Ovd__Fault fault)
{
    Ovd__Fault *earlier = faults_find_earlier(faults, &fault);
    Ovd__Mismatch mismatch = OVD__MISMATCH__INIT;
    uint64_t factor = 1;

    if (earlier && earlier->mismatch &&
        earlier->mismatch->last_cleared > time(NULL) - MEMORY_SECONDS)
        factor = MIN(factor_of(earlier->mismatch) * REPEAT_FACTOR, MAX_FACTOR);
    mismatch.clean_calls_needed = CLEAN_CALLS * factor;
    fault.mismatch = &mismatch;
    if (!earlier || !faults_is_in_force(earlier) || (earlier->hang && earlier->hang->suspected))
        faults_add(faults, fault, earlier);
    frame_free(earlier);
}

static void end(struct faults *faults, const Ovd__Fault *fault, const char *how)
{
    Ovd__Fault kept = *fault;
    Ovd__Mismatch mismatch = *fault->mismatch;

    mismatch.last_cleared = time(NULL);
    kept.mismatch = &mismatch;
    faults_end(faults, fault, &kept, how);
}

void mismatch_reports_count_clean_call(struct faults *faults, Ovd__Fault *fault)
{
    if (++fault->mismatch->clean_calls < fault->mismatch->clean_calls_needed)
        store_put(faults->store, fault->id, &fault->base, false);
    else
        end(faults, fault, "cleared: the daemon's audits found no wrong result");
}

int64_t mismatch_reports_expire(struct faults *faults, const Ovd__Fault *fault)
{
    int64_t expires = fault->created + (int64_t)(EXPIRY_SECONDS * factor_of(fault->mismatch));

    if (time(NULL) < expires)
        return expires;
    end(faults, fault, "cleared: the wrong result was not confirmed, and its time is up");
    return 0;
}
