#include "daemon/denials/import.h"

#include <stdlib.h>

#include "base/array.h"
#include "base/text.h"
#include "kernels/contract/guard_op.h"

static int check_text(const char *name, const char *text, size_t limit_bytes, bool multiline,
                      struct error *err)
{
    if (strlen(text) > limit_bytes)
        return error_set(err, ERR_LIMIT, "`%s` has %zu bytes: the limit is %zu", name, strlen(text),
                         limit_bytes);
    if (!text_is_clean(text, multiline))
        return error_set(err, ERR_INVALID, "`%s` is not printable UTF-8", name);
    return 0;
}

/* Checks every string, since other protobuf libraries reject a whole reply over invalid UTF-8. */
/* NOLINTNEXTLINE(misc-no-recursion): the schema has no recursive message. */
static int check_strings(const ProtobufCMessage *message, struct error *err)
{
    int rc = 0;

    for (unsigned i = 0; message && i < message->descriptor->n_fields; i++) {
        const ProtobufCFieldDescriptor *field = &message->descriptor->fields[i];
        void *const *values = (void *const *)((const char *)message + field->offset);
        const void *quantifier = (const char *)message + field->quantifier_offset;
        size_t count = 1;

        if (field->label == PROTOBUF_C_LABEL_REPEATED) {
            count = *(const size_t *)quantifier;
            values = *values;
        } else if (field->flags & PROTOBUF_C_FIELD_FLAG_ONEOF) {
            count = *(const uint32_t *)quantifier == field->id;
        }
        for (size_t j = 0; !rc && j < count; j++) {
            if (field->type == PROTOBUF_C_TYPE_STRING)
                rc = check_text(field->name, values[j], DENYLIST_EVIDENCE_LIMIT_BYTES, true, err);
            else if (field->type == PROTOBUF_C_TYPE_MESSAGE)
                rc = check_strings(values[j], err);
        }
    }
    return rc;
}

/* The scope determines the id, so a wrong scope would deny something else. */
static int check_scope(const Ovd__Denial *denial, struct error *err)
{
    const char *scope = denial->scope;

    if (denial_is_ban(denial)) {
        const char *right = denial->n_shape ? "pattern" : "override";
        if (strcmp(scope, right) != 0)
            return error_set(err, ERR_INVALID, "an operator's denial %s keys has the scope \"%s\"",
                             denial->n_shape ? "with" : "without", right);
    } else if (strcmp(scope, "class") != 0 && strcmp(scope, "variant") != 0 &&
               strcmp(scope, "override") != 0) {
        return error_set(err, ERR_INVALID,
                         "unknown scope '%s': expected class, variant or override", scope);
    }
    return 0;
}

/* Its variant determines whom it binds, so that must agree with the user that it shows. */
static int check_guard(const Ovd__Denial *denial, struct error *err)
{
    char variant[DIGEST_TEXT_BYTES];

    if (!denial->guard)
        return *denial->script ? error_set(err, ERR_INVALID, "a `script` needs a `guard`") : 0;
    if (denial_is_ban(denial))
        return error_set(err, ERR_INVALID, "an operator's denial binds all, and has no `guard`");
    if (guard_op_check_name(denial->override, err))
        return err->code;
    if (!denial_is_of_guard(denial))
        return error_set(err, ERR_INVALID, "a guard's `op` and `override` must be the same");
    denial_guard_variant(denial->override, denial->guard, variant);
    if (strcmp(denial->variant, variant) != 0)
        return error_set(err, ERR_INVALID, "the `variant` of this guard for uid %u is \"%s\"",
                         denial->guard->uid, variant);
    return check_text("script", denial->script, DENIAL_SCRIPT_LIMIT_BYTES, true, err);
}

static int check_fields(const Ovd__Denial *denial, struct error *err)
{
    const char *const names[][2] = {
        {"op", denial->op},           {"override", denial->override},
        {"reason", denial->reason},   {"scope", denial->scope},
        {"variant", denial->variant}, {"device_model", denial->device_model},
        {"arch", denial->arch}};
    size_t needed = denial_is_ban(denial) ? 4 : ARRAY_COUNT(names);
    size_t size = ovd__denial__get_packed_size(denial);

    if (size > IMPORT_DENIAL_LIMIT_BYTES)
        return error_set(err, ERR_LIMIT, "the denial has %zu bytes: the limit is %d", size,
                         IMPORT_DENIAL_LIMIT_BYTES);
    for (size_t i = 0; i < needed; i++) {
        if (!*names[i][1])
            return error_set(err, ERR_INVALID, "the denial has no `%s`", names[i][0]);
        if (check_text(names[i][0], names[i][1], sizeof((struct device *)0)->model, false, err))
            return err->code;
    }
    if (*denial->foreign || denial->terms)
        return error_set(err, ERR_INVALID, "`%s` is for each daemon to say",
                         denial->terms ? "terms" : "foreign");
    if (*denial->source || *denial->conditions)
        return error_set(err, ERR_INVALID,
                         "a ban with a `source` or `conditions` belongs under `deny` in a policy");
    if (check_text("detail", denial->detail, DENYLIST_NOTE_LIMIT_BYTES, true, err))
        return err->code;
    return check_strings(&denial->base, err);
}

/* Values must be spelt as the daemon spells them, since stored patterns are compared as text. */
static int check_spelling(const Ovd__Denial *denial, const struct op_filter *pattern,
                          struct error *err)
{
    int rc = 0;

    for (size_t i = 0; !rc && i < denial->n_shape; i++) {
        const Ovd__Attribute *attribute = denial->shape[i];
        int index = op_attr_index(pattern->op, attribute->name);
        char *spelt = pattern_format_values(pattern, index);
        bool is_set = strpbrk(spelt, ".,"), is_word = is_set || pattern->op->attrs[index].words;

        if (is_set && !denial_is_ban(denial))
            rc = error_set(err, ERR_INVALID, "%s: only an operator's denial has ranges and lists",
                           attribute->name);
        else if (is_word != (attribute->value_case == OVD__ATTRIBUTE__VALUE_WORD) ||
                 (is_word && strcmp(spelt, attribute->word) != 0))
            rc = error_set(err, ERR_INVALID, is_word ? "%s: write \"%s\"" : "%s: write %s",
                           pattern->op->attrs[index].name, spelt);
        free(spelt);
    }
    return rc ? rc : pattern_check_size(pattern, err);
}

int import_check(const Ovd__Denial *denial, char id[STORE_ID_BYTES], struct error *err)
{
    Ovd__Denial without_script = *denial;
    struct op_filter pattern;

    without_script.script = "";
    if (check_fields(&without_script, err) || check_scope(denial, err) || check_guard(denial, err))
        return err->code;

    int rc = denial_pattern(denial, &pattern, err);
    if (!rc)
        rc = check_spelling(denial, &pattern, err);
    matcher_clear_filter(&pattern);
    if (!rc && !denial_make_id(denial, id))
        rc = error_set(err, ERR_NOT_FOUND, "the shape is not a whole one");
    if (rc != ERR_NOT_FOUND || !database_is_id(denial->id))
        return rc;
    text_copy(id, STORE_ID_BYTES, denial->id);
    return 0;
}
