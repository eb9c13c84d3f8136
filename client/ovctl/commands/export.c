/* ovctl export. */
#include <string.h>

#include "client/ovctl/commands/commands.h"
#include "client/ovctl/commands/denials.h"
#include "client/ovctl/files/list_file.h"
#include "client/ovctl/files/output_file.h"
#include "client/ovctl/output/member.h"
#include "client/ovctl/output/print.h"
#include "client/ovctl/output/to_json.h"

struct writing {
    const struct cli *cli;
    json_t *shapes;
    FILE *stream;
    json_int_t denials;
};

static void write_denial(void *context, json_t *denial)
{
    struct writing *writing = context;

    /* A policy's bans travel with its file. An imported copy would outlive their removal there. */
    if (strcmp(member_string(denial, "source", ""), "policy") == 0)
        return;
    list_file_write_denial(writing->stream, denial);
    writing->denials++;
}

static int write_contents(FILE *stream, void *context, struct error *err)
{
    struct writing *writing = context;

    writing->stream = stream;
    list_file_write_shapes(stream, writing->shapes);
    return denials_visit(writing->cli, "", true, write_denial, writing, err);
}

int export_file(struct cli *cli, json_t **answer, struct error *err)
{
    const char *path = cli->args[0];
    struct writing writing = {cli};
    struct error unread = {0};
    json_t *shape;
    size_t i;
    int rc = shapes_list(cli, &writing.shapes, err);

    /* Damage to a folder's shapes must not keep its denials from being saved. */
    if (rc && cli->options[OPTION_STATE]) {
        error_format(&unread, rc, "%s", err->message);
        rc = 0;
    }
    /* Write exact shapes with no ranges, which a node of any release can import. */
    json_array_foreach (writing.shapes, i, shape)
        json_object_del(shape, "keys");
    if (!rc && strcmp(path, "-") == 0)
        rc = write_contents(stdout, &writing, err);
    else if (!rc && !(rc = output_file_write(path, write_contents, &writing, err)))
        *answer = json_pack("{so sI sI}", "path", to_json_text(path), "denials", writing.denials,
                            "shapes", (json_int_t)json_array_size(writing.shapes));
    if (!rc && unread.code)
        print_diagnostic("ovctl: warning: no shapes were exported: %s", unread.message);
    json_decref(writing.shapes);
    return rc;
}

void export_print(const json_t *answer)
{
    static const struct column FIELDS[] = {
        {"wrote", "path"}, {"denials", "denials"}, {"shapes", "shapes"}, {NULL}};

    print_fields(answer, FIELDS);
}
