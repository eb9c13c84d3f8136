#include "daemon/denials/denial_id.h"

#include <stdlib.h>

#include "daemon/common/digest.h"

void denial_id_group(const char *first, const char *second, char prefix[DENIAL_GROUP_DIGITS + 1])
{
    digest_texts((const char *[]){first, second, NULL}, prefix, DENIAL_GROUP_DIGITS + 1);
}

void denial_id_make(const char *first, const char *second, const char *key,
                    char id[DENIAL_ID_BYTES])
{
    denial_id_group(first, second, id);
    digest_texts((const char *[]){first, second, key, NULL}, id + DENIAL_GROUP_DIGITS,
                 DENIAL_ID_BYTES - DENIAL_GROUP_DIGITS);
}

void denial_id_next(char id[DENIAL_ID_BYTES])
{
    char *suffix = id + DENIAL_GROUP_DIGITS;

    snprintf(suffix, DENIAL_ID_BYTES - DENIAL_GROUP_DIGITS, "%08x",
             (unsigned)strtoul(suffix, NULL, 16) + 1);
}

char *denial_id_class(const struct shape *shape, char out[SHAPE_TEXT_BYTES])
{
    char value[SHAPE_VALUE_BYTES], copied[SHAPE_VALUE_BYTES];
    struct shape class = shape_class(shape);

    /* Defaults are left out, so that an id survives the op's gaining an attribute. */
    for (int i = 0; i < class.op->attr_count; i++) {
        const struct op_attr *attr = &class.op->attrs[i];
        const char *usual = attr->fallback;

        if (attr->implied) {
            int source = op_attr_source(class.op, i);
            usual = shape_format_value(&class.op->attrs[source], shape->values[source], copied);
        }
        if (usual && strcmp(shape_format_value(attr, class.values[i], value), usual) == 0)
            class.values[i] = SHAPE_ANY;
    }
    return shape_format(&class, out);
}
