#include "daemon/store/denylist.h"

#include <stdlib.h>

#include "base/alloc.h"
#include "base/log.h"
#include "base/text.h"
#include "daemon/event.h"
#include "daemon/wire.h"
#include "proto/frame.h"
#include "proto/reason.h"

void denylist_id(const struct suspect *suspect, enum denylist_scope scope, char id[DENIAL_ID_BYTES])
{
    char text[SHAPE_TEXT_BYTES];

    denial_id_make(suspect->variant, suspect->device->model,
                   scope == DENY_VARIANT ? "*" : denial_id_class(suspect->shape, text), id);
}

void denylist_id_of(const Ovd__Denial *denial, const struct shape *shape, char id[DENIAL_ID_BYTES])
{
    char text[SHAPE_TEXT_BYTES];

    if (strcmp(denial->reason, REASON_OPERATOR) == 0)
        denial_id_make(REASON_OPERATOR, denial->override, shape_format(shape, text), id);
    else
        denial_id_make(denial->variant, denial->device_model,
                       strcmp(denial->scope, "class") == 0 ? denial_id_class(shape, text) : "*",
                       id);
}

static bool is_waivable(const char *reason)
{
    return strcmp(reason, REASON_LOCAL_MEMORY) == 0 || strcmp(reason, REASON_NO_NATIVE_CODE) == 0 ||
           strcmp(reason, REASON_SLOWER) == 0;
}

static bool in_force(const Ovd__Denial *denial, int64_t now)
{
    return denial && (denial->expires == 0 || denial->expires > now);
}

/* Frees `previous`. */
static Ovd__Denial *next_in_force(struct denylist *list, const char *prefix, Ovd__Denial *previous,
                                  int64_t now)
{
    do {
        Ovd__Denial *next = store_next(list->store, prefix, previous ? previous->id : "");
        frame_free(previous);
        previous = next;
    } while (previous && !in_force(previous, now));
    return previous;
}

static struct verdict verdict_of(const Ovd__Denial *denial)
{
    struct verdict verdict = {.expires = denial->expires};

    text_copy(verdict.id, sizeof verdict.id, denial->id);
    text_copy(verdict.reason, sizeof verdict.reason, denial->reason);
    text_copy_clean(verdict.detail, sizeof verdict.detail, denial->detail);
    return verdict;
}

/* Frees `denial`, which may be NULL. */
static bool take_verdict(Ovd__Denial *denial, int64_t now, struct verdict *verdict)
{
    bool found = in_force(denial, now) && !is_waivable(denial->reason);

    if (found)
        *verdict = verdict_of(denial);
    frame_free(denial);
    return found;
}

bool denylist_find_operator(struct denylist *list, const struct override *override,
                            const struct shape *shape, int64_t now, struct verdict *verdict)
{
    char prefix[DENIAL_FAMILY_DIGITS + 1];
    Ovd__Denial *denial = NULL;

    denial_id_family(REASON_OPERATOR, override->name, prefix);
    while ((denial = next_in_force(list, prefix, denial, now))) {
        if (strcmp(denial->reason, REASON_OPERATOR) == 0 &&
            strcmp(denial->override, override->name) == 0 &&
            wire_pattern_matches(denial->shape, denial->n_shape, shape))
            break;
    }
    return take_verdict(denial, now, verdict);
}

const char *denylist_why_foreign(const Ovd__Denial *denial, const struct machine *machine)
{
    bool arch = false, model = false;

    if (!wire_pattern_is_known(denial->shape, denial->n_shape, denial->op))
        return "an op or key that this release lacks";
    if (strcmp(denial->reason, REASON_OPERATOR) == 0)
        return NULL;
    for (int i = 0; i < machine->device_count; i++) {
        arch |= strcmp(denial->arch, machine->devices[i].arch) == 0;
        model |= strcmp(denial->device_model, machine->devices[i].model) == 0;
    }
    if (!arch || !model)
        return arch ? "another model of device" : "another architecture";
    if (strcmp(denial->compiler, machine->cc.version) != 0 &&
        strcmp(denial->compiler, machine->nvrtc.version) != 0)
        return "another compiler";
    return NULL;
}

/* An id covers the machine too, but an imported denial's text may have been edited since. */
static Ovd__Denial *get_own(struct denylist *list, const struct suspect *suspect,
                            enum denylist_scope scope)
{
    char id[DENIAL_ID_BYTES];

    denylist_id(suspect, scope, id);
    Ovd__Denial *denial = store_get(list->store, id);
    if (denial && !denylist_why_foreign(denial, suspect->machine))
        return denial;
    frame_free(denial);
    return NULL;
}

