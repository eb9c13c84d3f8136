#include "kernels/contract/op.h"

#include <strings.h>

#include "base/text.h"

const char *const op_flag_words[] = {"no", "yes", NULL};
const char *const op_float_or_none_words[] = {"none", "f32", "f16", "bf16", NULL};

int op_find(const char *name, const struct op **op, struct error *err)
{
    char known[256] = "";

    for (const struct op *const *row = op_table; *row; row++) {
        if (strcasecmp((*row)->name, name) == 0) {
            *op = *row;
            return 0;
        }
    }
    for (const struct op *const *row = op_table; *row; row++)
        text_append_item(known, sizeof known, (*row)->name);
    return error_set(err, ERR_NOT_FOUND, "unknown op '%.80s': expected %s", name, known);
}

size_t op_index(const struct op *op)
{
    size_t index = 0;

    while (op_table[index] != op)
        index++;
    return index;
}

int op_operand_index(const struct op *op, const char *name)
{
    int i = op->operand_count - 1;

    while (i >= 0 && strcmp(op->operands[i].name, name) != 0)
        i--;
    return i;
}

int op_scalar_index(const struct op *op, const char *name)
{
    int i = op->scalar_count - 1;

    while (i >= 0 && strcasecmp(op->scalars[i].name, name) != 0)
        i--;
    return i;
}

int op_attr_index(const struct op *op, const char *name)
{
    int i = op->attr_count - 1;

    while (i >= 0 && strcasecmp(op->attrs[i].name, name) != 0)
        i--;
    return i;
}

bool op_shape_fixes_scalar(const struct op *op, int index)
{
    int attr = op_attr_index(op, op->scalars[index].name);

    return attr >= 0 && !op->attrs[attr].nonzero;
}

int op_attr_source(const struct op *op, int index)
{
    const char *fallback = op->attrs[index].fallback;
    int source = fallback ? op_attr_index(op, fallback) : -1;

    return source < index ? source : -1;
}

bool op_updates(const struct op *op, const struct ovd_problem *problem, int index)
{
    if (problem->operands[index].in_place)
        return true;
    return op->updates && op->operands[index].output && problem->operands[index].dtype &&
           op->updates(problem, index);
}
