/* A client asks whether it may go on using a kernel that the daemon would no longer choose. */
#include "daemon/dispatch/call_candidate.h"
#include "daemon/dispatch/decode.h"
#include "daemon/dispatch/denials.h"
#include "daemon/policy/wire.h"
#include "daemon/requests/handlers.h"

/* Of a variant that this call no longer has, the plan is not known: any live denial of its code
 * counts. */
static bool is_denied(struct entry *entry, const struct override *override, const char *variant)
{
    struct dispatcher *dispatcher = entry->dispatcher;
    struct denylist *denylist = denials_now(dispatcher);
    struct attempt *attempt = entry_attempt(entry, override);
    struct suspect suspect = {override, variant, .machine = &dispatcher->machine, entry->device,
                              &entry->shape};
    struct origin origin = dispatcher_origin(dispatcher, entry->device, entry->user);
    struct verdict verdict;

    if (attempt->variant && strcmp(attempt->variant->hash, variant) == 0)
        return attempt_is_denied(attempt);
    return denylist_find_ban(denylist, override, &entry->shape, &origin, &verdict) ||
           denylist_find(denylist, &suspect, &verdict) ||
           denylist_find_by_code(denylist, &suspect, NULL, NULL, &verdict);
}

static bool is_allowed(struct dispatcher *dispatcher, uid_t user, const Ovd__CheckLease *message,
                       const struct decoded_run *decoded)
{
    const struct override *override =
        registry_find(dispatcher_registry(dispatcher), message->override);

    if (!override || override->op != decoded->call.op)
        return false;

    struct entry *entry = entry_get(dispatcher, &decoded->call, decoded->device, user);
    bool allowed = !is_denied(entry, override, message->variant);
    entry_release(entry);
    return allowed;
}

int lease_check(struct incoming *in, struct error *err)
{
    struct dispatcher *dispatcher = &in->client->daemon->dispatcher;
    const Ovd__CheckLease *message = in->message->check_lease;
    Ovd__LeaseChecked checked = OVD__LEASE_CHECKED__INIT;
    struct decoded_run decoded;

    if (!in->client->token)
        return error_set(err, ERR_INVALID, "a client must enrol before it checks a lease");
    if (!message->call)
        return error_set(err, ERR_INVALID, "the request to check a lease has no call");
    if (decode_without_buffers(&dispatcher->machine, message->call, &decoded, err))
        return err->code;
    checked.allowed = is_allowed(dispatcher, in->client->peer.uid, message, &decoded);
    checked.generation = atomic_load(dispatcher->generation.number);
    client_reply(in->client, in->message->id, REPLY(LEASE_CHECKED, lease_checked, &checked), -1);
    return 0;
}
