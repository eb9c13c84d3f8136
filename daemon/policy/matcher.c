#include "daemon/policy/matcher.h"

#include <assert.h>
#include <stdlib.h>
#include <strings.h>

#include "base/alloc.h"
#include "base/array.h"
#include "base/text.h"
#include "daemon/policy/names.h"
#include "kernels/contract/guard_name.h"

enum { KEY_OP, KEY_BACKEND, KEY_ARCH, KEY_USER, KEY_DEVICE, KEY_FIRST_ATTR };

#define CONDITIONS_TEXT_BYTES 2048

/*
 * An architecture's number is its index here for a CPU, and the NN of sm_NN for a GPU. NN is at
 * least 10, so the two never collide.
 */
static const char *const CPUS[] = {"x86_64",  "aarch64", "ppc64le",
                                   "riscv64", "s390x",   "loongarch64"};

int64_t matcher_arch(const char *name)
{
    for (size_t i = 0; i < ARRAY_COUNT(CPUS); i++) {
        if (strcasecmp(name, CPUS[i]) == 0)
            return (int64_t)i;
    }
    if (strncasecmp(name, "sm_", 3) != 0)
        return -1;

    const char *number = name + 3;
    size_t digits = strspn(number, "0123456789");
    if (digits < 2 || digits > 3 || *number == '0' || number[digits])
        return -1;
    return strtol(number, NULL, 10);
}

enum backend matcher_backend_of_arch(int64_t arch)
{
    return arch < (int64_t)ARRAY_COUNT(CPUS) ? BACKEND_HOST : BACKEND_CUDA;
}

static bool is_for(const struct op_filter *filter, const struct op *op)
{
    return filter->op == op || (filter->op == &guard_op_any && op_is_guard(op));
}

const struct op_filter *matcher_filter(const struct matcher *matcher, const struct op *op)
{
    for (size_t i = 0; i < matcher->filter_count; i++) {
        if (is_for(&matcher->filters[i], op))
            return &matcher->filters[i];
    }
    return NULL;
}

const struct op *matcher_named_guard(const struct matcher *matcher, const char *name)
{
    for (size_t i = 0; i < matcher->filter_count; i++) {
        const struct op *op = matcher->filters[i].op;

        if (op_is_guard(op) && op != &guard_op_any && strcmp(op->name, name) == 0)
            return op;
    }
    return NULL;
}

void matcher_narrow_guards(struct matcher *matcher, const struct op *guard, bool may_be_typo)
{
    for (size_t i = 0; i < matcher->filter_count; i++) {
        if (matcher->filters[i].op == &guard_op_any) {
            matcher->filters[i].op = guard;
            matcher->filters[i].may_be_typo = may_be_typo;
        }
    }
}

static void add_filter(struct matcher *matcher, const struct op *op, bool may_be_typo)
{
    if (matcher_filter(matcher, op))
        return;
    matcher->filters =
        alloc_resize(matcher->filters, matcher->filter_count + 1, sizeof *matcher->filters);
    matcher->filters[matcher->filter_count++] =
        (struct op_filter){.op = op, .may_be_typo = may_be_typo};
}

void matcher_clear_filter(struct op_filter *filter)
{
    for (int i = 0; i < OP_MAX_ATTRS; i++)
        values_clear(&filter->attrs[i]);
}

static void remove_filter(struct matcher *matcher, size_t index)
{
    matcher_clear_filter(&matcher->filters[index]);
    matcher->filters[index] = matcher->filters[--matcher->filter_count];
}

static int read_op(const struct document *doc, const struct field *item, struct matcher *matcher)
{
    const struct op *op;
    const char *text;

    if (fields_text(doc, item, &text))
        return ERR_INVALID;
    if (matcher->filter_count == MATCHER_MAX_OPS)
        return document_fail(doc, item->value, "op: the list is over the limit of %d ops",
                             MATCHER_MAX_OPS);
    if (guard_name_find_op(text, &op, doc->err))
        return document_fail(doc, item->value, "%s", doc->err->message);
    add_filter(matcher, op, op_is_guard(op) && !guard_name_is_deliberate(text));
    return 0;
}

static int read_backend(const struct document *doc, const struct field *item,
                        struct matcher *matcher)
{
    enum backend backend;
    int rc = fields_backend(doc, item, &backend);

    if (!rc)
        values_add(&matcher->backends, backend);
    return rc;
}

