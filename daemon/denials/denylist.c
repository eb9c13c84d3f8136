#include "daemon/denials/denylist.h"

#include <stdlib.h>

#include "base/alloc.h"
#include "base/log.h"
#include "base/text.h"
#include "daemon/common/event.h"
#include "proto/frame.h"
#include "proto/reason.h"

/* This leaves room in a reply for the denial that passes it. */
#define PAGE_LIMIT_BYTES (FRAME_REPLY_LIMIT_BYTES - 2 * FRAME_REQUEST_LIMIT_BYTES)

static void index_packed(void *context, const char *id, const uint8_t *packed, size_t size)
{
    struct denylist *list = context;

    (void)id;
    denial_index_add_packed(&list->index, packed, size, &list->now);
}

void denylist_open(struct denylist *list, struct clock_reading now)
{
    list->now = now;
    store_visit(list->store, index_packed, list);
}

void denylist_note_change(struct denylist *list)
{
    list->serial++;
    generation_bump(list->generation);
}

static void log_timed_change(void *context, const struct indexed_denial *denial)
{
    const struct denylist *list = context;
    const struct denial_tally *of = &list->index.tallies[denial->tally];

    log_event("info", denial->in_force ? EVENT_DENIAL : EVENT_DENIAL_EXPIRED, denial->id,
              "denial %s of %s (%s) %s", denial->id, of->override, of->reason,
              denial->in_force ? "is in force again, as the date has been set back"
                               : "has expired");
}

void denylist_follow_clock(struct denylist *list, struct clock_reading now)
{
    list->now = now;
    if (denial_index_follow_clock(&list->index, &now, log_timed_change, list))
        denylist_note_change(list);
}

void denylist_id(const struct denial_target *target, enum denylist_scope scope,
                 char id[STORE_ID_BYTES])
{
    char text[SHAPE_TEXT_BYTES];

    denial_id_make(target->variant, target->device->model,
                   scope == DENY_VARIANT ? "*" : class_text_format(target->shape, text), id);
}

Ovd__Denial *denylist_next_in_force(struct denylist *list, const char *prefix,
                                    Ovd__Denial *previous)
{
    do {
        Ovd__Denial *next = store_next(list->store, prefix, previous ? previous->id : "");
        frame_free(previous);
        previous = next;
    } while (previous && !denial_in_force(previous, &list->now));
    return previous;
}

static struct denial_brief brief_of(const struct denylist *list, const Ovd__Denial *denial)
{
    struct denial_brief brief = {.expires = denial_end(denial, &list->now)};

    text_copy(brief.id, sizeof brief.id, denial->id);
    text_copy(brief.reason, sizeof brief.reason, denial->reason);
    text_copy_clean(brief.detail, sizeof brief.detail, denial->detail);
    return brief;
}

/* Fills *brief and returns true if `denial` is enforced. Frees `denial`, which may be NULL. */
static bool take_brief(struct denylist *list, Ovd__Denial *denial, struct denial_brief *brief)
{
    bool found =
        denial && denial_in_force(denial, &list->now) && !denial_is_waivable(denial->reason);

    if (found)
        *brief = brief_of(list, denial);
    frame_free(denial);
    return found;
}

static bool ban_covers(const Ovd__Denial *denial, const struct override *override,
                       const struct shape *shape)
{
    struct op_filter pattern = {0};
    struct error ignored;
    bool covers = denial_is_ban(denial) && strcmp(denial->override, override->name) == 0 &&
                  (!denial->n_shape || (!denial_pattern(denial, &pattern, &ignored) &&
                                        matcher_filter_accepts(&pattern, shape)));

    matcher_clear_filter(&pattern);
    return covers;
}

bool denylist_find_ban(struct denylist *list, const struct override *override,
                       const struct shape *shape, const struct origin *origin,
                       struct denial_brief *brief)
{
    char prefix[DENIAL_GROUP_DIGITS + 1];
    Ovd__Denial *denial = NULL;

    for (const struct ban *ban = NULL;
         list->policy && origin &&
         (ban = policy_next_ban(list->policy, ban, override->name, shape, origin));) {
        const char *id = list->ban_ids[ban - policy_deny_list(list->policy)->entries];

        if (take_brief(list, store_get(list->store, id), brief))
            return true;
    }
    denial_id_group(REASON_OPERATOR, override->name, prefix);
    do
        denial = denylist_next_in_force(list, prefix, denial);
    while (denial && !ban_covers(denial, override, shape));
    return take_brief(list, denial, brief);
}

/*
 * Returns the denial with this id, unless it is for another kind of machine. The id already hashes
 * the device model and the compiler, but an imported denial's fields may have been edited.
 */
static Ovd__Denial *get_if_applicable(struct denylist *list, const char *id,
                                      const struct machine *machine)
{
    Ovd__Denial *denial = store_get(list->store, id);

    if (denial && !denial_why_foreign(denial, machine))
        return denial;
    frame_free(denial);
    return NULL;
}

Ovd__Denial *denylist_get(struct denylist *list, const struct denial_target *target,
                          enum denylist_scope scope)
{
    char id[STORE_ID_BYTES];

