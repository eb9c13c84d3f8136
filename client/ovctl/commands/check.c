/* ovctl override check. */
#include <stdio.h>
#include <string.h>

#include "client/ovctl/commands/check_calls.h"
#include "client/ovctl/commands/commands.h"
#include "client/ovctl/offline.h"
#include "client/ovctl/output/member.h"
#include "client/ovctl/output/print.h"
#include "client/ovctl/output/to_json.h"

/* Adds `kernels` to the report: the kernels of all shapes in one list, each with its shape. */
static void gather_kernels(json_t *report)
{
    json_t *kernels = json_array(), *shape, *kernel;
    size_t i, j;

    json_array_foreach (json_object_get(report, "shapes"), i, shape) {
        json_array_foreach (json_object_get(shape, "kernels"), j, kernel) {
            json_t *copy = json_copy(kernel);
            json_object_set(copy, "shape", json_object_get(shape, "shape"));
            json_array_append_new(kernels, copy);
        }
    }
    json_object_set_new(report, "kernels", kernels);
}

static bool has_failed(const json_t *shape)
{
    const char *result = member_string(shape, "result", "");

    return strcmp(result, "passed") != 0 && strcmp(result, "compiled") != 0 &&
           strcmp(result, "unsupported") != 0;
}

/* Fails unless the override took some shape, and failed on none. */
static int judge(const json_t *report, struct error *err)
{
    const char *name = member_string(json_object_get(report, "override"), "name", "");
    bool taken = false;
    json_t *shape;
    size_t i;

    json_array_foreach (json_object_get(report, "shapes"), i, shape) {
        if (has_failed(shape))
            return error_set(err, ERR_INVALID, "%s failed with %s: %s", name,
                             member_string(shape, "result", ""),
                             member_string(shape, "detail", ""));
        taken |= strcmp(member_string(shape, "result", ""), "unsupported") != 0;
    }
    return taken ? 0
                 : error_set(err, ERR_UNSUPPORTED,
                             "%s declined every shape, so nothing was compiled", name);
}

static void print_shape(const json_t *shape)
{
    static const struct column FIELDS[] = {
        {"shape", "shape"},   {"rule", "rule"},       {"result", "result"},
        {"detail", "detail"}, {"defines", "defines"}, {NULL},
    };
    const json_t *proof = json_object_get(shape, "proof");
    const json_t *installed = json_object_get(shape, "best_installed");
    json_t *kernel;
    size_t i;

    putchar('\n');
    print_fields(shape, FIELDS);
    if (member_integer(shape, "compile_ms"))
        print_field("compile", "%lld ms", member_integer(shape, "compile_ms"));
    json_array_foreach (json_object_get(shape, "kernels"), i, kernel) {
        /* The host's compiler reports no figures. */
        if (member_integer(kernel, "registers"))
            print_field(
                "kernel", "%s: %lld registers; bytes of stack %lld, spills %lld, shared %lld",
                member_string(kernel, "name", ""), member_integer(kernel, "registers"),
                member_integer(kernel, "stack_bytes"), member_integer(kernel, "spill_bytes"),
                member_integer(kernel, "shared_bytes"));
    }
    if (json_is_object(proof))
        print_proof(proof);
    if (json_is_object(installed))
        print_field("installed", "%.1f us for %s; this kernel has %.2f times its speed",
                    member_number(installed, "kernel_us"), member_string(installed, "name", ""),
                    member_number(installed, "kernel_us") / member_number(proof, "kernel_us"));
    if (member_is_true(shape, "audited"))
        print_field("audit", "passed on the given data");
}

static void print_heading(const json_t *report)
{
    static const struct column FIELDS[] = {
        {"device", "device_model"}, {"arch", "arch"}, {"seed", "seed"}, {NULL}};

    print_override(json_object_get(report, "override"));
    print_fields(report, FIELDS);
}

/* Adds each call's result to the report. Text is printed as it comes, since a sweep takes long. */
static int check_each(struct offline *offline, const struct check_calls *list, json_t *report,
                      struct error *err)
{
    bool prints = !offline->cli->options[OPTION_JSON], has_shown_evidence = false;

