/* ovctl shapes. */
#include <stdlib.h>
#include <string.h>

#include "client/ovctl/commands/commands.h"
#include "client/ovctl/files/list_file.h"
#include "client/ovctl/offline.h"
#include "client/ovctl/output/member.h"
#include "client/ovctl/output/print.h"
#include "client/ovctl/output/sort.h"
#include "client/ovctl/output/to_json.h"
#include "client/ovctl/remote.h"
#include "kernels/contract/guard_op.h"

/* Shapes are sorted by keys and not by age, so that two lists can be compared. */
static int by_op_and_keys(const void *a, const void *b)
{
    const json_t *first = *(json_t *const *)a, *second = *(json_t *const *)b;
    char *keys[] = {print_to_string(json_object_get(first, "shape")),
                    print_to_string(json_object_get(second, "shape"))};
    int order = strcmp(member_string(first, "op", ""), member_string(second, "op", ""));

    if (!order)
        order = strverscmp(keys[0], keys[1]);
    free(keys[0]);
    free(keys[1]);
    return order;
}

static int fetch(const struct cli *cli, json_t **known, struct error *err)
{
    json_t *activity = NULL;

    if (!cli->options[OPTION_STATE])
        return remote_activity(cli, known, err);

    int rc = offline_ask(cli, OFFLINE_REQUEST(LIST_SHAPES, list_shapes, NOTHING), "activity",
                         &activity, err);
    *known = member_take(activity, "shapes");
    return rc;
}

static json_t *describe(const json_t *row)
{
    json_t *example = json_object_get(row, "example");
    char *keys = print_to_string(example);
    struct error ignored;
    const struct op *op;
    struct shape shape;
    bool known = !guard_op_find_or_native(member_string(row, "op", ""), &op, &ignored) &&
                 !shape_pattern_text(op, keys, &shape, &ignored);
    json_t *item = json_pack("{sO sO so}", "op", json_object_get(row, "op"), "shape", example,
                             "keys", known ? to_json_class_keys(&shape) : to_json_text(keys));

    free(keys);
    return item;
}

int shapes_list(struct cli *cli, json_t **answer, struct error *err)
{
    json_t *known, *shapes = json_array(), *row;
    size_t i;
    int rc = fetch(cli, &known, err);

    json_array_foreach (known, i, row)
        json_array_append_new(shapes, describe(row));
    if (!rc)
        *answer = sort_list(shapes, by_op_and_keys);
    json_decref(shapes);
    json_decref(known);
    return rc;
}

void shapes_print(const json_t *answer)
{
    list_file_write_shapes(stdout, answer);
}