    denylist_id(target, scope, id);

    /* Ids are short, and a client can search for a guard whose denial has a given one. */
    Ovd__Denial *denial = get_if_applicable(list, id, target->machine);
    if (!denial || !denial->guard || strcmp(denial->variant, target->variant) == 0)
        return denial;
    frame_free(denial);
    return NULL;
}

bool denylist_find(struct denylist *list, const struct denial_target *target,
                   struct denial_brief *brief)
{
    return take_brief(list, denylist_get(list, target, DENY_CLASS), brief) ||
           take_brief(list, denylist_get(list, target, DENY_VARIANT), brief);
}

bool denylist_find_by_code(struct denylist *list, const struct denial_target *target,
                           denylist_plan_test *is_of_plan, void *context,
                           struct denial_brief *brief)
{
    char of_class[DIGEST_TEXT_BYTES], of_all[DIGEST_TEXT_BYTES];
    const struct indexed_denial *entry;

    if (LIST_EMPTY(&list->index.live))
        return false;
    denial_index_code_key(target->override->code_hash, target->device->model, target->shape,
                          of_class);
    denial_index_code_key(target->override->code_hash, target->device->model, NULL, of_all);
    LIST_FOREACH (entry, &list->index.live, live_link) {
        if (!entry->in_force ||
            (strcmp(entry->code_key, of_class) != 0 && strcmp(entry->code_key, of_all) != 0))
            continue;

        Ovd__Denial *denial = get_if_applicable(list, entry->id, target->machine);
        if (denial && is_of_plan && !is_of_plan(context, denial))
            frame_free(denial);
        else if (take_brief(list, denial, brief))
            return true;
    }
    return false;
}

bool denylist_has(struct denylist *list, const char *id, const char *reason)
{
    Ovd__Denial *denial = store_get(list->store, id);
    bool found = denial && strcmp(denial->reason, reason) == 0;

    frame_free(denial);
    return found;
}

struct denial_tally *denylist_update(struct denylist *list, const Ovd__Denial *denial)
{
    Ovd__Denial *earlier = store_get(list->store, denial->id);

    denial_index_remove(&list->index, earlier);
    frame_free(earlier);
    store_put(list->store, denial->id, &denial->base, true);
    denylist_note_change(list);
    return denial_index_add(&list->index, denial, &list->now);
}

/*
 * Works out the uptime at which a timed denial ends. The two clocks do not tick over together, so
 * this is one second early. The date then ends the denial, unless it has been set forward.
 */
static Ovd__DenialTerms terms_of(const struct denylist *list, const Ovd__Denial *denial)
{
    Ovd__DenialTerms terms = OVD__DENIAL_TERMS__INIT;

    if (denial->expires) {
        terms.boot_id = (char *)list->now.boot_id;
        terms.uptime_end = list->now.uptime + (denial->expires - list->now.date) - 1;
    }
    return terms;
}

struct denial_brief denylist_put_new(struct denylist *list, Ovd__Denial denial)
{
    const struct ban *lift = list->policy ? denial_find_lift(&denial, list->policy) : NULL;
    Ovd__DenialTerms terms = terms_of(list, &denial);
    char *text = denial_describe(&denial);

    terms.outlives = lift ? lift->before : 0;
    denial.terms = denial.expires || lift ? &terms : NULL;
    denylist_update(list, &denial)->made++;
    log_event("warning", EVENT_DENIAL, denial.id, "%s%s%s%s%s", text,
              *denial.added_by ? ", by " : "", denial.added_by, *denial.detail ? ": " : "",
              denial.detail);
    free(text);
    return brief_of(list, &denial);
}

/*
 * With thousands of bans of one override, ids are likely to collide. Bans are looked up by group,
 * not by exact id, so a ban whose id is taken can move to the next. Updates denial->id, and returns
 * what is stored under it, or NULL.
 */
static Ovd__Denial *claim_id(struct denylist *list, Ovd__Denial *denial)
{
    Ovd__Denial *earlier;

    while ((earlier = store_get(list->store, denial->id)) && denial_is_ban(denial) &&
           (!denial_is_ban(earlier) || strcmp(earlier->override, denial->override) != 0 ||
            !denial_same_pattern(earlier, denial))) {
        denial_id_next(denial->id);
        frame_free(earlier);
    }
    return earlier;
}

bool denylist_prepare_ban(struct denylist *list, Ovd__Denial *ban, int64_t duration_s)
{
    Ovd__Denial *earlier = claim_id(list, ban);
    int64_t wanted = duration_s ? list->now.date + duration_s : 0;

    ban->created = list->now.date;
    ban->expires = wanted;
    if (denial_in_force(earlier, &list->now)) {
        int64_t end = denial_end(earlier, &list->now);

        if (wanted && (!end || end > wanted))
            ban->expires = end;
        if (!*ban->detail) {
            free(ban->detail);
            ban->detail = alloc_string(earlier->detail);
        }
        ban->hits = earlier->hits;
    }
    frame_free(earlier);
    return ban->expires == wanted;
}