    if (prints)
        print_heading(report);
    for (size_t i = 0; i < list->count; i++) {
        Ovd__CheckCall request = OVD__CHECK_CALL__INIT;
        json_t *shape = NULL;

        /* Nobody is reading any more. main reports that, and fails. */
        if (fflush(stdout))
            return 0;
        request.problem =
            (ProtobufCBinaryData){sizeof list->calls->problem, (uint8_t *)&list->calls[i].problem};
        request.offsets = (uint64_t *)list->offsets;
        request.n_offsets = OVD_MAX_OPERANDS;
        if (offline_call(offline, OFFLINE_REQUEST(CHECK_CALL, check_call, &request), list->data_fd,
                         "shape", &shape, err))
            return err->code;
        json_array_append_new(json_object_get(report, "shapes"), shape);
        if (prints)
            print_shape(shape);
        /* A compiler's log is long, and tends to be the same for every shape. */
        if (prints && !has_shown_evidence && has_failed(shape))
            has_shown_evidence = print_evidence(shape);
    }
    return judge(report, err);
}

static int begin(struct offline *offline, int64_t seed, json_t *report, struct error *err)
{
    Ovd__CheckOverride request = OVD__CHECK_OVERRIDE__INIT;
    json_t *found = NULL;

    request.target = offline->cli->args[0];
    request.arch = cli_text(offline->cli, OPTION_ARCH);
    request.policy = cli_text(offline->cli, OPTION_POLICY);
    request.device = cli_text(offline->cli, OPTION_DEVICE);
    request.seed = (uint64_t)seed;

    int rc = offline_call(offline, OFFLINE_REQUEST(CHECK_OVERRIDE, check_override, &request), -1,
                          "report", &found, err);
    if (!rc)
        json_object_update_new(report, found);
    return rc == ERR_INVALID ? ERR_USAGE : rc;
}

static int check(const struct cli *cli, int64_t seed, json_t *report, struct error *err)
{
    struct check_calls list = {.data_fd = -1};
    struct offline offline;
    int rc = offline_open_like_daemon(&offline, cli, err);

    if (!rc)
        rc = begin(&offline, seed, report, err);
    if (!rc)
        rc = check_calls_list(cli, json_object_get(report, "override"), &list, err);
    if (!rc)
        rc = check_each(&offline, &list, report, err);
    check_calls_clear(&list);
    offline_close(&offline);
    return rc;
}

static int check_usage(const struct cli *cli, struct error *err)
{
    const char *const *options = cli->options;

    if (options[OPTION_ARCH] && options[OPTION_DEVICE])
        return error_set(err, ERR_USAGE, "--arch launches nothing, so not with --device");
    if (options[OPTION_CALL] && (cli->arg_count > 1 || options[OPTION_IN]))
        return error_set(err, ERR_USAGE, "--call gives the shape, so not with %s",
                         options[OPTION_IN] ? "--in" : "keys");
    return 0;
}

int override_check(struct cli *cli, json_t **answer, struct error *err)
{
    int64_t seed = 0;

    if (check_usage(cli, err) || cli_count(cli, OPTION_SEED, &seed, err))
        return ERR_USAGE;

    json_t *report = json_pack("{sn sn sn sI sb s[]}", "override", "arch", "device_model", "seed",
                               (json_int_t)seed, "ok", false, "shapes");
    int rc = check(cli, seed, report, err);
    if (rc == ERR_USAGE) {
        json_decref(report);
        return rc;
    }
    json_object_set_new(report, "ok", json_boolean(!rc));
    gather_kernels(report);
    json_object_set_new(report, "error", to_json_text(rc ? err->message : NULL));
    *answer = report;
    return rc;
}

/* All the rest has been printed by now. */
void override_print_check(const json_t *answer)
{
    static const struct column FIELDS[] = {{"ok", "ok"}, {NULL}};

    if (json_array_size(json_object_get(answer, "shapes"))) {
        putchar('\n');
        print_fields(answer, FIELDS);
    }
}
