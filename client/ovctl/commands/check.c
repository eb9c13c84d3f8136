/* ovctl override check. */
#include <stdio.h>
#include <string.h>

#include "client/ovctl/commands/commands.h"
#include "client/ovctl/files/callfile.h"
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

static int name_the_failure(const json_t *report, struct error *err)
{
    const char *name = member_string(json_object_get(report, "override"), "name", "");
    json_t *shape;
    size_t i;

    json_array_foreach (json_object_get(report, "shapes"), i, shape) {
        if (has_failed(shape))
            return error_set(err, ERR_INVALID, "%s failed with %s: %s", name,
                             member_string(shape, "result", ""),
                             member_string(shape, "detail", ""));
    }
    return error_set(err, ERR_UNSUPPORTED, "%s declined every shape, so nothing was compiled",
                     name);
}

static int ask(const struct cli *cli, json_t **answer, struct error *err)
{
    Ovd__CheckOverride check = OVD__CHECK_OVERRIDE__INIT;
    Ovd__ExactCall exact = OVD__EXACT_CALL__INIT;
    struct call call;

    check.target = cli->args[0];
    check.keys = cli->args + 1;
    check.n_keys = cli->arg_count - 1;
    check.arch = cli_text(cli, OPTION_ARCH);
    check.policy = cli_text(cli, OPTION_POLICY);
    check.device = cli_text(cli, OPTION_DEVICE);
    if (*check.arch && *check.device)
        return error_set(err, ERR_USAGE, "--arch launches nothing, so not with --device");
    if (cli->options[OPTION_CALL]) {
        if (check.n_keys)
            return error_set(err, ERR_USAGE, "--call gives the shape, so not with keys");
        if (callfile_read(cli->options[OPTION_CALL], &call, err))
            return err->code;
        exact.op = (char *)call.op->name;
        exact.problem = (ProtobufCBinaryData){sizeof call.problem, (uint8_t *)&call.problem};
        check.call = &exact;
    }

    int rc = offline_ask_like_daemon(cli, OFFLINE_REQUEST(CHECK_OVERRIDE, check_override, &check),
                                     "report", answer, err);
    return rc == ERR_INVALID ? ERR_USAGE : rc;
}

int override_check(struct cli *cli, json_t **answer, struct error *err)
{
    int rc = ask(cli, answer, err);

    if (rc == ERR_USAGE)
        return rc;
    if (rc)
        *answer = json_pack("{sn sn sn sb s[]}", "override", "arch", "device_model", "ok", false,
                            "shapes");
    else if (!member_is_true(*answer, "ok"))
        rc = name_the_failure(*answer, err);
    gather_kernels(*answer);
    json_object_set_new(*answer, "error", to_json_text(rc ? err->message : NULL));
    return rc;
}

static void print_shape(const json_t *shape)
{
    static const struct column FIELDS[] = {
        {"shape", "shape"},   {"rule", "rule"},       {"result", "result"},
        {"detail", "detail"}, {"defines", "defines"}, {NULL},
    };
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
    if (json_is_object(json_object_get(shape, "proof")))
        print_proof(json_object_get(shape, "proof"));
}

void override_print_check(const json_t *answer)
{
    static const struct column FIELDS[] = {
        {"device", "device_model"}, {"arch", "arch"}, {"ok", "ok"}, {NULL}};
    const json_t *override = json_object_get(answer, "override");
    bool shown = false;
    json_t *shape;
    size_t i;

    if (!json_is_object(override))
        return;
    print_override(override);
    print_fields(answer, FIELDS);
    json_array_foreach (json_object_get(answer, "shapes"), i, shape) {
        print_shape(shape);
        /* A compiler's log is long, and tends to be the same for every shape. */
        if (!shown && has_failed(shape))
            shown = print_evidence(shape);
    }
}
