/* Listing, adding and removing denials. Each reply waits until the disk has what it tells of. */
#include <stdlib.h>

#include "base/alloc.h"
#include "base/clock.h"
#include "base/text.h"
#include "daemon/dispatch/denials.h"
#include "daemon/monitor/client_scan.h"
#include "daemon/monitor/ledger_counts.h"
#include "daemon/requests/ban_impact.h"
#include "daemon/server/author.h"
#include "proto/frame.h"

#define MAX_DURATION_MS (UINT64_C(86400000) * 36500)

struct telling {
    struct request request;
    Ovd__Denials denials;
    bool changed;
    /* The rest is for a ban that is added or previewed. */
    struct op_filter pattern;
    struct census holders;
    bool previewing;
    uint64_t harvest_cursor;
};

/* A preview counts leased calls too, which are in the clients' ledgers. */
static bool traffic_awaited(struct telling *telling)
{
    struct daemon *daemon = telling->request.client->daemon;

    if (!telling->previewing)
        return false;
    if (!harvest_step(daemon, &telling->harvest_cursor)) {
        request_wait(&telling->request, clock_now_ns());
        return true;
    }
    telling->previewing = false;
    traffic_find(&daemon->activity, telling->denials.denials[0]->override, &telling->pattern,
                 &telling->denials);
    return false;
}

static void resume(struct request *request)
{
    struct telling *telling = (struct telling *)request;
    const char *problem = store_problem(request->client->daemon->dispatcher.denylist.store);

    if (traffic_awaited(telling) || census_awaited(&telling->holders, request) ||
        request_awaits_store(request))
        return;
    telling->denials.n_holders = telling->holders.count;
    telling->denials.holders = telling->holders.clients;
    if (problem && telling->changed)
        telling->denials.warning = (char *)problem;
    request_reply(request, REPLY(DENIALS, denials, &telling->denials), -1);
}

static void release(struct request *request)
{
    struct telling *telling = (struct telling *)request;

    traffic_free(&telling->denials);
    denylist_free_page(&telling->denials);
    census_clear(&telling->holders);
    matcher_clear_filter(&telling->pattern);
}

/* Takes the page. The caller then resumes the request. */
static struct telling *tell(const struct incoming *in, const Ovd__Denials *page, bool changed)
{
    static const struct request_kind KIND = {sizeof(struct telling), resume, release};
    struct telling *telling = request_new(in, &KIND);

    telling->denials = *page;
    telling->changed = changed;
    if (changed)
        dispatcher_wake(&in->client->daemon->dispatcher);
    return telling;
}

int deny_list(struct incoming *in, struct error *err)
{
    const Ovd__ListDenials *message = in->message->list_denials;
    struct dispatcher *dispatcher = &in->client->daemon->dispatcher;
    Ovd__Denials page = OVD__DENIALS__INIT;

    (void)err;
    denylist_page(denials_now(dispatcher), message->prefix, message->after, &page);
    for (size_t i = 0; i < page.n_denials; i++) {
        const char *why = denials_why_foreign(dispatcher, page.denials[i]);
        if (why)
            page.denials[i]->foreign = alloc_string(why);
    }
    resume(&tell(in, &page, false)->request);
    return 0;
}

static int find_override(const struct registry *registry, const char *name,
                         const struct override **override, struct error *err)
{
    char known[ERROR_MESSAGE_BYTES] = "";

    *override = registry_find(registry, name);
    if (*override)
        return 0;
    for (size_t i = 0; i < registry->count; i++)
        text_append_item(known, sizeof known, registry->overrides[i]->name);
    return error_set(err, ERR_NOT_FOUND, "unknown override '%.80s': expected %s", name, known);
}

static int check_note(const char *note, struct error *err)
{
    if (strlen(note) > DENYLIST_NOTE_LIMIT_BYTES)
        return error_set(err, ERR_LIMIT, "the note has %zu bytes: the limit is %d", strlen(note),
                         DENYLIST_NOTE_LIMIT_BYTES);
    return 0;
}

static int ban(struct incoming *in, const Ovd__AddDenial *message, bool preview, struct error *err)
{
    struct dispatcher *dispatcher = &in->client->daemon->dispatcher;
    Ovd__Denials page = OVD__DENIALS__INIT;
    const struct override *override;
    struct op_filter pattern;
    char author[AUTHOR_BYTES];

    if (find_override(dispatcher_registry(dispatcher), message->override, &override, err) ||
        check_note(message->note, err))
        return err->code;
    if (message->duration_ms > MAX_DURATION_MS)
        return error_set(err, ERR_LIMIT, "the duration is over 100 years: leave it out for no end");
    if (pattern_parse(override->op, message->keys, message->n_keys, &pattern, err)) {
        matcher_clear_filter(&pattern);
        return err->code;
    }

    /* The time is rounded down, so one more second keeps the denial from ending early. */
    int64_t duration_s =
        message->duration_ms ? (int64_t)((message->duration_ms + 999) / 1000) + 1 : 0;
    Ovd__Denial *denial = denial_new_ban(override->name, &pattern, message->note,
                                         author_describe(in->client, message->by, author));
    if (!(preview ? denylist_prepare_ban : denylist_add_ban)(denials_now(dispatcher), denial,
                                                             duration_s))
        page.warning = "it was already denied for longer: remove the denial first to shorten it";
    denylist_append(&page, denial);

    struct telling *telling = tell(in, &page, !preview);
    telling->pattern = pattern;
    telling->previewing = preview;
    telling->harvest_cursor = HARVEST_FROM_THE_START;
    census_begin_holders(&telling->holders, in->client->daemon, override, &telling->pattern);
    resume(&telling->request);
    return 0;
}

int deny_add(struct incoming *in, struct error *err)
{
    return ban(in, in->message->add_denial, false, err);
}

int deny_preview(struct incoming *in, struct error *err)
{
    return ban(in, in->message->preview_denial, true, err);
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
    struct dispatcher *dispatcher = &in->client->daemon->dispatcher;
    struct denylist *denylist = denials_now(dispatcher);
    const Ovd__RemoveDenials *message = in->message->remove_denials;
    Ovd__Denials page = OVD__DENIALS__INIT;
    char author[AUTHOR_BYTES];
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
    author_describe(in->client, message->by, author);
    for (size_t i = 0; i < page.n_denials; i++)
        denials_lift(dispatcher, page.denials[i]->id, author, message->note);
    resume(&tell(in, &page, true)->request);
    return 0;
}
