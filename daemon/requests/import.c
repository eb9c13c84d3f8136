/* A request to import denials and shapes. The reply waits until the disk has the denials. */
#include "daemon/denials/import.h"
#include "base/log.h"
#include "base/text.h"
#include "daemon/common/event.h"
#include "daemon/dispatch/denials.h"
#include "daemon/dispatch/foreign_denial.h"
#include "daemon/monitor/monitor.h"
#include "daemon/requests/handlers.h"

struct import_request {
    struct request request;
    Ovd__Imported counts;
};

static void resume(struct request *request)
{
    Ovd__Imported *counts = &((struct import_request *)request)->counts;
    const char *problem = store_problem(request->client->server->dispatcher->denylist.store);

    if (request_awaits_store(request))
        return;
    if (problem && counts->denials_added + counts->denials_known)
        counts->warning = (char *)problem;
    request_reply(request, REPLY(IMPORTED, imported, counts), -1);
}

static void import_denial(struct dispatcher *dispatcher, Ovd__Denial denial, Ovd__Imported *counts)
{
    char id[STORE_ID_BYTES];
    struct error ignored;

    import_check(&denial, id, &ignored);
    denial.id = id;

    enum denylist_merged merged =
        denylist_merge(denials_now(dispatcher), &denial, &dispatcher->machine);
    counts->denials_added += merged == MERGED_ADDED;
    counts->denials_foreign += merged == MERGED_ADDED && foreign_denial_why(dispatcher, &denial);
    counts->denials_known += merged == MERGED_KNOWN;
    counts->denials_expired += merged == MERGED_EXPIRED;
    counts->denials_lifted += merged == MERGED_LIFTED;
}

static void import_shape(struct activity *activity, const Ovd__KnownShape *known,
                         Ovd__Imported *counts)
{
    struct error ignored;
    struct shape shape;

    if (activity_parse(known, &shape, &ignored) || activity_find(activity, &shape))
        counts->shapes_known++;
    else if (activity_add(activity, &shape))
        counts->shapes_added++;
    else
        counts->shapes_skipped++;
}

/* The message's denials and shapes must have been checked. */
static void import_all(struct client *client, const Ovd__Import *message, Ovd__Imported *counts)
{
    struct monitor *monitor = monitor_of(client);
    char author[CLIENT_AUTHOR_BYTES];

    for (size_t i = 0; i < message->n_denials; i++)
        import_denial(monitor->dispatcher, *message->denials[i], counts);
    for (size_t i = 0; i < message->n_shapes; i++)
        import_shape(&monitor->activity, message->shapes[i], counts);
    dispatcher_wake(monitor->dispatcher);
    client->imported += counts->denials_added;
    if (client->imported && !message->more) {
        denials_link_to_code(monitor->dispatcher, false);
        log_event("info", EVENT_IMPORT, "", "denials imported: %zu, by %s", client->imported,
                  client_describe_author(client, message->by, author));
        client->imported = 0;
    }
}

static int check_denial(const struct registry *registry, const Ovd__Denial *denial,
                        struct error *err)
{
    const struct override *override = registry_find(registry, denial->override);
    char id[STORE_ID_BYTES];

    if (import_check(denial, id, err))
        return err->code;
    if (override && strcmp(override->op->name, denial->op) != 0)
        return error_set(err, ERR_INVALID, "%s is an override of %s, not of %s", override->name,
                         override->op->name, denial->op);
    return 0;
}

/* Replies and gives true if a denial is invalid. A reply can say which one, and an error cannot. */
static bool refuses_a_denial(const struct incoming *in)
{
    const Ovd__Import *message = in->message->import_entries;
    Ovd__Imported refusal = OVD__IMPORTED__INIT;
    const struct registry *registry = dispatcher_registry(in->client->server->dispatcher);
    struct error why;

    for (; refusal.invalid_index < message->n_denials; refusal.invalid_index++) {
        if (check_denial(registry, message->denials[refusal.invalid_index], &why)) {
            refusal.invalid = text_sanitize(why.message, false);
            client_reply(in->client, in->message->id, REPLY(IMPORTED, imported, &refusal), -1);
            return true;
        }
    }
    return false;
}

int import_begin(struct incoming *in, struct error *err)
{
    static const struct request_kind KIND = {sizeof(struct import_request), resume};
    const Ovd__Import *message = in->message->import_entries;
    struct shape shape;

    for (size_t i = 0; i < message->n_shapes; i++) {
        if (activity_parse(message->shapes[i], &shape, err))
            return err->code;
    }
    if (refuses_a_denial(in))
        return 0;

    struct import_request *import = request_new(in, &KIND);
    ovd__imported__init(&import->counts);
    if (!message->check_only)
        import_all(in->client, message, &import->counts);
    resume(&import->request);
    return 0;
}
