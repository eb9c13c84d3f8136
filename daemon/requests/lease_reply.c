#include "daemon/requests/lease_reply.h"

#include <stdlib.h>
#include <sys/param.h>

#include "base/text.h"
#include "daemon/monitor/ledger_snapshot.h"
#include "daemon/monitor/monitor.h"
#include "proto/reason.h"

#define PROOF_WAIT_MS 500

/* Denials end by time(), which may lag this clock, so the result has a floor to avoid a spin. */
uint32_t lease_reply_ms_until(int64_t expires)
{
    struct timespec now;

    clock_gettime(CLOCK_REALTIME, &now);
    int64_t ms = (expires - now.tv_sec) * 1000 - now.tv_nsec / (int64_t)NS_PER_MS;
    if (ms < LEASE_RECHECK_PENDING_MS)
        return LEASE_RECHECK_PENDING_MS;
    return ms < UINT32_MAX ? (uint32_t)ms : UINT32_MAX;
}

static bool holds_lease(const struct client *client, const char *class_id)
{
    struct ledger_snapshot snapshot = ledger_snapshot_read(client->ledger);
    bool holds = false;

    for (size_t i = 0; !holds && i < snapshot.count; i++)
        holds = snapshot.list[i].leased_shapes && strcmp(snapshot.list[i].class_id, class_id) == 0;
    free(snapshot.list);
    return holds;
}

struct route lease_reply_isolate(const struct client *client, struct route route,
                                 const struct override *override, const char *class_id,
                                 const struct device *device, struct outcome *outcome)
{
    if (route.provisional && holds_lease(client, class_id))
        return (struct route){ROUTE_LEASED, "leased", .suspect = route.suspect};
    if (device->is_exclusive) {
        decide_fall_back(outcome, override, REASON_UNSUPPORTED,
                         "it must run isolated, and the GPU is in exclusive-process mode", "");
        return (struct route){ROUTE_DECLINED, "declined", .expires = route.expires};
    }
    if (!*outcome->detail)
        text_copy(outcome->detail, sizeof outcome->detail, route.why);
    return route;
}

bool lease_reply_awaits_proof(struct request *request, bool wait, uint64_t *until_ns)
{
    const struct dispatcher *dispatcher = request->client->server->dispatcher;
    uint64_t now_ns = clock_now_ns();

    if (!store_busy_until_ns(dispatcher->proofs) ||
        (!wait && dispatcher->machine.backend != BACKEND_HOST))
        return false;
    if (!*until_ns)
        *until_ns = MIN(now_ns + PROOF_WAIT_MS * NS_PER_MS, request_wait_limit_ns(request));
    if (now_ns >= *until_ns)
        return false;
    request_wait(request, *until_ns);
    return true;
}

void lease_reply_send(struct request *request, Ovd__Lease lease, const struct shape *shape,
                      const struct device *device, struct outcome *outcome, int fd)
{
    struct dispatcher *dispatcher = request->client->server->dispatcher;
    Ovd__Outcome message = decide_message(outcome, device);
    struct activity_row *row = activity_record(
        &monitor_of(request->client)->activity, shape,
        &(struct activity_usage){outcome->served_by, outcome->reason, lease.class_id});
    char keys[SHAPE_TEXT_BYTES];

    if (!row->first_lease_ns)
        row->first_lease_ns = request->started_ns;
    lease.outcome = &message;
    lease.shape_class = shape_format(&row->class, keys);
    lease.decline_id = *lease.class_id ? "" : row->id;
    lease.generation = atomic_load(dispatcher->generation.number);
    request_reply(request, REPLY(LEASE, lease, &lease), fd);
    if (*outcome->denial)
        denylist_count_hit(&dispatcher->denylist, outcome->denial);
}
