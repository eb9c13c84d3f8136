/* Requests to list and clear fault reports. A reply waits until the store is written. */
#include "base/text.h"
#include "daemon/requests/handlers.h"
#include "proto/frame.h"

/* A report is under 1 KiB, so a page is well within a reply. */
#define PAGE_FAULTS 1000

struct page {
    Ovd__Fault *list[PAGE_FAULTS];
    size_t count;
    uint32_t omitted;
    char next[STORE_ID_BYTES];
};

struct fault_request {
    struct request request;
    struct page page;
    bool changed;
};

static void free_page(struct page *page)
{
    for (size_t i = 0; i < page->count; i++)
        frame_free(page->list[i]);
}

static void resume(struct request *request)
{
    struct fault_request *pending = (struct fault_request *)request;
    const char *problem = store_problem(request->client->server->dispatcher->faults.store);
    Ovd__Faults message = OVD__FAULTS__INIT;

    if (request_awaits_store(request))
        return;
    if (problem && pending->changed)
        message.warning = (char *)problem;
    message.n_faults = pending->page.count;
    message.faults = pending->page.list;
    message.omitted = pending->page.omitted;
    message.next = pending->page.next;
    request_reply(request, REPLY(FAULTS, faults, &message), -1);
}

static void release(struct request *request)
{
    free_page(&((struct fault_request *)request)->page);
}

/* Takes ownership of the page's reports. */
static int begin_reply(const struct incoming *in, const struct page *page, bool changed)
{
    static const struct request_kind KIND = {sizeof(struct fault_request), resume, release};
    struct fault_request *pending = request_new(in, &KIND);

    pending->page = *page;
    pending->changed = changed;
    resume(&pending->request);
    return 0;
}

int fault_list(struct incoming *in, struct error *err)
{
    struct faults *faults = &in->client->server->dispatcher->faults;
    struct page page = {0};

    (void)err;
    text_copy(page.next, sizeof page.next, in->message->list_faults->after);
    for (int seen = 0; seen < PAGE_FAULTS; seen++) {
        Ovd__Fault *fault = faults_next(faults, "", page.next);

        text_copy(page.next, sizeof page.next, fault ? fault->id : "");
        if (!fault)
            break;
        if (client_may_see(in->client, fault->uid))
            page.list[page.count++] = fault;
        else
            frame_free(fault);
    }
    return begin_reply(in, &page, false);
}

static bool has(const struct page *page, const char *id)
{
    for (size_t i = 0; i < page->count; i++) {
        if (strcmp(page->list[i]->id, id) == 0)
            return true;
    }
    return false;
}

/* Appends the one report that the prefix names, unless the page has it already. */
static int find_one(struct faults *faults, const char *prefix, struct page *page, struct error *err)
{
    if (strlen(prefix) < ID_MIN_PREFIX_DIGITS)
        return error_set(err, ERR_INVALID, "'%s' is too short: give at least %d digits of an id",
                         prefix, ID_MIN_PREFIX_DIGITS);

    Ovd__Fault *fault = faults_next(faults, prefix, "");
    if (!fault)
        return error_set(err, ERR_NOT_FOUND, "there is no fault report '%.80s'", prefix);

    Ovd__Fault *other = faults_next(faults, prefix, fault->id);
    int rc = other ? error_set(err, ERR_INVALID, "more than one fault report's id begins with '%s'",
                               prefix)
                   : 0;
    frame_free(other);
    if (rc || has(page, fault->id))
        frame_free(fault);
    else
        page->list[page->count++] = fault;
    return rc;
}

static void clear_all(struct faults *faults, struct page *page)
{
    char after[STORE_ID_BYTES] = "";

    for (Ovd__Fault *fault; (fault = faults_next(faults, "", after));) {
        text_copy(after, sizeof after, fault->id);
        faults_end(faults, fault, NULL, "cleared");
        if (page->count < PAGE_FAULTS) {
            page->list[page->count++] = fault;
        } else {
            page->omitted++;
            frame_free(fault);
        }
    }
}

int fault_clear(struct incoming *in, struct error *err)
{
    struct faults *faults = &in->client->server->dispatcher->faults;
    const Ovd__ClearFaults *message = in->message->clear_faults;
    struct page page = {0};
    int rc = 0;

    if (message->all && message->n_ids)
        return error_set(err, ERR_INVALID, "give either ids or `all`, not both");
    if (message->n_ids > PAGE_FAULTS)
        return error_set(err, ERR_LIMIT, "%zu ids is over the limit of %d at a time",
                         message->n_ids, PAGE_FAULTS);
    for (size_t i = 0; !rc && i < message->n_ids; i++)
        rc = find_one(faults, message->ids[i], &page, err);
    if (rc) {
        free_page(&page);
        return rc;
    }
    for (size_t i = 0; i < page.count; i++)
        faults_end(faults, page.list[i], NULL, "cleared");
    if (message->all)
        clear_all(faults, &page);
    return begin_reply(in, &page, true);
}
