#include "daemon/denials/denial.h"

#include <inttypes.h>
#include <stdlib.h>
#include <strings.h>

#include "base/alloc.h"
#include "base/text.h"
#include "daemon/common/digest.h"
#include "kernels/contract/guard_op.h"
#include "proto/reason.h"

void denial_id_group(const char *first, const char *second, char prefix[DENIAL_GROUP_DIGITS + 1])
{
    digest_texts((const char *[]){first, second, NULL}, prefix, DENIAL_GROUP_DIGITS + 1);
}

void denial_id_make(const char *first, const char *second, const char *key, char id[STORE_ID_BYTES])
{
    denial_id_group(first, second, id);
    digest_texts((const char *[]){first, second, key, NULL}, id + DENIAL_GROUP_DIGITS,
                 STORE_ID_BYTES - DENIAL_GROUP_DIGITS);
}

void denial_id_next(char id[STORE_ID_BYTES])
{
    char *suffix = id + DENIAL_GROUP_DIGITS;

    snprintf(suffix, STORE_ID_BYTES - DENIAL_GROUP_DIGITS, "%08x",
             (unsigned)strtoul(suffix, NULL, 16) + 1);
}

void denial_guard_variant(const char *name, const Ovd__GuardOwner *owner,
                          char variant[DIGEST_TEXT_BYTES])
{
    char user[16];

    snprintf(user, sizeof user, "%u", owner->uid);
    digest_texts((const char *[]){"guard", name, owner->identity, user, NULL}, variant,
                 DIGEST_TEXT_BYTES);
}

static Ovd__Attribute *new_attribute(const struct op_filter *pattern, int index)
{
    Ovd__Attribute *attribute = alloc_zeroed(1, sizeof *attribute);
    char *text = pattern_format_values(pattern, index);

    ovd__attribute__init(attribute);
    attribute->name = alloc_string(pattern->op->attrs[index].name);
    if (pattern->op->attrs[index].words || strpbrk(text, ".,")) {
        attribute->value_case = OVD__ATTRIBUTE__VALUE_WORD;
        attribute->word = text;
    } else {
        attribute->value_case = OVD__ATTRIBUTE__VALUE_NUMBER;
        attribute->number = pattern->attrs[index].ranges[0].min;
        free(text);
    }
    return attribute;
}

Ovd__Denial *denial_new_ban(const char *override, const struct op_filter *pattern, const char *note,
                            const char *added_by)
{
    Ovd__Denial *denial = alloc_zeroed(1, sizeof *denial);

    ovd__denial__init(denial);
    denial->shape = alloc_zeroed(OP_MAX_ATTRS, sizeof(Ovd__Attribute *));
    for (int i = 0; i < pattern->op->attr_count; i++) {
        if (pattern->attrs[i].count)
            denial->shape[denial->n_shape++] = new_attribute(pattern, i);
    }
    denial->id = alloc_zeroed(STORE_ID_BYTES, 1);
    denial->op = alloc_string(pattern->op->name);
    denial->override = alloc_string(override);
    denial->scope = alloc_string(denial->n_shape ? "pattern" : "override");
    denial->reason = alloc_string(REASON_OPERATOR);
    denial->detail = text_sanitize(alloc_string(note), true);
    denial->added_by = text_sanitize(alloc_string(added_by), false);
    denial->release = alloc_string(OVD_VERSION);
    denial_make_id(denial, denial->id);
    return denial;
}

bool denial_is_ban(const Ovd__Denial *denial)
{
    return strcmp(denial->reason, REASON_OPERATOR) == 0;
}

bool denial_is_of_guard(const Ovd__Denial *denial)
{
    struct error ignored;

    return (denial->guard || denial_is_ban(denial)) && strcmp(denial->op, denial->override) == 0 &&
           !guard_op_check_name(denial->op, &ignored);
}

bool denial_is_waivable(const char *reason)
{
    return strcmp(reason, REASON_LOCAL_MEMORY) == 0 || strcmp(reason, REASON_NO_NATIVE_CODE) == 0 ||
           strcmp(reason, REASON_SLOWER) == 0;
}

