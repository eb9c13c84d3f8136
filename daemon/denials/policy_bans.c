#include "daemon/denials/policy_bans.h"

#include <search.h>
#include <stdlib.h>

#include "base/alloc.h"
#include "proto/frame.h"

static int compare_texts(const void *a, const void *b)
{
    return strcmp(a, b);
}

static void do_not_free(void *text)
{
    (void)text;
}

/*
 * Gives the ban an id that is not in the tree `taken`, and adds it there. The id hashes what the
 * ban covers, so it is the same on every node. A duplicate ban's id also hashes its position.
 */
static void claim_id(const Ovd__Denial *denial, const struct ban *ban, void **taken,
                     char id[STORE_ID_BYTES])
{
    char *keys = pattern_format(bans_pattern(ban));

    for (size_t salt = 0;; salt = salt ? salt + 1 : ban->line << 24 | ban->column) {
        char *salted = alloc_format("%s\n%s\n%zu", keys, denial->conditions, salt);

        denial_id_make(DENIAL_SOURCE_POLICY, ban->override, salted, id);
        free(salted);

        char **owner = tsearch(id, taken, compare_texts);
        if (!owner)
            abort();
        if (*owner == id)
            break;
    }
    free(keys);
}

static Ovd__Denial *make_denial(const struct ban *ban)
{
    char *added_by = alloc_format("the policy, line %zu", ban->line);
    Ovd__Denial *denial = denial_new_ban(ban->override, bans_pattern(ban), ban->note, added_by);

    if (!ban->op && ban->matcher.filter_count > 1)
        *denial->op = '\0';
    denial->source = alloc_string(DENIAL_SOURCE_POLICY);
    denial->conditions = alloc_string(ban->matcher.conditions ? ban->matcher.conditions : "");
    denial->expires = ban->expires;
    free(added_by);
    return denial;
}

static void store_ban(struct denylist *list, Ovd__Denial denial)
{
    Ovd__Denial *earlier = store_get(list->store, denial.id);

    denial.created = list->now.date;
    if (earlier && earlier->expires == denial.expires) {
        denial.created = earlier->created;
        denial.hits = earlier->hits;
        denial.terms = earlier->terms;
        if (strcmp(earlier->detail, denial.detail) != 0 ||
            strcmp(earlier->added_by, denial.added_by) != 0 || strcmp(earlier->op, denial.op) != 0)
            denylist_update(list, &denial);
    } else if (denial_in_force(&denial, &list->now)) {
        denylist_put_new(list, denial);
    } else {
        /* An expired ban is stored too, since the date may be wrong and be set back later. */
        denylist_remove(list, denial.id, "an edit of the policy", "");
        denylist_update(list, &denial);
    }
    frame_free(earlier);
}

void policy_bans_sync(struct denylist *list, const struct policy *policy)
{
    const struct ban_list *bans = policy_deny_list(policy);
    void *taken_ids = NULL;

    free(list->ban_ids);
    list->ban_ids = alloc_zeroed(bans->count, sizeof *list->ban_ids);
    list->policy = policy;
    for (size_t i = 0; i < bans->count; i++) {
        Ovd__Denial *denial = make_denial(&bans->entries[i]);

        claim_id(denial, &bans->entries[i], &taken_ids, list->ban_ids[i]);
        memcpy(denial->id, list->ban_ids[i], STORE_ID_BYTES);
        store_ban(list, *denial);
        frame_free(denial);
    }
    for (struct indexed_denial *entry = LIST_FIRST(&list->index.from_policy), *next; entry;
         entry = next) {
        char id[STORE_ID_BYTES];

        next = LIST_NEXT(entry, policy_link);
        if (!tfind(memcpy(id, entry->id, sizeof id), &taken_ids, compare_texts))
            denylist_remove(list, id, "an edit of the policy", "");
    }
    tdestroy(taken_ids, do_not_free);
    denylist_note_change(list);
}

const struct ban *policy_bans_find(const struct denylist *list, const char *id)
{
    const struct ban_list *bans = policy_deny_list(list->policy);

    for (size_t i = 0; i < bans->count; i++) {
        if (strcmp(list->ban_ids[i], id) == 0)
            return &bans->entries[i];
    }
    return NULL;
}
