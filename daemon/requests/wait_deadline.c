#include "daemon/requests/wait_deadline.h"

#include <sys/param.h>

/*
 * Planning and reading the cache are quick, so even `first_call: reference` waits for them. It does
 * not wait for a planner to be compiled.
 */
#define PREPARE_TIMEOUT_MS 1000

struct wait_deadline wait_deadline_of(const struct request *request,
                                      const struct decision *decision, bool wait,
                                      uint64_t brief_until_ns)
{
    uint64_t limit_ns = request_wait_limit_ns(request);
    uint64_t prepared_ns = request->started_ns + PREPARE_TIMEOUT_MS * NS_PER_MS;
    struct choice choice = decision->choice;

    if (choice.prepare == CHOICE_NONE && choice.advance == CHOICE_NONE)
        return (struct wait_deadline){0};
    if (wait || decision->match.settings->first_call == FIRST_CALL_WAIT)
        return (struct wait_deadline){limit_ns, true};
    if (decision->match.settings->first_call == FIRST_CALL_AUTO && clock_now_ns() < brief_until_ns)
        return (struct wait_deadline){MIN(limit_ns, brief_until_ns), true};
    if (choice.prepare == CHOICE_NONE ||
        decision->candidates[choice.prepare]->planner->code->state == VARIANT_COMPILING)
        return (struct wait_deadline){0};
    return (struct wait_deadline){MIN(prepared_ns, limit_ns)};
}
