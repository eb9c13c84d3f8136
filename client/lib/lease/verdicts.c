/* ovd_await_verdicts: asking again, and waiting, for each lease that is not the last word. */
#include "base/clock.h"
#include "client/lib/lease/ask.h"
#include "client/lib/lease/client_leases.h"

static bool is_unsettled(ovd_client *client, const struct lease *lease)
{
    return lease->form.purpose == FORM_FOR_OVERRIDE &&
           lessee_standing(client, lease, OVD_CALL_WAIT, clock_now_ns()) != STANDING_GOOD;
}

/* The caller has chosen to wait, so even a daemon that was silent is asked. */
static int ask_again(struct task *task, const struct lease *old, bool wait, bool *pending)
{
    const struct site_kind *kind = old->site.kind;
    struct lease *fresh = NULL;

    if (kind->enter(&old->site, &task->err))
        return task->err.code;

    int rc = lease_create(task, &old->form, kind, &fresh);
    uint64_t flags = (wait ? OVD_CALL_WAIT : 0) | (old->repeatable ? OVD_CALL_REPEATABLE : 0);
    if (!rc && ask_for(task, fresh, (struct ask_terms){flags}))
        rc = ERR_NO_DAEMON;
    *pending = rc || fresh->pending;
    kind->leave();
    lease_drop(fresh);
    return rc;
}

/* Leaves in the list those that are still pending, and those that it had no time for. */
static int ask_all(struct task *task, struct lease_list *list, bool wait, uint64_t least_ms)
{
    size_t kept = 0;
    int rc = 0;

    for (size_t i = 0; i < list->count; i++) {
        bool pending = true;

        if (!rc && clock_ms_until(task->deadline_ns) > least_ms)
            rc = ask_again(task, list->leases[i], wait, &pending);
        if (pending)
            list->leases[kept++] = list->leases[i];
        else
            lease_drop(list->leases[i]);
    }
    list->count = kept;
    return rc;
}

int ovd_await_verdicts(ovd_client *client, int timeout_ms)
{
    struct lease_list list;
    struct task task;

    if (task_begin(&task, client, timeout_ms) || lessee_select(&task, is_unsettled, &list))
        return task_end(&task, task.err.code);

    /* The first round sets every compile going, so that they run side by side. */
    uint64_t half_ms = (uint64_t)timeout_ms / 2;
    int rc =
        ask_all(&task, &list, false, half_ms < ASK_LEAST_WAIT_MS ? half_ms : ASK_LEAST_WAIT_MS);
    if (!rc)
        rc = ask_all(&task, &list, true, ASK_LEAST_WAIT_MS);
    if (!rc && list.count)
        rc = task_fail(&task, ERR_TIMEOUT, "%zu shapes have no verdict yet", list.count);
    lessee_drop_list(&list);
    return task_end(&task, rc);
}