int64_t denial_uptime_end(const Ovd__Denial *denial, const struct clock_reading *now)
{
    const Ovd__DenialTerms *terms = denial->terms;

    return terms && strcmp(terms->boot_id, now->boot_id) == 0 ? terms->uptime_end : 0;
}

int64_t denial_end(const Ovd__Denial *denial, const struct clock_reading *now)
{
    int64_t left = denial_uptime_end(denial, now) - now->uptime;

    return denial->expires && left > 0 && now->date + left > denial->expires ? now->date + left
                                                                             : denial->expires;
}

bool denial_in_force(const Ovd__Denial *denial, const struct clock_reading *now)
{
    return denial && (!denial->expires || denial_end(denial, now) > now->date);
}

static const char *value_text(const Ovd__Attribute *attribute, char number[SHAPE_VALUE_BYTES])
{
    if (attribute->value_case == OVD__ATTRIBUTE__VALUE_WORD)
        return attribute->word;
    snprintf(number, SHAPE_VALUE_BYTES, "%" PRId64, attribute->number);
    return number;
}

int denial_pattern(const Ovd__Denial *denial, struct op_filter *pattern, struct error *err)
{
    char number[SHAPE_VALUE_BYTES];
    int rc = 0;

    *pattern = (struct op_filter){0};
    if (denial_is_of_guard(denial) ? guard_op_find(denial->op, &pattern->op, err)
                                   : op_find(denial->op, &pattern->op, err))
        return err->code = ERR_NOT_FOUND;
    for (size_t i = 0; !rc && i < denial->n_shape; i++)
        rc =
            pattern_add(pattern, denial->shape[i]->name, value_text(denial->shape[i], number), err);
    return rc;
}

bool denial_shape(const Ovd__Denial *denial, struct shape *shape)
{
    struct op_filter pattern;
    struct error ignored;
    bool exact = !denial_pattern(denial, &pattern, &ignored);

    shape->op = pattern.op;
    for (int i = 0; i < OP_MAX_ATTRS; i++) {
        const struct value_set *set = &pattern.attrs[i];

        shape->values[i] = set->count ? set->ranges[0].min : SHAPE_ANY;
        exact =
            exact && (!set->count || (set->count == 1 && set->ranges[0].max == shape->values[i]));
    }
    matcher_clear_filter(&pattern);
    return exact;
}

static bool same_attribute(const Ovd__Attribute *a, const Ovd__Attribute *b)
{
    char first[SHAPE_VALUE_BYTES], second[SHAPE_VALUE_BYTES];

    return strcasecmp(a->name, b->name) == 0 &&
           strcmp(value_text(a, first), value_text(b, second)) == 0;
}

bool denial_same_pattern(const Ovd__Denial *a, const Ovd__Denial *b)
{
    bool same = a->n_shape == b->n_shape;

    for (size_t i = 0; same && i < a->n_shape; i++) {
        same = false;
        for (size_t j = 0; !same && j < b->n_shape; j++)
            same = same_attribute(a->shape[i], b->shape[j]);
    }
    return same;
}

static bool make_ban_id(const Ovd__Denial *denial, char id[STORE_ID_BYTES])
{
    struct op_filter pattern;
    struct error ignored;
    bool known = !denial_pattern(denial, &pattern, &ignored);

    if (known) {
        char *keys = pattern_format(&pattern);
        denial_id_make(REASON_OPERATOR, denial->override, keys, id);
        free(keys);
    }
    matcher_clear_filter(&pattern);
    return known;
}

bool denial_make_id(const Ovd__Denial *denial, char id[STORE_ID_BYTES])
{
    bool is_class = strcmp(denial->scope, "class") == 0;
    char text[SHAPE_TEXT_BYTES];
    struct shape shape;

    if (denial_is_ban(denial))
        return make_ban_id(denial, id);
    if (!denial_shape(denial, &shape) || (is_class && !shape_has_class(&shape)))
        return false;
    denial_id_make(denial->variant, denial->device_model,
                   is_class ? class_text_format(&shape, text) : "*", id);
    return true;
}

