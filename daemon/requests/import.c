/* A request to import denials and shapes. The reply waits until the disk has the denials. */
#include "daemon/denials/import.h"
#include "base/log.h"
#include "base/text.h"
#include "daemon/common/event.h"
#include "daemon/dispatch/denials.h"
#include "daemon/server/author.h"
#include "daemon/server/request.h"

struct merging {
    struct request request;
    Ovd__Imported counts;
};

static void resume(struct request *request)
{
    Ovd__Imported *counts = &((struct merging *)request)->counts;
    const char *problem = store_problem(request->client->daemon->dispatcher.denylist.store);

    if (request_awaits_store(request))
        return;
    if (problem && counts->denials_added + counts->denials_known)
        counts->warning = (char *)problem;
    request_reply(request, REPLY(IMPORTED, imported, counts), -1);
}

static void merge_denial(struct dispatcher *dispatcher, Ovd__Denial denial, Ovd__Imported *counts)
{
    char id[DENIAL_ID_BYTES];
    struct error ignored;

    import_check(&denial, id, &ignored);
    denial.id = id;

    enum denylist_merged merged =
        denylist_merge(denials_now(dispatcher), &denial, &dispatcher->machine);
    counts->denials_added += merged == MERGED_ADDED;
    counts->denials_foreign += merged == MERGED_ADDED && denials_why_foreign(dispatcher, &denial);
    counts->denials_known += merged == MERGED_KNOWN;
    counts->denials_expired += merged == MERGED_EXPIRED;
    counts->denials_lifted += merged == MERGED_LIFTED;
}

static void merge_shape(struct activity *activity, const Ovd__KnownShape *known,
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

/* Everything in it has been checked. */
static void merge(struct client *client, const Ovd__Import *message, Ovd__Imported *counts)
{
    struct daemon *daemon = client->daemon;
    char author[AUTHOR_BYTES];

    for (size_t i = 0; i < message->n_denials; i++)
        merge_denial(&daemon->dispatcher, *message->denials[i], counts);
    for (size_t i = 0; i < message->n_shapes; i++)
        merge_shape(&daemon->activity, message->shapes[i], counts);
    dispatcher_wake(&daemon->dispatcher);
    client->imported += counts->denials_added;
    if (client->imported && !message->more) {
        denials_link_to_code(&daemon->dispatcher);
        log_event("info", EVENT_IMPORT, "", "denials imported: %zu, by %s", client->imported,
                  author_describe(client, message->by, author));
        client->imported = 0;
    }
}

static int check_denial(const struct registry *registry, const Ovd__Denial *denial,
                        struct error *err)
{
    const struct override *override = registry_find(registry, denial->override);
    char id[DENIAL_ID_BYTES];

    if (import_check(denial, id, err))
        return err->code;
    if (override && strcmp(override->op->name, denial->op) != 0)
        return error_set(err, ERR_INVALID, "%s is an override of %s, not of %s", override->name,
                         override->op->name, denial->op);
    return 0;
}

/* A reply and not an error, so that the client can tell which of its lines it was. */
static bool refuses_a_denial(const struct incoming *in)
{
    const Ovd__Import *message = in->message->import_entries;
    Ovd__Imported refusal = OVD__IMPORTED__INIT;
    const struct registry *registry = dispatcher_registry(&in->client->daemon->dispatcher);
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

int merge_begin(struct incoming *in, struct error *err)
{
    static const struct request_kind KIND = {sizeof(struct merging), resume};
    const Ovd__Import *message = in->message->import_entries;
    struct shape shape;

    for (size_t i = 0; i < message->n_shapes; i++) {
        if (activity_parse(message->shapes[i], &shape, err))
            return err->code;
    }
    if (refuses_a_denial(in))
        return 0;

    struct merging *merging = request_new(in, &KIND);
    ovd__imported__init(&merging->counts);
    if (!message->check_only)
        merge(in->client, message, &merging->counts);
    resume(&merging->request);
    return 0;
}
