/* ovctl override list and check. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/alloc.h"
#include "client/ovctl/commands.h"
#include "client/ovctl/offline.h"
#include "client/ovctl/print.h"
#include "client/ovctl/remote.h"
#include "client/ovctl/view.h"

int override_list(struct cli *cli, json_t **answer, struct error *err)
{
    Ovd__OfflineRequest request = OVD__OFFLINE_REQUEST__INIT;
    json_t *listing, *problem;
    size_t i;

    request.body_case = OVD__OFFLINE_REQUEST__BODY_LIST_OVERRIDES;
    request.list_overrides = &(Ovd__Empty)OVD__EMPTY__INIT;
    int rc = cli->folder_count ? offline_ask(cli, &request, "overrides", &listing, err)
                               : remote_list_overrides(cli, &listing, err);
    if (rc)
        return rc;

    json_array_foreach (json_object_get(listing, "problems"), i, problem) {
        if (json_is_string(problem))
            print_diagnostic("ovctl: warning: %s", json_string_value(problem));
    }
    *answer = json_incref(json_object_get(listing, "overrides"));
    json_decref(listing);
    return 0;
}

void override_print_list(const json_t *answer)
{
    static const struct column COLUMNS[] = {
        {"NAME", "name"},
        {"OP", "op"},
        {"BACKEND", "backend"},
        {"PRIORITY", "priority"},
        {"FOLDER", "path"},
        {"DESCRIPTION", "description"},
        {NULL},
    };
    json_t *rows = json_deep_copy(answer), *row;
    size_t i;

    json_array_foreach (rows, i, row) {
        if (json_is_true(json_object_get(row, "shipped")))
            json_object_set_new(row, "path", json_string("(shipped)"));
    }
    if (json_array_size(rows))
        print_table(rows, COLUMNS);
    else
        print_line("No overrides.");
    json_decref(rows);
}

int override_new(struct cli *cli, json_t **answer, struct error *err)
{
    Ovd__OfflineRequest request = OVD__OFFLINE_REQUEST__INIT;
    Ovd__NewOverride wanted = OVD__NEW_OVERRIDE__INIT;
    json_t *folder;

    wanted.name = cli->args[0];
    wanted.op = cli->args[1];
    if (cli->options[OPTION_BACKEND])
        wanted.backend = (char *)cli->options[OPTION_BACKEND];
    request.body_case = OVD__OFFLINE_REQUEST__BODY_NEW_OVERRIDE;
    request.new_override = &wanted;

    int rc = offline_ask(cli, &request, "folder", &folder, err);
    if (rc)
        return rc == ERR_INVALID ? ERR_USAGE : rc;
    *answer = json_incref(json_object_get(folder, "override"));
    json_object_set(*answer, "files", json_object_get(folder, "files"));
    json_decref(folder);
    return 0;
}

void override_print_new(const json_t *answer)
{
    static const struct column FILES[] = {{"files", "files"}, {NULL}};

    print_override(answer);
    print_fields(answer, FILES);
    print_field("next", "ovctl override check ./%s", view_string(answer, "name", ""));
}

/* Moves each shape's kernels to one list, where they carry their shape. */
static void flatten_kernels(json_t *report)
{
    json_t *kernels = json_array(), *shape, *kernel;
    size_t i, j;

    json_array_foreach (json_object_get(report, "shapes"), i, shape) {
        json_array_foreach (json_object_get(shape, "kernels"), j, kernel) {
            json_object_set(kernel, "shape", json_object_get(shape, "shape"));
            json_array_append(kernels, kernel);
        }
        json_object_del(shape, "kernels");
    }
    json_object_set_new(report, "kernels", kernels);
}

static bool has_failed(const json_t *shape)
{
    const char *result = view_string(shape, "result", "");

    return strcmp(result, "compiled") != 0 && strcmp(result, "unsupported") != 0;
}

static int name_the_failure(const json_t *report, struct error *err)
{
    const char *name = view_string(json_object_get(report, "override"), "name", "");
    json_t *shape;
    size_t i;

    json_array_foreach (json_object_get(report, "shapes"), i, shape) {
        if (has_failed(shape))
            return error_set(err, ERR_INVALID, "%s failed with %s: %s", name,
                             view_string(shape, "result", ""), view_string(shape, "detail", ""));
    }
    return error_set(err, ERR_UNSUPPORTED, "%s declined every shape, so nothing was compiled",
                     name);
}

int override_check(struct cli *cli, json_t **answer, struct error *err)
{
    Ovd__OfflineRequest request = OVD__OFFLINE_REQUEST__INIT;
    Ovd__CheckOverride check = OVD__CHECK_OVERRIDE__INIT;

    check.target = cli->args[0];
    check.keys = cli->args + 1;
    check.n_keys = cli->arg_count - 1;
    if (cli->options[OPTION_ARCH])
        check.arch = (char *)cli->options[OPTION_ARCH];
    request.body_case = OVD__OFFLINE_REQUEST__BODY_CHECK_OVERRIDE;
    request.check_override = &check;

    int rc = offline_ask_like_daemon(cli, &request, "report", answer, err);
    /* That is a bad key or architecture. A bad manifest has another code. */
    if (rc == ERR_INVALID)
        return ERR_USAGE;
    if (rc)
        *answer = json_pack("{sn sn sb s[]}", "override", "arch", "ok", false, "shapes");
    else if (!json_is_true(json_object_get(*answer, "ok")))
        rc = name_the_failure(*answer, err);
    flatten_kernels(*answer);
    json_object_set_new(*answer, "error", view_text(rc ? err->message : NULL));
    return rc;
}

static void print_first_failed_log(const json_t *shapes)
{
    json_t *shape;
    size_t i;

    json_array_foreach (shapes, i, shape) {
        if (has_failed(shape) && view_string(shape, "log", NULL)) {
            char *keys = print_to_string(json_object_get(shape, "shape"));
            char *heading = alloc_format("Log for %s", keys);
            print_block(heading, view_string(shape, "log", NULL));
            free(heading);
            free(keys);
            return;
        }
    }
}

void override_print_check(const json_t *answer)
{
    static const struct column VERDICT[] = {{"arch", "arch"}, {"ok", "ok"}, {NULL}};
    static const struct column SHAPES[] = {
        {"SHAPE", "shape"},     {"RESULT", "result"}, {"MS", "compile_ms"},
        {"DEFINES", "defines"}, {"DETAIL", "detail"}, {NULL},
    };
    static const struct column KERNELS[] = {
        {"SHAPE", "shape"},
        {"KERNEL", "name"},
        {"REGISTERS", "registers"},
        {"STACK", "stack_bytes"},
        {"SPILLS", "spill_bytes"},
        {"SHARED", "shared_bytes"},
        {NULL},
    };
    const json_t *override = json_object_get(answer, "override");
    const json_t *kernels = json_object_get(answer, "kernels");

    if (!json_is_object(override))
        return;
    print_override(override);
    print_fields(answer, VERDICT);
    putchar('\n');
    print_table(json_object_get(answer, "shapes"), SHAPES);
    /* The host's compiler reports no figures. */
    if (json_array_size(kernels) &&
        strcmp(view_string(override, "backend", ""), backend_name(BACKEND_HOST)) != 0) {
        putchar('\n');
        print_table(kernels, KERNELS);
    }
    print_first_failed_log(json_object_get(answer, "shapes"));
}