bool denylist_find(struct denylist *list, const struct suspect *suspect, int64_t now,
                   struct verdict *verdict)
{
    return take_verdict(get_own(list, suspect, DENY_CLASS), now, verdict) ||
           take_verdict(get_own(list, suspect, DENY_VARIANT), now, verdict);
}

bool denylist_has(struct denylist *list, const char *id, const char *reason)
{
    Ovd__Denial *denial = store_get(list->store, id);
    bool found = denial && strcmp(denial->reason, reason) == 0;

    frame_free(denial);
    return found;
}

static void note_change(struct denylist *list)
{
    list->serial++;
    generation_bump(list->generation);
}

/* Fills in what every denial has, and stores it. */
static struct verdict put(struct denylist *list, Ovd__Denial denial,
                          const struct override *override, const struct shape *shape, int64_t now)
{
    char text[SHAPE_TEXT_BYTES];
    struct wire_shape attributes;

    denial.op = (char *) override->op->name;
    denial.override = (char *) override->name;
    denial.n_shape = wire_shape(&attributes, shape);
    denial.shape = attributes.list;
    denial.created = now;
    denial.release = OVD_VERSION;
    store_put(list->store, denial.id, &denial.base, true);
    note_change(list);
    shape_format(shape, text);
    log_event("warning", EVENT_DENIAL, denial.id, "denial %s of %s (%s), for %s%s%s", denial.id,
              override->name, denial.reason, *text ? text : "every shape",
              *denial.detail ? ": " : "", denial.detail);
    return verdict_of(&denial);
}

static struct verdict put_failure(struct denylist *list, const struct suspect *suspect,
                                  enum denylist_scope scope, const struct failure *failure,
                                  int64_t now, int64_t expires)
{
    bool is_c = suspect->planner || suspect->override->backend == BACKEND_HOST;
    char id[DENIAL_ID_BYTES], evidence[DENYLIST_EVIDENCE_LIMIT_BYTES];
    Ovd__Denial denial = OVD__DENIAL__INIT;
    Ovd__Settings settings;
    struct wire_call call;

    denylist_id(suspect, scope, id);
    text_copy(evidence, sizeof evidence, failure->evidence ? failure->evidence : "");
    denial.id = id;
    denial.scope = scope == DENY_CLASS ? "class" : suspect->planner ? "override" : "variant";
    denial.reason = (char *)failure->reason;
    denial.detail = (char *)failure->detail;
    denial.evidence = text_sanitize(evidence, true);
    denial.expires = expires;
    denial.variant = (char *)suspect->variant;
    denial.device_model = (char *)suspect->device->model;
    denial.arch = (char *)suspect->device->arch;
    denial.compiler = (char *)(is_c ? suspect->machine->cc : suspect->machine->nvrtc).version;
    denial.driver = (char *)suspect->machine->driver;
    denial.override_hash = (char *)suspect->override->hash;
    denial.live = suspect->live;
    if (suspect->problem) {
        settings = wire_settings(suspect->settings);
        denial.settings = &settings;
        denial.call = wire_call(&call, suspect->override->op, suspect->problem);
    }
    return put(list, denial, suspect->override, suspect->shape, now);
}

/* The variant's denial is permanent only if enough of its classes' are. */
static void deny_variant_if_due(struct denylist *list, const struct suspect *suspect,
                                const struct failure *last, int64_t now)
{
    char prefix[DENIAL_FAMILY_DIGITS + 1];
    struct failure failure;
    Ovd__Denial *denial = NULL;
    int classes = 0, permanent = 0;

    denial_id_family(suspect->variant, suspect->device->model, prefix);
    while ((denial = next_in_force(list, prefix, denial, now))) {
        if (strcmp(denial->scope, "class") == 0 && strcmp(denial->variant, suspect->variant) == 0 &&
            !is_waivable(denial->reason) && !denylist_why_foreign(denial, suspect->machine)) {
            classes++;
            permanent += denial->expires == 0;
        }
    }
    if (classes < DENYLIST_CLASSES_PER_VARIANT)
        return;
    failure_set(&failure, last->reason, "it has failed on %d shape classes; on the last, %s",
                classes, last->detail);
    failure.evidence = last->evidence;
    put_failure(list, suspect, DENY_VARIANT, &failure, now,
                permanent < DENYLIST_CLASSES_PER_VARIANT ? now + DENYLIST_TIMEOUT_LIFE_S : 0);
}

struct verdict denylist_blame(struct denylist *list, const struct suspect *suspect,
                              enum denylist_scope scope, const struct failure *failure, int64_t now)
{
    /* An expired denial stays in the store, unseen, to tell a repeat from a first time. */
    Ovd__Denial *earlier = get_own(list, suspect, scope);
    /* Two devices can meet one failure at once, and that is not a repeat. */
    bool repeat = earlier && !is_waivable(earlier->reason) &&
                  (earlier->expires == 0 || !in_force(earlier, now));
    frame_free(earlier);