/* Whether `b` should replace `a`. The outcome must not depend on the order of merging. */
static bool is_weaker(const struct denylist *list, const Ovd__Denial *a, const Ovd__Denial *b,
                      const struct machine *machine)
{
    int64_t a_end = denial_end(a, &list->now), b_end = denial_end(b, &list->now);

    if (!denial_why_foreign(a, machine) != !denial_why_foreign(b, machine))
        return denial_why_foreign(a, machine) != NULL;
    if (denial_is_waivable(a->reason) != denial_is_waivable(b->reason))
        return denial_is_waivable(a->reason);
    if (a_end == b_end)
        return !*a->code_hash && *b->code_hash;
    return a_end && (!b_end || b_end > a_end);
}

/* A user on another node may have chosen a guard so that its denial has the id of one here. */
static bool displaces(const struct denylist *list, const Ovd__Denial *denial,
                      const Ovd__Denial *earlier, const struct machine *machine)
{
    if (earlier && (earlier->guard || denial->guard) &&
        strcmp(earlier->variant, denial->variant) != 0)
        return !denial->guard;
    return !denial_in_force(earlier, &list->now) || is_weaker(list, earlier, denial, machine);
}

enum denylist_merged denylist_merge(struct denylist *list, Ovd__Denial *denial,
                                    const struct machine *machine)
{
    if (!denial_in_force(denial, &list->now))
        return MERGED_EXPIRED;
    denial->created = denial->created ? denial->created : list->now.date;
    if (list->policy && denial_find_lift(denial, list->policy))
        return MERGED_LIFTED;

    Ovd__Denial *earlier = claim_id(list, denial);
    bool wins = displaces(list, denial, earlier, machine);
    if (wins) {
        Ovd__DenialTerms terms = terms_of(list, denial);

        denial->terms = denial->expires ? &terms : NULL;
        denial->hits = earlier ? earlier->hits : 0;
        denylist_update(list, denial);
        denial->terms = NULL;
    }
    frame_free(earlier);
    return wins ? MERGED_ADDED : MERGED_KNOWN;
}

void denylist_remove(struct denylist *list, const char *id, const char *by, const char *note)
{
    Ovd__Denial *denial = store_get(list->store, id);

    if (!denial)
        return;

    char *text = denial_describe(denial);
    denial_index_remove(&list->index, denial);
    store_remove(list->store, id, true);
    denylist_note_change(list);
    if (denial_in_force(denial, &list->now))
        log_event("info", EVENT_DENIAL_REMOVED, id, "%s, removed by %s%s%s", text, by,
                  *note ? ": " : "", note);
    free(text);
    frame_free(denial);
}

void denylist_count_hit(struct denylist *list, const char *id)
{
    Ovd__Denial *denial = store_get(list->store, id);

    if (denial) {
        denial->hits++;
        store_put(list->store, id, &denial->base, false);
    }
    frame_free(denial);
}

void denylist_append(Ovd__Denials *page, Ovd__Denial *denial)
{
    page->denials = alloc_resize(page->denials, page->n_denials + 1, sizeof(Ovd__Denial *));
    page->denials[page->n_denials++] = denial;
}

static void drop_script(Ovd__Denial *denial)
{
    if (*denial->script) {
        free(denial->script);
        denial->script = (char *)protobuf_c_empty_string;
    }
}

void denylist_drop_script(struct denylist *list, const char *id)
{
    Ovd__Denial *denial = store_get(list->store, id);

    drop_script(denial);
    denylist_update(list, denial);
    frame_free(denial);
}

/* `reader` is the user whose scripts are kept, or NULL for none. */
static void fill_page(struct denylist *list, const char *prefix, const char *after,
                      const uid_t *reader, Ovd__Denials *page)
{
    size_t bytes = 0;
    char last[STORE_ID_BYTES];
    Ovd__Denial *denial;
    int count = 0;

    for (; !*page->next && (denial = store_next(list->store, prefix, after)); after = last) {
        text_copy(last, sizeof last, denial->id);
        if (!denial_in_force(denial, &list->now)) {
            frame_free(denial);
            continue;
        }
        denial->expires = denial_end(denial, &list->now);
        frame_free(denial->terms);
        denial->terms = NULL;
        if (!reader ||
            (*reader != DENYLIST_ANY_USER && denial->guard && denial->guard->uid != *reader))
            drop_script(denial);
        denylist_append(page, denial);
        bytes += ovd__denial__get_packed_size(denial);
        if (++count == DENYLIST_PAGE_DENIALS || bytes > PAGE_LIMIT_BYTES)
            page->next = denial->id;
    }
}

void denylist_page(struct denylist *list, const char *prefix, const char *after, Ovd__Denials *page)
{
    fill_page(list, prefix, after, NULL, page);
}

void denylist_page_with_scripts(struct denylist *list, const char *prefix, const char *after,
                                uid_t user, Ovd__Denials *page)
{
    fill_page(list, prefix, after, &user, page);
}

void denylist_free_page(Ovd__Denials *page)
{
    for (size_t i = 0; i < page->n_denials; i++)
        frame_free(page->denials[i]);
    free(page->denials);
    ovd__denials__init(page);
}