static int read_arch(const struct document *doc, const struct field *item, struct matcher *matcher)
{
    char cpus[128] = "";
    const char *name;

    if (fields_text(doc, item, &name))
        return ERR_INVALID;

    int64_t arch = matcher_arch(name);
    if (arch < 0) {
        for (size_t i = 0; i < ARRAY_COUNT(CPUS); i++)
            text_append(cpus, sizeof cpus, ", %s", CPUS[i]);
        return document_fail(doc, item->value,
                             "unknown arch '%.80s': expected sm_ and a number (as in sm_90)%s",
                             name, cpus);
    }
    if (!values_accept(&matcher->backends, matcher_backend_of_arch(arch)))
        return document_fail(doc, item->value,
                             "arch '%s' can never match: this rule's backend excludes %s", name,
                             backend_name(matcher_backend_of_arch(arch)));
    values_add(&matcher->archs, arch);
    return 0;
}

static int read_user(const struct document *doc, const struct field *item, struct matcher *matcher)
{
    const char *name;
    int64_t user;

    if (fields_text(doc, item, &name))
        return ERR_INVALID;
    if (names_user(name, &user, doc->err))
        return fields_fail(doc, item);
    if (!names_is_uid(user) && !matcher->unknown_user)
        matcher->unknown_user = alloc_string(name);
    values_add(&matcher->users, user);
    return 0;
}

static int read_device(const struct document *doc, const struct field *item,
                       struct matcher *matcher)
{
    const char *name;

    if (fields_text(doc, item, &name))
        return ERR_INVALID;
    if (names_check_device(name, doc->err))
        return fields_fail(doc, item);
    values_add(&matcher->devices, names_device(name));
    return 0;
}

/* Formats the back end, arch, user and device keys as they were written. They must be valid. */
static char *describe_conditions(const struct document *doc, const struct field *fields)
{
    char text[CONDITIONS_TEXT_BYTES];

    *text = '\0';
    for (const struct field *list = &fields[KEY_BACKEND]; list < &fields[KEY_FIRST_ATTR]; list++) {
        size_t count = 0;

        if (list->value && !fields_count_items(doc, list, &count))
            text_append(text, sizeof text, "%s%s=", *text ? " " : "", list->name);
        for (size_t i = 0; i < count; i++)
            text_append(text, sizeof text, "%s%s", i ? "," : "",
                        (const char *)fields_item(doc, list, i).value->data.scalar.value);
    }
    return *text ? text_sanitize(alloc_string(text), false) : NULL;
}

/* Ops may accept different words for one attribute, so a value need only be valid for one op. */
static int read_attr_value(const struct document *doc, const struct field *item,
                           struct matcher *matcher)
{
    int rc = ERR_INVALID;

    for (size_t i = 0; i < matcher->filter_count; i++) {
        struct op_filter *filter = &matcher->filters[i];
        int index = op_attr_index(filter->op, item->name);

        if (values_read(doc, item, &filter->op->attrs[index], &filter->attrs[index]) == 0)
            rc = 0;
    }
    return rc;
}

static int read_items(const struct document *doc, const struct field *list, struct matcher *matcher,
                      int (*read)(const struct document *, const struct field *, struct matcher *))
{
    size_t count = 0;
    int rc = list->value ? fields_count_items(doc, list, &count) : 0;

    for (size_t i = 0; !rc && i < count; i++) {
        struct field item = fields_item(doc, list, i);
        rc = read(doc, &item, matcher);
    }
    return rc;
}

/*
 * Reads one attribute's condition, and drops the filter of each op that cannot meet it. That is an
 * error if the rule named the op.
 */
static int read_attr(const struct document *doc, const struct field *field, bool ops_named,
                     struct matcher *matcher)
{
    for (size_t i = matcher->filter_count; i-- > 0;) {
        const struct op *op = matcher->filters[i].op;
        if (op_attr_index(op, field->name) >= 0)
            continue;
        if (ops_named)
            return document_fail(doc, field->key, "%s has no attribute '%s'%s", op->name,
                                 field->name, op_is_guard(op) ? ": it is taken as a guard" : "");
        remove_filter(matcher, i);
    }
    if (matcher->filter_count == 0)
        return document_fail(doc, field->key,
                             "no op has both '%s' and this rule's other attributes", field->name);

    int rc = read_items(doc, field, matcher, read_attr_value);
    for (size_t i = matcher->filter_count; !rc && i-- > 0;) {
        const struct op_filter *filter = &matcher->filters[i];
        if (filter->attrs[op_attr_index(filter->op, field->name)].count)
            continue;
        if (ops_named)
            return document_fail(doc, field->value, "%s takes none of these values of '%s'",
                                 filter->op->name, field->name);
        remove_filter(matcher, i);
    }
    return rc;
}

