#include "daemon/requests/wait_deadline.h"

#include <sys/param.h>

/*
 * Planning and reading the cache are quick, so even `first_call: reference` waits for them. It does
 * not wait for a planner to be compiled.
 */
#define PREPARE_PATIENCE_MS 1000

struct patience patience_of(const struct request *request, const struct decision *decision,
                            bool wait, uint64_t brief_until_ns)
{
    uint64_t last_call_ns = request_last_call_ns(request);
    uint64_t prepared_ns = request->started_ns + PREPARE_PATIENCE_MS * NS_PER_MS;
    struct choice choice = decision->choice;

    if (choice.prepare == CHOICE_NONE && choice.advance == CHOICE_NONE)
        return (struct patience){0};
    if (wait || decision->match.settings->first_call == FIRST_CALL_WAIT)
        return (struct patience){last_call_ns, true};
    if (decision->match.settings->first_call == FIRST_CALL_AUTO && clock_now_ns() < brief_until_ns)
        return (struct patience){MIN(last_call_ns, brief_until_ns), true};
    if (choice.prepare == CHOICE_NONE ||
        decision->attempts[choice.prepare]->planning->code->state == VARIANT_COMPILING)
        return (struct patience){0};
    return (struct patience){MIN(prepared_ns, last_call_ns)};
}
