/* A client asks whether it may go on using a kernel that the daemon would no longer choose. */
#include "daemon/dispatch/denials.h"
#include "daemon/supervisor/decode.h"
#include "daemon/supervisor/handlers.h"
#include "daemon/wire.h"

static bool is_allowed(struct dispatcher *dispatcher, uid_t user, const Ovd__CheckLease *message,
                       const struct decoded_run *decoded)
{
    const struct override *override =
        registry_find(dispatcher_registry(dispatcher), message->override);
    struct shape shape = shape_of(&decoded->call);
    struct suspect suspect = {override, message->variant, .machine = &dispatcher->machine,
                              decoded->device, &shape};
    struct verdict verdict;
    struct origin origin = dispatcher_origin(dispatcher, decoded->device, user);
    struct denylist *denylist = denials_now(dispatcher);

    return override && override->op == shape.op &&
           !denylist_find_ban(denylist, override, &shape, &origin, &verdict) &&
           !denylist_find(denylist, &suspect, &verdict);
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
