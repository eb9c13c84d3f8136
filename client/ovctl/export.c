/* ovctl export. */
#include <string.h>

#include "client/ovctl/commands.h"
#include "client/ovctl/denials.h"
#include "client/ovctl/inventory.h"
#include "client/ovctl/output.h"
#include "client/ovctl/print.h"
#include "client/ovctl/view.h"

struct writing {
    const struct cli *cli;
    json_t *shapes;
    FILE *stream;
    json_int_t denials;
};

static void write_denial(void *context, json_t *denial)
{
    struct writing *writing = context;

    inventory_write_denial(writing->stream, denial);
    writing->denials++;
}

static int write_contents(FILE *stream, void *context, struct error *err)
{
    struct writing *writing = context;

    writing->stream = stream;
    inventory_write_shapes(stream, writing->shapes);
    return denials_visit(writing->cli, "", write_denial, writing, err);
}

int export_file(struct cli *cli, json_t **answer, struct error *err)
{
    const char *path = cli->args[0];
    struct writing writing = {cli};
    int rc = shapes_list(cli, &writing.shapes, err);

    if (!rc && strcmp(path, "-") == 0)
        rc = write_contents(stdout, &writing, err);
    else if (!rc && !(rc = output_write(path, write_contents, &writing, err)))
        *answer = json_pack("{so sI sI}", "path", view_text(path), "denials", writing.denials,
                            "shapes", (json_int_t)json_array_size(writing.shapes));
    json_decref(writing.shapes);
    return rc;
}

void export_print(const json_t *answer)
{
    static const struct column FIELDS[] = {
        {"wrote", "path"}, {"denials", "denials"}, {"shapes", "shapes"}, {NULL}};

    print_fields(answer, FIELDS);
}
