/* A request for a guard's lease: whether the client may run its kernel on a call, and where. */
#include <sys/param.h>

#include "daemon/dispatch/guard_verdict.h"
#include "daemon/monitor/isolated_calls.h"
#include "daemon/requests/handlers.h"
#include "daemon/requests/lease_reply.h"

/* Under a report of a hang, the client's clean calls are counted each time that it asks. */
#define RECHECK_HANG_MS 1000

/* Where no trial can be held, a proof may still come from another device of the same model. */
#define RECHECK_BLOCKED_MS 10000

struct guard_lease_request {
    struct request request;
    struct guard_call call;
    bool repeatable;
    uint64_t proof_until_ns;
};

static uint32_t recheck_ms(const struct guard_decision *decision, const struct route *route)
{
    int64_t expires = decision->expires ? decision->expires : route->expires;

    if (choose_is_unproven(decision->state))
        return LEASE_RECHECK_PENDING_MS;
    if (decision->retry_ns)
        return (uint32_t)MAX(clock_ms_until(decision->retry_ns), LEASE_RECHECK_PENDING_MS);
    if (decision->state == CANDIDATE_BLOCKED)
        return RECHECK_BLOCKED_MS;
    if (route->is_hang)
        return RECHECK_HANG_MS;
    return expires ? lease_reply_ms_until(expires) : 0;
}

static void send_lease(struct guard_lease_request *ask, struct guard_decision *decision,
                       const struct route *route)
{
    struct client *client = ask->request.client;
    Ovd__Settings settings = guard_decide_settings(decision);
    Ovd__Lease lease = OVD__LEASE__INIT;

    lease.route = route->name;
    lease.settings = &settings;
    lease.needs_trial = decision->state == CANDIDATE_UNTRIED;
    lease.blocked = decision->state == CANDIDATE_BLOCKED || decision->keeps_failing;
    lease.recheck_ms = recheck_ms(decision, route);
    if (route->kind != ROUTE_DECLINED) {
        lease.class_id = ask->call.class_id;
        lease.variant = ask->call.variant;
        lease.launch_timeout_ms = settings.launch_timeout_ms;
        lease.suspect = route->suspect;
        lease.notes = decision->range->notes;
    }
    client->server->dispatcher->counters.leases += route->kind == ROUTE_LEASED;
    isolated_calls_watch(client, &ask->call, route->is_hang);
    lease_reply_send(&ask->request, lease, &ask->call.shape, ask->call.device, &decision->outcome,
                     -1);
}

static bool awaits_disk(struct guard_lease_request *ask, const struct outcome *outcome,
                        const struct route *route)
{
    return ((*outcome->denial || route->reported) && request_awaits_store(&ask->request)) ||
           (route->kind == ROUTE_LEASED &&
            lease_reply_awaits_proof(&ask->request, false, &ask->proof_until_ns));
}

/* Decides afresh each time, so that the answer and the generation sent with it always agree. */
static void resume(struct request *request)
{
    struct guard_lease_request *ask = (struct guard_lease_request *)request;
    struct dispatcher *dispatcher = request->client->server->dispatcher;
    const struct guard_call *call = &ask->call;
    struct guard_decision decision;

    if (!request->client->channel) {
        request_fail_late(request);
        return;
    }
    guard_decide(dispatcher, call, (struct guard_question){request->started_ns, ask->repeatable},
                 &decision);
    guard_verdict_record_refusal(dispatcher, call, &decision);
    if (decision.state == CANDIDATE_READY)
        isolated_calls_add(request->client, call);

    struct route route = guard_decide_route(dispatcher, call, &decision);
    if (route.kind == ROUTE_ISOLATED)
        route = lease_reply_isolate(request->client, route, &call->override, call->class_id,
                                    call->device, &decision.outcome);
    if (!awaits_disk(ask, &decision.outcome, &route))
        send_lease(ask, &decision, &route);
    guard_decide_release(&decision);
}

int guard_lease_ask(struct incoming *in, struct error *err)
{
    static const struct request_kind KIND = {sizeof(struct guard_lease_request), resume};
    const Ovd__AskLease *message = in->message->ask_lease;
    struct guard_call call;

    if (message->call)
        return error_set(err, ERR_INVALID, "give either `call` or `guard`, not both");
    if (guard_call_decode(in->client->server->dispatcher, message->guard, in->client->peer.uid,
                          &call, err))
        return err->code;

    struct guard_lease_request *ask = request_new(in, &KIND);
    ask->call = call;
    ask->repeatable = message->repeatable;
    resume(&ask->request);
    return 0;
}
