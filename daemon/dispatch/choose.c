#include "daemon/dispatch/choose.h"

#include "proto/reason.h"

const char *choose_reason(const struct candidate_status *status)
{
    switch (status->state) {
    case CANDIDATE_READY:
        return NULL;
    case CANDIDATE_UNSUPPORTED:
        return REASON_UNSUPPORTED;
    case CANDIDATE_DENIED:
        return status->denial_reason;
    case CANDIDATE_UNWANTED:
        return REASON_UNWANTED;
    default:
        return REASON_PENDING;
    }
}

const char *choose_state_name(enum candidate_state state)
{
    static const char *const STATES[] = {
        [CANDIDATE_PREPARING] = "pending",   [CANDIDATE_UNSUPPORTED] = "unsupported",
        [CANDIDATE_DENIED] = "denied",       [CANDIDATE_NEW] = "new",
        [CANDIDATE_COMPILING] = "compiling", [CANDIDATE_STALLED] = "pending",
        [CANDIDATE_UNTRIED] = "untried",     [CANDIDATE_ON_TRIAL] = "trial",
        [CANDIDATE_READY] = "ready",         [CANDIDATE_BLOCKED] = "pending",
    };

    return STATES[state];
}

struct choice choose(const struct candidate_status *statuses, size_t count, bool reference_only)
{
    struct choice choice = {CHOICE_NONE, NULL, CHOICE_NONE, CHOICE_NONE, CHOICE_NONE};

    for (int i = 0; i < (int)count && choice.serves == CHOICE_NONE; i++) {
        enum candidate_state state = statuses[i].state;

        if (state == CANDIDATE_READY)
            choice.serves = i;
        else if (state != CANDIDATE_UNSUPPORTED && choice.passed_over == CHOICE_NONE)
            choice.passed_over = i;
        if (state == CANDIDATE_PREPARING && choice.prepare == CHOICE_NONE)
            choice.prepare = i;
        /* Compile or try only the best candidate that may yet serve. */
        if (choose_is_unproven(state) && choice.prepare == CHOICE_NONE &&
            choice.advance == CHOICE_NONE)
            choice.advance = i;
        if (state == CANDIDATE_UNWANTED)
            break;
    }
    if (choice.serves == CHOICE_NONE && choice.passed_over == CHOICE_NONE && count)
        choice.passed_over = 0;
    if (choice.passed_over != CHOICE_NONE)
        choice.reason = choose_reason(&statuses[choice.passed_over]);
    else if (choice.serves == CHOICE_NONE)
        choice.reason = reference_only ? REASON_POLICY : REASON_UNSUPPORTED;
    return choice;
}
