#include "daemon/store/class_text.h"

#include <string.h>

char *class_text_format(const struct shape *shape, char out[SHAPE_TEXT_BYTES])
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
