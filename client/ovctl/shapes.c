/* ovctl shapes. */
#include <stdlib.h>
#include <string.h>

#include "client/ovctl/commands.h"
#include "client/ovctl/inventory.h"
#include "client/ovctl/print.h"
#include "client/ovctl/remote.h"
#include "client/ovctl/view.h"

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

int shapes_list(struct cli *cli, json_t **answer, struct error *err)
{
    json_t *known, *shapes = json_array(), *row;
    size_t i;
    int rc = remote_activity(cli, &known, err);

    json_array_foreach (known, i, row)
        json_array_append_new(shapes, json_pack("{sO sO}", "op", json_object_get(row, "op"),
                                                "shape", json_object_get(row, "example")));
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