/* Appends the op's attributes that are not yet among the keys. Returns the new count. */
static size_t add_keys(struct field fields[FIELDS_MAX_KEYS], size_t count, const struct op *op)
{
    for (int i = 0; i < op->attr_count; i++) {
        size_t at = 0;
        while (at < count && strcmp(fields[at].name, op->attrs[i].name) != 0)
            at++;
        assert(at < FIELDS_MAX_KEYS);
        fields[at].name = op->attrs[i].name;
        count += at == count;
    }
    return count;
}

/* Appends the attributes of every op to the fixed keys. Returns the total number of keys. */
static size_t list_keys(struct field fields[FIELDS_MAX_KEYS])
{
    size_t count = KEY_FIRST_ATTR;

    for (const struct op *const *op = op_table; *op; op++)
        count = add_keys(fields, count, *op);
    return add_keys(fields, count, &guard_op_any);
}

int matcher_read(const struct document *doc, const struct field *match, struct matcher *matcher)
{
    struct field fields[FIELDS_MAX_KEYS] = {{"op"}, {"backend"}, {"arch"}, {"user"}, {"device"}};
    size_t count = list_keys(fields);

    *matcher = (struct matcher){0};
    /* Commenting out a rule's last condition must not widen it to every call. */
    if (match->value && document_is_null(match->value))
        return document_fail(doc, match->key,
                             "'match' has no value: to match every call, leave the key out");
    if (fields_read(doc, match, fields, count) ||
        read_items(doc, &fields[KEY_OP], matcher, read_op) ||
        read_items(doc, &fields[KEY_BACKEND], matcher, read_backend) ||
        read_items(doc, &fields[KEY_ARCH], matcher, read_arch) ||
        read_items(doc, &fields[KEY_USER], matcher, read_user) ||
        read_items(doc, &fields[KEY_DEVICE], matcher, read_device))
        return ERR_INVALID;
    matcher->conditions = describe_conditions(doc, fields);

    bool ops_named = matcher->filter_count > 0;
    for (const struct op *const *op = op_table; !ops_named && *op; op++)
        add_filter(matcher, *op, false);
    if (!ops_named)
        add_filter(matcher, &guard_op_any, false);
    for (size_t i = KEY_FIRST_ATTR; i < count; i++) {
        if (fields[i].value && read_attr(doc, &fields[i], ops_named, matcher))
            return ERR_INVALID;
    }
    return 0;
}

void matcher_clear(struct matcher *matcher)
{
    while (matcher->filter_count)
        remove_filter(matcher, 0);
    free(matcher->filters);
    values_clear(&matcher->backends);
    values_clear(&matcher->archs);
    values_clear(&matcher->users);
    values_clear(&matcher->devices);
    free(matcher->conditions);
    free(matcher->unknown_user);
}

bool matcher_accepts_op(const struct matcher *matcher, const struct op *op)
{
    return matcher_filter(matcher, op) != NULL;
}

bool matcher_accepts_backend(const struct matcher *matcher, enum backend backend)
{
    for (size_t i = 0; i < matcher->archs.count; i++) {
        if (matcher_backend_of_arch(matcher->archs.ranges[i].min) == backend)
            return true;
    }
    return matcher->archs.count == 0 && values_accept(&matcher->backends, backend);
}

bool matcher_filter_accepts(const struct op_filter *filter, const struct shape *shape)
{
    bool takes = filter && is_for(filter, shape->op);

    for (int i = 0; takes && i < shape->op->attr_count; i++)
        takes = values_accept(&filter->attrs[i], shape->values[i]);
    return takes;
}

struct origin_values matcher_number_origin(const struct origin *origin)
{
    struct origin_values values = {
        origin->backend, matcher_arch(origin->arch), origin->user, {-1, -1, -1}};

    if (origin->device) {
        values.device[0] = origin->device_number;
        values.device[1] = names_device(origin->device);
        values.device[2] = names_device(origin->model);
    }
    return values;
}

bool matcher_accepts_origin(const struct matcher *matcher, const struct origin_values *origin)
{
    bool device = false;

    for (size_t i = 0; !device && i < ARRAY_COUNT(origin->device); i++)
        device = values_accept(&matcher->devices, origin->device[i]);
    return device && values_accept(&matcher->users, origin->user) &&
           values_accept(&matcher->backends, origin->backend) &&
           values_accept(&matcher->archs, origin->arch);
}

bool matcher_accepts(const struct matcher *matcher, const struct shape *shape,
                     const struct origin_values *origin)
{
    return matcher_filter_accepts(matcher_filter(matcher, shape->op), shape) &&
           matcher_accepts_origin(matcher, origin);
}
