/* Requests to list, add, preview and remove denials. A reply waits until the store is written. */
#include <stdlib.h>

#include "base/alloc.h"
#include "base/clock.h"
#include "base/text.h"
#include "daemon/dispatch/denials.h"
#include "daemon/dispatch/foreign_denial.h"
#include "daemon/monitor/client_scan.h"
#include "daemon/monitor/ledger_counts.h"
#include "daemon/policy/pattern.h"
#include "daemon/requests/handlers.h"
#include "kernels/contract/guard_name.h"
#include "proto/frame.h"

#define MAX_DURATION_MS (UINT64_C(86400000) * 36500)

struct deny_request {
    struct request request;
    Ovd__Denials denials;
    bool changed;
    /* The rest is for a ban that is added or previewed. */
    struct override banned; /* only its name and its op */
    struct op_filter pattern;
    struct client_scan holders;
    bool previewing;
    uint64_t ledger_cursor;
};

/* Sets reply->traffic: the classes that the override has served, and that the ban would cover. */
static void list_affected(const struct activity *activity, const char *override,
                          const struct op_filter *pattern, Ovd__Denials *reply)
{
    const struct activity_row *row = NULL;
    char class[SHAPE_TEXT_BYTES];

    reply->traffic = alloc_zeroed(activity->rows.count, sizeof(Ovd__Traffic *));
    while ((row = activity_next(activity, row))) {
        const struct activity_override *served = activity_find_override(row, override);
        enum pattern_cover cover = served ? pattern_covers(pattern, &row->class) : COVERS_NONE;

        if (cover == COVERS_NONE)
            continue;

        Ovd__Traffic *traffic = reply->traffic[reply->n_traffic++] =
            alloc_zeroed(1, sizeof *traffic);
        ovd__traffic__init(traffic);
        traffic->op = alloc_string(row->class.op->name);
        traffic->shape_class = alloc_string(shape_format(&row->class, class));
        traffic->calls = served->calls;
        traffic->seen = served->seen;
        traffic->partly = cover == COVERS_SOME;
    }
}

/* True while a preview is still reading the clients' ledgers, which count their leased calls. */
static bool preview_awaited(struct deny_request *pending)
{
    struct monitor *monitor = monitor_of(pending->request.client);

    if (!pending->previewing)
        return false;
    if (!ledger_counts_step(monitor, &pending->ledger_cursor)) {
        request_wait(&pending->request, clock_now_ns());
        return true;
    }
    pending->previewing = false;
    list_affected(&monitor->activity, pending->denials.denials[0]->override, &pending->pattern,
                  &pending->denials);
    return false;
}

static void resume(struct request *request)
{
    struct deny_request *pending = (struct deny_request *)request;
    const char *problem = store_problem(request->client->server->dispatcher->denylist.store);

    if (preview_awaited(pending) || client_scan_awaited(&pending->holders, request) ||
        request_awaits_store(request))
        return;
    pending->denials.n_holders = pending->holders.count;
    pending->denials.holders = pending->holders.clients;
    if (problem && pending->changed)
        pending->denials.warning = (char *)problem;
    request_reply(request, REPLY(DENIALS, denials, &pending->denials), -1);
}

static void release(struct request *request)
{
    struct deny_request *pending = (struct deny_request *)request;

    for (size_t i = 0; i < pending->denials.n_traffic; i++)
        frame_free(pending->denials.traffic[i]);
    free(pending->denials.traffic);
    denylist_free_page(&pending->denials);
    client_scan_clear(&pending->holders);
    matcher_clear_filter(&pending->pattern);
}

/* Takes ownership of the page. The caller must then resume the request. */
static struct deny_request *begin_reply(const struct incoming *in, const Ovd__Denials *page,
                                        bool changed)
{
    static const struct request_kind KIND = {sizeof(struct deny_request), resume, release};
    struct deny_request *pending = request_new(in, &KIND);

    pending->denials = *page;
    pending->changed = changed;
    if (changed)
        dispatcher_wake(in->client->server->dispatcher);
    return pending;
}

int deny_list(struct incoming *in, struct error *err)
{
    const Ovd__ListDenials *message = in->message->list_denials;
    struct dispatcher *dispatcher = in->client->server->dispatcher;
    Ovd__Denials page = OVD__DENIALS__INIT;

    (void)err;
    if (message->scripts)
        denylist_page_with_scripts(
            denials_now(dispatcher), message->prefix, message->after,
            client_is_privileged(in->client) ? DENYLIST_ANY_USER : in->client->peer.uid, &page);
    else
        denylist_page(denials_now(dispatcher), message->prefix, message->after, &page);
    for (size_t i = 0; i < page.n_denials; i++) {
        const char *why = foreign_denial_why(dispatcher, page.denials[i]);
        if (why)
            page.denials[i]->foreign = alloc_string(why);
    }
    resume(&begin_reply(in, &page, false)->request);
    return 0;
}

static int unknown_override(const struct registry *registry, const char *name, struct error *err)
{
    char known[ERROR_MESSAGE_BYTES * 3 / 4] = "";

    for (size_t i = 0; i < registry->count; i++)
        text_append_item(known, sizeof known, registry->overrides[i]->name);
    error_format(err, ERR_NOT_FOUND, "unknown override '%.80s': expected %s", name, known);
    return guard_name_suggest(name, err);
}

/* Finds the op of the override or guard that `text` names. A guard need not have been met. */
static int find_op(const struct monitor *monitor, const char *text, const struct op **op,
                   struct error *err)
{
    const struct registry *registry = dispatcher_registry(monitor->dispatcher);
    const char *name = guard_name_bare(text);
    const struct override *override = registry_find(registry, name);