    int64_t expires = failure->timeout && !repeat ? now + DENYLIST_TIMEOUT_LIFE_S : 0;
    struct verdict verdict = put_failure(list, suspect, scope, failure, now, expires);
    if (scope == DENY_CLASS && !is_waivable(failure->reason))
        deny_variant_if_due(list, suspect, failure, now);
    return verdict;
}

/*
 * Thousands of patterns make equal ids likely. An operator's denials are found by their family, so
 * one whose id is another's takes the next. Sets denial->id, and gives what is stored under it.
 */
static Ovd__Denial *claim_id(struct denylist *list, Ovd__Denial *denial)
{
    Ovd__Denial *earlier;

    while ((earlier = store_get(list->store, denial->id)) &&
           strcmp(denial->reason, REASON_OPERATOR) == 0 &&
           (strcmp(earlier->reason, REASON_OPERATOR) != 0 ||
            strcmp(earlier->override, denial->override) != 0 ||
            !wire_same_pattern(earlier, denial))) {
        denial_id_next(denial->id);
        frame_free(earlier);
    }
    return earlier;
}

struct verdict denylist_add(struct denylist *list, const struct override *override,
                            const struct shape *pattern, const char *note, int64_t now,
                            int64_t expires)
{
    char id[DENIAL_ID_BYTES], keys[SHAPE_TEXT_BYTES];
    Ovd__Denial denial = OVD__DENIAL__INIT;
    struct wire_shape attributes;

    denial_id_make(REASON_OPERATOR, override->name, shape_format(pattern, keys), id);
    denial.id = id;
    denial.scope = *keys ? "pattern" : "override";
    denial.reason = REASON_OPERATOR;
    denial.detail = (char *)note;
    denial.expires = expires;
    denial.override = (char *) override->name;
    denial.n_shape = wire_shape(&attributes, pattern);
    denial.shape = attributes.list;

    Ovd__Denial *earlier = claim_id(list, &denial);
    if (in_force(earlier, now)) {
        if (expires && (!earlier->expires || earlier->expires > expires))
            denial.expires = earlier->expires;
        denial.detail = *note ? denial.detail : earlier->detail;
        denial.hits = earlier->hits;
    }

    struct verdict verdict = put(list, denial, override, pattern, now);
    frame_free(earlier);
    return verdict;
}

/* Whether `a` should give way to `b`. The order in which denials are merged must not matter. */
static bool is_weaker(const Ovd__Denial *a, const Ovd__Denial *b, const struct machine *machine)
{
    if (!denylist_why_foreign(a, machine) != !denylist_why_foreign(b, machine))
        return denylist_why_foreign(a, machine) != NULL;
    if (is_waivable(a->reason) != is_waivable(b->reason))
        return is_waivable(a->reason);
    return a->expires && (!b->expires || b->expires > a->expires);
}

enum denylist_merged denylist_merge(struct denylist *list, Ovd__Denial *denial,
                                    const struct machine *machine, int64_t now)
{
    if (!in_force(denial, now))
        return MERGED_EXPIRED;

    Ovd__Denial *earlier = claim_id(list, denial);
    bool wins = !in_force(earlier, now) || is_weaker(earlier, denial, machine);
    if (wins) {
        denial->hits = earlier ? earlier->hits : 0;
        denial->created = denial->created ? denial->created : now;
        store_put(list->store, denial->id, &denial->base, true);
        note_change(list);
    }
    frame_free(earlier);
    return wins ? MERGED_ADDED : MERGED_KNOWN;
}

void denylist_remove(struct denylist *list, const char *id)
{
    store_remove(list->store, id, true);
    note_change(list);
    log_event("info", EVENT_DENIAL_REMOVED, id, "denial %s removed", id);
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

void denylist_page(struct denylist *list, const char *prefix, const char *after, int64_t now,
                   Ovd__Denials *page)
{
    Ovd__Denial *denial = store_next(list->store, prefix, after);

    for (int count = 1; denial; count++) {
        if (!in_force(denial, now))
            denial = next_in_force(list, prefix, denial, now);
        if (!denial)
            break;
        page->denials = alloc_resize(page->denials, page->n_denials + 1, sizeof(Ovd__Denial *));
        page->denials[page->n_denials++] = denial;
        if (count == DENYLIST_PAGE_DENIALS) {
            page->next = denial->id;
            break;
        }
        denial = store_next(list->store, prefix, denial->id);
    }
}

void denylist_free_page(Ovd__Denials *page)
{
    for (size_t i = 0; i < page->n_denials; i++)
        frame_free(page->denials[i]);
    free(page->denials);
    ovd__denials__init(page);
}