const char *denial_why_foreign(const Ovd__Denial *denial, const struct machine *machine)
{
    bool arch = false, model = false;
    struct op_filter pattern;
    struct error ignored;
    int rc = denial_pattern(denial, &pattern, &ignored);

    matcher_clear_filter(&pattern);
    if (rc)
        return "an op or key that this release lacks";
    if (denial_is_ban(denial))
        return NULL;
    for (int i = 0; i < machine->device_count; i++) {
        arch |= strcmp(denial->arch, machine->devices[i].arch) == 0;
        model |= strcmp(denial->device_model, machine->devices[i].model) == 0;
    }
    if (!arch || !model)
        return arch ? "another model of device" : "another architecture";
    if (!denial->guard && !*denial->code_hash &&
        strcmp(denial->compiler, machine->cc.version) != 0 &&
        strcmp(denial->compiler, machine->nvrtc.version) != 0)
        return "another compiler";
    return NULL;
}

/* A ban is tied to no machine, so only a lift with no back end or arch can remove it. */
static bool lift_matches_machine(const struct matcher *matcher, const Ovd__Denial *denial)
{
    int64_t arch = matcher_arch(denial->arch);

    if (denial_is_ban(denial))
        return !matcher->conditions;
    return values_accept(&matcher->archs, arch) &&
           values_accept(&matcher->backends, matcher_backend_of_arch(arch));
}

/* All of the denial's shapes must be among the lift's, or it would lift more than was meant. */
static bool lift_matches_shapes(const struct matcher *matcher, const Ovd__Denial *denial)
{
    const struct op_filter *filter = NULL;
    struct op_filter pattern;
    struct error ignored;

    if (!denial_pattern(denial, &pattern, &ignored))
        filter = matcher_filter(matcher, pattern.op);

    /*
     * A denial of a whole variant records the shape that failed last, but covers every shape. So
     * only a lift with no shape keys matches it.
     */
    bool has_limits = denial_is_ban(denial) || strcmp(denial->scope, "class") == 0;
    bool takes = filter;
    for (int i = 0; takes && i < OP_MAX_ATTRS; i++)
        takes = has_limits ? values_include(&filter->attrs[i], &pattern.attrs[i])
                           : !filter->attrs[i].count;
    matcher_clear_filter(&pattern);
    return takes;
}

const struct ban *denial_find_lift(const Ovd__Denial *denial, const struct policy *policy)
{
    const struct ban_list *lifts = policy_lift_list(policy);
    int64_t since = denial->terms && denial->terms->outlives > denial->created
                        ? denial->terms->outlives
                        : denial->created;
    const struct ban *latest = NULL;

    for (size_t i = 0; !*denial->source && i < lifts->count; i++) {
        const struct ban *lift = &lifts->entries[i];

        if (lift->before > (latest ? latest->before : since) &&
            strcmp(lift->override, denial->override) == 0 &&
            (lift->reason ? strcmp(lift->reason, denial->reason) == 0 : !denial_is_ban(denial)) &&
            lift_matches_machine(&lift->matcher, denial) &&
            lift_matches_shapes(&lift->matcher, denial))
            latest = lift;
    }
    return latest;
}

char *denial_describe(const Ovd__Denial *denial)
{
    char keys[PATTERN_LIMIT_BYTES], number[SHAPE_VALUE_BYTES];
    struct shape shape;

    *keys = '\0';
    for (size_t i = 0; i < denial->n_shape; i++)
        text_append(keys, sizeof keys, "%s%s=%s", i ? " " : "", denial->shape[i]->name,
                    value_text(denial->shape[i], number));
    if (strcmp(denial->scope, "class") == 0 && denial_shape(denial, &shape))
        shape_format_with_class(&shape, keys);
    return alloc_format("denial %s of %s (%s), for %s%s%s", denial->id, denial->override,
                        denial->reason, *keys ? keys : "every shape",
                        *denial->conditions ? " with " : "", denial->conditions);
}
