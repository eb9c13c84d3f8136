#include "daemon/store/policy_bans.h"

#include <search.h>
#include <stdlib.h>

#include "base/alloc.h"
#include "base/log.h"
#include "daemon/event.h"
#include "proto/frame.h"

/* The index of the first whose id is not before `id`. */
static size_t seek(const struct policy_bans *bans, const char *id)
{
    size_t low = 0, high = bans->count;

    while (low < high) {
        size_t middle = low + (high - low) / 2;

        if (strcmp(bans->by_id[middle]->id, id) < 0)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

Ovd__Denial *policy_bans_get(const struct policy_bans *bans, const char *id)
{
    size_t at = seek(bans, id);

    return at < bans->count && strcmp(bans->by_id[at]->id, id) == 0 ? bans->by_id[at] : NULL;
}

Ovd__Denial *policy_bans_next(const struct policy_bans *bans, const char *prefix, const char *after)
{
    size_t at = seek(bans, strcmp(prefix, after) > 0 ? prefix : after);

    at += at < bans->count && strcmp(bans->by_id[at]->id, after) == 0;
    return at < bans->count && strncmp(bans->by_id[at]->id, prefix, strlen(prefix)) == 0
               ? bans->by_id[at]
               : NULL;
}

static int compare_texts(const void *a, const void *b)
{
    return strcmp(a, b);
}

static int compare_ids(const void *a, const void *b)
{
    return strcmp((*(Ovd__Denial *const *)a)->id, (*(Ovd__Denial *const *)b)->id);
}

static void keep_text(void *text)
{
    (void)text;
}

/* The id is of what the ban covers, and so the same on every node. A repeat's is of its line too.
 */
static void claim_id(Ovd__Denial *denial, const struct ban *ban, void **taken)
{
    char *keys = pattern_format(bans_pattern(ban));

    for (size_t salt = 0;; salt = salt ? salt + 1 : ban->line << 24 | ban->column) {
        char *member = alloc_format("%s\n%s\n%zu", keys, denial->conditions, salt);

        denial_id_make(DENIAL_SOURCE_POLICY, ban->override, member, denial->id);
        free(member);

        char **owner = tsearch(denial->id, taken, compare_texts);
        if (!owner)
            abort();
        if (*owner == denial->id)
            break;
    }
    free(keys);
}

static Ovd__Denial *make_denial(const struct ban *ban, void **taken_ids, const struct moment *now)
{
    char *added_by = alloc_format("the policy, line %zu", ban->line);
    Ovd__Denial *denial = denial_new_ban(ban->override, bans_pattern(ban), ban->note, added_by);

    if (!ban->op && ban->matcher.filter_count > 1)
        *denial->op = '\0';
    denial->source = alloc_string(DENIAL_SOURCE_POLICY);
    denial->conditions = alloc_string(ban->matcher.conditions ? ban->matcher.conditions : "");
    denial->created = now->date;
    denial->expires = ban->expires;
    claim_id(denial, ban, taken_ids);
    free(added_by);
    return denial;
}

static void tell_of_addition(const Ovd__Denial *denial)
{
    char *text = denial_describe(denial);

    log_event("warning", EVENT_DENIAL, denial->id, "%s, by %s%s%s", text, denial->added_by,
              *denial->detail ? ": " : "", denial->detail);
    free(text);
}

static void tell_of_removal(const Ovd__Denial *denial)
{
    char *text = denial_describe(denial);

    log_event("info", EVENT_DENIAL_REMOVED, denial->id, "%s, removed by an edit of the policy",
              text);
    free(text);
}

void policy_bans_replace(struct policy_bans *bans, const struct policy *policy, bool first,
                         struct denial_index *index, const struct moment *now)
{
    const struct ban_list *list = policy_deny_list(policy);
    struct policy_bans old = *bans;
    void *taken_ids = NULL;

    for (size_t i = 0; i < old.count; i++)
        denial_index_remove(index, old.by_id[i]);
    *bans = (struct policy_bans){alloc_zeroed(list->count, sizeof(Ovd__Denial *)),
                                 alloc_zeroed(list->count, sizeof(Ovd__Denial *)), list->count};
    for (size_t i = 0; i < list->count; i++) {
        Ovd__Denial *denial = make_denial(&list->entries[i], &taken_ids, now);
        const Ovd__Denial *earlier = policy_bans_get(&old, denial->id);
        struct denial_tally *tally = denial_index_add(index, denial, now);

        bans->by_entry[i] = bans->by_id[i] = denial;
        if (denial_in_force(earlier, now)) {
            denial->created = earlier->created;
            denial->hits = earlier->hits;
        } else if (!first && denial_in_force(denial, now)) {
            tally->made++;
            tell_of_addition(denial);
        }
    }
    tdestroy(taken_ids, keep_text);
    qsort(bans->by_id, bans->count, sizeof(Ovd__Denial *), compare_ids);
    for (size_t i = 0; i < old.count; i++) {
        const Ovd__Denial *earlier = old.by_entry[i];

        if (denial_in_force(earlier, now) &&
            !denial_in_force(policy_bans_get(bans, earlier->id), now))
            tell_of_removal(earlier);
    }
    policy_bans_clear(&old);
}

void policy_bans_clear(struct policy_bans *bans)
{
    for (size_t i = 0; i < bans->count; i++)
        frame_free(bans->by_entry[i]);
    free(bans->by_entry);
    free(bans->by_id);
    *bans = (struct policy_bans){0};
}