    if (guard_name_explicit(text))
        return override ? error_set(err, ERR_INVALID, "'%s' is an override, not a guard", name)
                        : guard_op_find(name, op, err);
    if (override) {
        *op = override->op;
        return 0;
    }
    if ((bans_resembles_override(registry, name) && !activity_has_op(&monitor->activity, name)) ||
        guard_op_find(name, op, err))
        return unknown_override(registry, name, err);
    return 0;
}

static int check_note(const char *note, struct error *err)
{
    if (strlen(note) > DENYLIST_NOTE_LIMIT_BYTES)
        return error_set(err, ERR_LIMIT, "the note has %zu bytes: the limit is %d", strlen(note),
                         DENYLIST_NOTE_LIMIT_BYTES);
    return 0;
}

/* Adds a ban. A preview takes the same steps, but does not store it. */
int deny_add(struct incoming *in, struct error *err)
{
    bool preview = in->message->body_case == OVD__REQUEST__BODY_PREVIEW_DENIAL;
    const Ovd__AddDenial *message = preview ? in->message->preview_denial : in->message->add_denial;
    struct dispatcher *dispatcher = in->client->server->dispatcher;
    const struct monitor *monitor = monitor_of(in->client);
    const char *name = guard_name_bare(message->override);
    Ovd__Denials page = OVD__DENIALS__INIT;
    const struct op *op = NULL;
    struct op_filter pattern;
    char author[CLIENT_AUTHOR_BYTES];

    if (find_op(monitor, message->override, &op, err) || check_note(message->note, err))
        return err->code;
    if (message->duration_ms > MAX_DURATION_MS)
        return error_set(err, ERR_LIMIT, "the duration is over 100 years: leave it out for no end");
    if (pattern_parse(op, message->keys, message->n_keys, &pattern, err)) {
        matcher_clear_filter(&pattern);
        return err->code;
    }

    /* The time is rounded down, so one more second keeps the denial from ending early. */
    int64_t duration_s =
        message->duration_ms ? (int64_t)((message->duration_ms + 999) / 1000) + 1 : 0;
    Ovd__Denial *denial = denial_new_ban(name, &pattern, message->note,
                                         client_describe_author(in->client, message->by, author));
    if (op_is_guard(op) && !activity_has_op(&monitor->activity, name))
        page.warning = "no override has that name, and no job has used a guard with it here: the "
                       "ban will apply to any guard with exactly that name";
    if (!denylist_prepare_ban(denials_now(dispatcher), denial, duration_s))
        page.warning = "it was already denied for longer: remove the denial first to shorten it";
    if (!preview)
        denylist_put_new(&dispatcher->denylist, *denial);
    denylist_append(&page, denial);

    struct deny_request *pending = begin_reply(in, &page, !preview);
    pending->pattern = pattern;
    pending->previewing = preview;
    pending->banned.op = op;
    text_copy(pending->banned.name, sizeof pending->banned.name, name);
    client_scan_begin(&pending->holders, in->client->server, &pending->banned, &pending->pattern);
    resume(&pending->request);
    return 0;
}

/* Appends the one denial that the prefix names, unless the page has it already. */
static int find_one(struct denylist *denylist, const char *prefix, Ovd__Denials *page,
                    struct error *err)
{
    size_t before = page->n_denials;

    if (strlen(prefix) < ID_MIN_PREFIX_DIGITS)
        return error_set(err, ERR_INVALID, "'%s' is too short: give at least %d digits of an id",
                         prefix, ID_MIN_PREFIX_DIGITS);
    denylist_page(denylist, prefix, "", page);
    if (page->n_denials == before)
        return error_set(err, ERR_NOT_FOUND, "there is no denial '%.80s'", prefix);
    if (page->n_denials > before + 1)
        return error_set(err, ERR_INVALID, "more than one denial's id begins with '%s'", prefix);
    if (*page->denials[before]->source)
        return error_set(err, ERR_INVALID, "denial %s comes from %s: remove it there",
                         page->denials[before]->id, page->denials[before]->added_by);
    for (size_t i = 0; i < before && page->n_denials > before; i++) {
        if (strcmp(page->denials[i]->id, page->denials[before]->id) == 0)
            frame_free(page->denials[--page->n_denials]);
    }
    return 0;
}

int deny_remove(struct incoming *in, struct error *err)
{
    struct dispatcher *dispatcher = in->client->server->dispatcher;
    struct denylist *denylist = denials_now(dispatcher);
    const Ovd__RemoveDenials *message = in->message->remove_denials;
    Ovd__Denials page = OVD__DENIALS__INIT;
    char author[CLIENT_AUTHOR_BYTES];
    int rc = check_note(message->note, err);

    if (message->n_ids > DENYLIST_PAGE_DENIALS)
        return error_set(err, ERR_LIMIT, "%zu ids is over the limit of %d at a time",
                         message->n_ids, DENYLIST_PAGE_DENIALS);
    for (size_t i = 0; !rc && i < message->n_ids; i++)
        rc = find_one(denylist, message->ids[i], &page, err);
    if (rc) {
        denylist_free_page(&page);
        return rc;
    }
    client_describe_author(in->client, message->by, author);
    for (size_t i = 0; i < page.n_denials; i++)
        denials_lift(dispatcher, page.denials[i]->id, author, message->note);
    resume(&begin_reply(in, &page, true)->request);
    return 0;
}
