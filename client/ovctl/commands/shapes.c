/* ovctl shapes. */
#include <stdlib.h>
#include <string.h>

#include "client/ovctl/commands/commands.h"
#include "client/ovctl/files/inventory.h"
#include "client/ovctl/offline.h"
#include "client/ovctl/output/print.h"
#include "client/ovctl/output/to_json.h"
#include "client/ovctl/remote.h"

/* Not by age, so that two lists can be compared. */
static int by_op_and_keys(const void *a, const void *b)
{
    const json_t *first = *(json_t *const *)a, *second = *(json_t *const *)b;
    char *keys[] = {print_to_string(json_object_get(first, "shape")),
                    print_to_string(json_object_get(second, "shape"))};
    int order = strcmp(view_string(first, "op", ""), view_string(second, "op", ""));

    if (!order)
        order = strverscmp(keys[0], keys[1]);
    free(keys[0]);
    free(keys[1]);
    return order;
}

static int fetch(const struct cli *cli, json_t **known, struct error *err)
{
    Ovd__OfflineRequest request = OVD__OFFLINE_REQUEST__INIT;
    json_t *activity = NULL;

    if (!cli->options[OPTION_STATE])
        return remote_activity(cli, known, err);
    request.state = (char *)cli->options[OPTION_STATE];
    request.body_case = OVD__OFFLINE_REQUEST__BODY_LIST_SHAPES;
    request.list_shapes = NOTHING;

    int rc = offline_ask(cli, &request, "activity", &activity, err);
    *known = json_incref(json_object_get(activity, "shapes"));
    json_decref(activity);
    return rc;
}

static json_t *describe(const json_t *row)
{
    json_t *example = json_object_get(row, "example");
    char *keys = print_to_string(example);
    struct error ignored;
    const struct op *op;
    struct shape shape;
    bool known = !op_find(view_string(row, "op", ""), &op, &ignored) &&
                 !shape_pattern_text(op, keys, &shape, &ignored);
    json_t *item = json_pack("{sO sO so}", "op", json_object_get(row, "op"), "shape", example,
                             "keys", known ? view_with_class(&shape) : view_text(keys));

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
        *answer = view_sorted(shapes, by_op_and_keys);
    json_decref(shapes);
    json_decref(known);
    return rc;
}

void shapes_print(const json_t *answer)
{
    inventory_write_shapes(stdout, answer);
}
