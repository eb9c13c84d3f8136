#include "daemon/dispatch/audit_schedule.h"

#include <stdlib.h>
#include <sys/param.h>

#include "base/alloc.h"
#include "base/array.h"
#include "base/clock.h"
#include "base/text.h"
#include "daemon/denials/denial.h"

struct audited_class {
    struct lru_item item;
    char id[STORE_ID_BYTES];
    unsigned first_calls_left, calls_to_skip;
    bool is_budgeted; /* its audits wait for the device's budget, and spend it */
    bool had_mismatch;
    uint64_t duration_ns;
};

void audit_schedule_init(struct audit_schedule *schedule)
{
    lru_table_init(&schedule->classes);
}

static struct audited_class *class_of(const struct lru_item *item)
{
    return CONTAINER_OF(item, struct audited_class, item);
}

static bool has_id(const struct lru_item *item, const void *id)
{
    return strcmp(class_of(item)->id, id) == 0;
}

static bool is_of_variant(const struct lru_item *item, const char *class_id)
{
    return strncmp(class_of(item)->id, class_id, DENIAL_GROUP_DIGITS) == 0;
}

static void forget(struct audit_schedule *schedule, struct lru_item *item)
{
    lru_table_remove(&schedule->classes, item);
    free(class_of(item));
}

static struct audited_class *get_class(struct audit_schedule *schedule, const char *id)
{
    /* A variant's ids all begin alike, so only the rest is well mixed. */
    uint64_t hash = (uint64_t)strtoull(id + DENIAL_GROUP_DIGITS, NULL, 16) << 32;
    struct lru_item *item = lru_table_find(&schedule->classes, hash, has_id, id);

    if (item) {
        lru_table_touch(&schedule->classes, item);
        return class_of(item);
    }

    struct audited_class *class = alloc_zeroed(1, sizeof *class);
    text_copy(class->id, sizeof class->id, id);
    class->first_calls_left = AUDIT_FIRST_CALLS;
    /* With more classes in use than fit, every call would be a first call. */
    if (schedule->classes.count == AUDIT_MAX_CLASSES) {
        class->is_budgeted = true;
        forget(schedule, lru_table_oldest(&schedule->classes));
    }
    lru_table_add_newest(&schedule->classes, &class->item, hash);
    return class;
}

bool audit_schedule_is_due(struct audit_schedule *schedule, const char *class_id, int device,
                           uint64_t now_ns)
{
    struct audited_class *class = get_class(schedule, class_id);

    if (class->calls_to_skip) {
        class->calls_to_skip--;
        return false;
    }
    return !class->is_budgeted || now_ns >= schedule->in_debt_until_ns[device];
}

static void spend(uint64_t *in_debt_until_ns, uint64_t started_ns, uint64_t duration_ns)
{
    uint64_t saved_ns = MIN(started_ns, AUDIT_BUDGET_MS * NS_PER_MS * AUDIT_TIME_PARTS);

    *in_debt_until_ns =
        MAX(*in_debt_until_ns, started_ns - saved_ns) + duration_ns * AUDIT_TIME_PARTS;
}

void audit_schedule_record(struct audit_schedule *schedule, const char *class_id, int device,
                           enum audit_end end, uint64_t started_ns, uint64_t ended_ns)
{
    struct audited_class *class = get_class(schedule, class_id);
    uint64_t duration_ns = ended_ns - started_ns;

    if (end != AUDIT_ABANDONED)
        class->duration_ns = duration_ns;
    if (end == AUDIT_COMPLETED && class->first_calls_left)
        class->first_calls_left--;
    if (class->is_budgeted || duration_ns > AUDIT_SLOW_MS * NS_PER_MS) {
        class->is_budgeted = true;
        spend(&schedule->in_debt_until_ns[device], started_ns, duration_ns);
    }
    if (end != AUDIT_COMPLETED || !class->first_calls_left) {
        class->is_budgeted = true;
        class->calls_to_skip = AUDIT_MIN_GAP_CALLS +
                               randombytes_uniform(AUDIT_MAX_GAP_CALLS - AUDIT_MIN_GAP_CALLS + 1);
    }
}

uint64_t audit_schedule_duration_ns(struct audit_schedule *schedule, const char *class_id)
{
    return get_class(schedule, class_id)->duration_ns;
}

bool audit_schedule_note_mismatch(struct audit_schedule *schedule, const char *class_id)
{
    struct audited_class *class = get_class(schedule, class_id);
    struct lru_item *item = lru_table_newest(&schedule->classes);

    while (item && !(class_of(item)->had_mismatch && is_of_variant(item, class_id)))
        item = lru_table_older(item);
    class->had_mismatch = true;
    class->first_calls_left = AUDIT_FIRST_CALLS;
    class->calls_to_skip = 0;
    class->is_budgeted = false;
    return item != NULL;
}

void audit_schedule_forget_variant(struct audit_schedule *schedule, const char *class_id)
{
    for (struct lru_item *item = lru_table_newest(&schedule->classes), *older; item; item = older) {
        older = lru_table_older(item);
        if (is_of_variant(item, class_id))
            forget(schedule, item);
    }
}
