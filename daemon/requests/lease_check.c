/* A request to know if a client may keep using a kernel that the daemon would not choose today. */
#include "daemon/dispatch/call_candidate.h"
#include "daemon/dispatch/decode.h"
#include "daemon/dispatch/denials.h"
#include "daemon/requests/handlers.h"

/*
 * `variant` is the one that the client holds. If the call would get a different one today, the held
 * one's plan is unknown, so any denial of its code from a failure on live data counts.
 */
static bool is_denied(struct known_call *known, const struct override *override,
                      const char *variant)
{
    struct dispatcher *dispatcher = known->dispatcher;
    struct denylist *denylist = denials_now(dispatcher);
    struct call_candidate *candidate = known_call_candidate(known, override);
    struct denial_target target = {override, variant, .machine = &dispatcher->machine,
                                   known->device, &known->shape};
    struct origin origin = dispatcher_origin(dispatcher, known->device, known->user);
    struct denial_brief brief;

    if (candidate->variant && strcmp(candidate->variant->hash, variant) == 0)
        return call_candidate_is_denied(candidate);
    return denylist_find_ban(denylist, override, &known->shape, &origin, &brief) ||
           denylist_find(denylist, &target, &brief) ||
           denylist_find_by_code(denylist, &target, NULL, NULL, &brief);
}

int lease_check_begin(struct incoming *in, struct error *err)
{
    struct dispatcher *dispatcher = in->client->server->dispatcher;
    const Ovd__CheckLease *message = in->message->check_lease;
    Ovd__LeaseChecked checked = OVD__LEASE_CHECKED__INIT;
    struct decoded_run decoded;

    if (!in->client->token)
        return error_set(err, ERR_INVALID, "a client must enrol before it checks a lease");
    if (!message->call)
        return error_set(err, ERR_INVALID, "the request to check a lease has no call");
    if (decode_without_buffers(&dispatcher->machine, message->call, &decoded, err))
        return err->code;

    const struct override *override =
        registry_find(dispatcher_registry(dispatcher), message->override);
    if (override && override->op == decoded.call.op) {
        struct known_call *known =
            known_call_get(dispatcher, &decoded.call, decoded.device, in->client->peer.uid);

        checked.allowed = !is_denied(known, override, message->variant);
        known_call_release(known);
    }
    checked.generation = atomic_load(dispatcher->generation.number);
    client_reply(in->client, in->message->id, REPLY(LEASE_CHECKED, lease_checked, &checked), -1);
    return 0;
}
