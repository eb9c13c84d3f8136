/* Listing, adding and removing denials. Each reply waits until the disk has what it tells of. */
#include <stdlib.h>

#include "base/alloc.h"
#include "base/text.h"
#include "daemon/dispatch/proving.h"
#include "daemon/supervisor/census.h"
#include "proto/frame.h"

#define MAX_DURATION_MS (UINT64_C(86400000) * 36500)

struct telling {
    struct request request;
    Ovd__Denials denials;
    struct census holders;
    bool changed;
};

static void resume(struct request *request)
{
    struct telling *telling = (struct telling *)request;
    const char *problem = store_problem(request->client->daemon->dispatcher.denylist.store);

    if (census_awaited(&telling->holders, request) || request_awaits_store(request))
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

    denylist_free_page(&telling->denials);
    census_clear(&telling->holders);
}

/* Takes the page. `holders` is a census that has just begun, or NULL. */
static int tell(const struct incoming *in, const Ovd__Denials *page, const struct census *holders,
                bool changed)
{
    static const struct request_kind KIND = {sizeof(struct telling), resume, release};
    struct telling *telling = request_new(in, &KIND);

    telling->denials = *page;
    if (holders)
        telling->holders = *holders;
    telling->changed = changed;
    if (changed)
        dispatcher_wake(&in->client->daemon->dispatcher);
    resume(&telling->request);
    return 0;
}

int deny_list(struct incoming *in, struct error *err)
{
    const Ovd__ListDenials *message = in->message->list_denials;
    struct dispatcher *dispatcher = &in->client->daemon->dispatcher;
    Ovd__Denials page = OVD__DENIALS__INIT;

    (void)err;
    denylist_page(&dispatcher->denylist, message->prefix, message->after, time(NULL), &page);
    for (size_t i = 0; i < page.n_denials; i++) {
        const char *why = dispatcher_why_foreign(dispatcher, page.denials[i]);
        if (why)
            page.denials[i]->foreign = alloc_string(why);
    }
    return tell(in, &page, NULL, false);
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

int deny_add(struct incoming *in, struct error *err)
{
    struct dispatcher *dispatcher = &in->client->daemon->dispatcher;
    const Ovd__AddDenial *message = in->message->add_denial;
    Ovd__Denials page = OVD__DENIALS__INIT;
    const struct override *override;
    struct shape pattern;
    struct census holders;
    int64_t now = time(NULL);

    if (find_override(dispatcher_registry(dispatcher), message->override, &override, err) ||
        shape_parse_pattern(override->op, message->keys, message->n_keys, &pattern, err))
        return err->code;
    if (strlen(message->note) > DENYLIST_NOTE_LIMIT_BYTES)
        return error_set(err, ERR_LIMIT, "the note has %zu bytes: the limit is %d",
                         strlen(message->note), DENYLIST_NOTE_LIMIT_BYTES);
    if (message->duration_ms > MAX_DURATION_MS)
        return error_set(err, ERR_LIMIT, "the duration is over 100 years: leave it out for no end");

    /* `now` is rounded down, so one more second keeps the denial from ending early. */
    int64_t expires =
        message->duration_ms ? now + (int64_t)((message->duration_ms + 999) / 1000) + 1 : 0;
    char *note = text_sanitize(alloc_string(message->note), true);
    struct verdict verdict =
        denylist_add(&dispatcher->denylist, override, &pattern, note, now, expires);
    free(note);
    denylist_page(&dispatcher->denylist, verdict.id, "", now, &page);
    if (verdict.expires != expires)
        page.warning = "it was already denied for longer: remove the denial first to shorten it";
    census_begin_holders(&holders, in->client->daemon, override, &pattern);
    return tell(in, &page, &holders, true);
}

/* Appends the one denial that the prefix names, unless the page has it already. */
static int find_one(struct denylist *denylist, const char *prefix, Ovd__Denials *page,
                    struct error *err)
{
    size_t before = page->n_denials;

    if (strlen(prefix) < ID_MIN_PREFIX_DIGITS)
        return error_set(err, ERR_INVALID, "'%s' is too short: give at least %d digits of an id",
                         prefix, ID_MIN_PREFIX_DIGITS);
    denylist_page(denylist, prefix, "", time(NULL), page);
    if (page->n_denials == before)
        return error_set(err, ERR_NOT_FOUND, "there is no denial '%.80s'", prefix);
    if (page->n_denials > before + 1)
        return error_set(err, ERR_INVALID, "more than one denial's id begins with '%s'", prefix);
    for (size_t i = 0; i < before && page->n_denials > before; i++) {
        if (strcmp(page->denials[i]->id, page->denials[before]->id) == 0)
            frame_free(page->denials[--page->n_denials]);
    }
    return 0;
}

int deny_remove(struct incoming *in, struct error *err)
{
    struct denylist *denylist = &in->client->daemon->dispatcher.denylist;
    const Ovd__RemoveDenials *message = in->message->remove_denials;
    Ovd__Denials page = OVD__DENIALS__INIT;
    int rc = 0;

    if (message->n_ids > DENYLIST_PAGE_DENIALS)
        return error_set(err, ERR_LIMIT, "%zu ids is over the limit of %d at a time",
                         message->n_ids, DENYLIST_PAGE_DENIALS);
    for (size_t i = 0; !rc && i < message->n_ids; i++)
        rc = find_one(denylist, message->ids[i], &page, err);
    if (rc) {
        denylist_free_page(&page);
        return rc;
    }
    for (size_t i = 0; i < page.n_denials; i++) {
        proving_forget(&in->client->daemon->dispatcher, page.denials[i]->id);
        denylist_remove(denylist, page.denials[i]->id);
    }
    return tell(in, &page, NULL, true);
}
