/* ovctl run, on generated inputs or on a file's. */
#include <math.h>

#include "client/ovctl/commands/commands.h"
#include "client/ovctl/commands/daemon_call.h"
#include "client/ovctl/commands/input_file.h"
#include "client/ovctl/commands/keys.h"
#include "client/ovctl/commands/op_name.h"
#include "client/ovctl/output/member.h"
#include "client/ovctl/output/print.h"
#include "client/ovctl/output/to_json.h"
#include "kernels/check/accuracy.h"

static int prepare_generated(struct daemon_call *run, const struct cli *cli, struct error *err)
{
    int64_t seed = 0;
    int rc = cli_count(cli, OPTION_SEED, &seed, err);

    if (!rc)
        rc = keys_example(cli, &run->call, err);
    if (!rc)
        rc = daemon_call_prepare(run, cli, err);
    if (!rc)
        op_data_generate(run->call.op, &run->call.problem, &run->data, (uint64_t)seed);
    return rc;
}

static int prepare_from_file(struct daemon_call *run, const struct cli *cli, struct error *err)
{
    struct safetensors_file file;
    const struct op *op;

    if (op_name_find_native(cli->args[0], &op, err))
        return ERR_USAGE;

    int rc = input_file_open(cli, op, &file, &run->call, err);
    if (!rc)
        rc = daemon_call_prepare(run, cli, err);
    if (!rc)
        rc = input_file_read(&file, op, run->data.now, err);
    safetensors_close(&file);
    return rc;
}

static int prepare(struct daemon_call *run, const struct cli *cli, struct error *err)
{
    const char *const *options = cli->options;

    if (!options[OPTION_IN] != !options[OPTION_OUT])
        return error_set(err, ERR_USAGE, "--in and --out go together");
    if (options[OPTION_IN] && options[OPTION_SEED])
        return error_set(err, ERR_USAGE, "--seed is for generated inputs, so not with --in");
    return options[OPTION_IN] ? prepare_from_file(run, cli, err) : prepare_generated(run, cli, err);
}

static json_t *describe_run(const struct call *call, const struct ovd_result *result)
{
    struct shape shape = shape_of(call);
    json_t *scalars = json_object();

    for (int i = 0; i < call->op->scalar_count; i++)
        json_object_set_new(scalars, call->problem.scalars[i].name,
                            to_json_real(call->problem.scalars[i].value));
    /* clang-format off */
    return json_pack("{ss so so so so so so so so so sn sn}",
                     "op", call->op->name,
                     "shape", to_json_shape(&shape),
                     "scalars", scalars,
                     "served_by", to_json_text(result->served_by),
                     "reason", to_json_text(result->reason),
                     "detail", to_json_text(result->detail),
                     "rule", to_json_text(result->rule),
                     "denial", to_json_text(result->denial),
                     "device", to_json_text(result->device),
                     "kernel_us", to_json_real(result->kernel_us),
                     "check",
                     "out");
    /* clang-format on */
}

static int check_outputs(const struct daemon_call *run, json_t *answer, struct error *err)
{
    struct accuracy accuracy = {0};

    run->call.op->verify(&run->call.problem, &run->data, &accuracy);
    json_object_set_new(answer, "check",
                        json_pack("{sb sb so so so}", "ok", !accuracy.failed, "sampled",
                                  accuracy.sampled, "error",
                                  to_json_real(accuracy_error(&accuracy)), "tolerance",
                                  to_json_real(accuracy.tolerance), "first_wrong",
                                  to_json_text(accuracy.first_wrong)));
    if (accuracy.failed)
        return error_set(err, ERR_INVALID, "%s gave a wrong result: %s",
                         member_string(answer, "served_by", ""), accuracy.first_wrong);
    return 0;
}

static int save_outputs(const struct daemon_call *run, const char *path, json_t *answer,
                        struct error *err)
{
    struct safetensors_tensor tensors[OVD_MAX_OPERANDS];
    size_t count = 0;

    for (int i = 0; i < run->call.op->operand_count; i++) {
        const struct ovd_operand *operand = &run->call.problem.operands[i];
        if (run->call.op->operands[i].output && operand->dtype)
            tensors[count++] = (struct safetensors_tensor){operand, run->data.now[i]};
    }

    int rc = safetensors_write(path, tensors, count, err);
    if (!rc)
        json_object_set_new(answer, "out", to_json_text(path));
    return rc;
}

int run_op(struct cli *cli, json_t **answer, struct error *err)
{
    struct ovd_result result;
    struct daemon_call run = {0};
    int rc = prepare(&run, cli, err);

    if (!rc && cli->options[OPTION_CHECK])
        op_data_remember(run.call.op, &run.call.problem, &run.data);
    if (!rc)
        rc = daemon_call_run(&run, cli, &result, err);
    if (!rc) {
        *answer = describe_run(&run.call, &result);
        if (cli->options[OPTION_CHECK])
            rc = check_outputs(&run, *answer, err);
        if (!rc && cli->options[OPTION_OUT])
            rc = save_outputs(&run, cli->options[OPTION_OUT], *answer, err);
        json_object_set_new(*answer, "ok", json_boolean(!rc));
    }
    daemon_call_clear(&run);
    return rc;
}

static void print_check(const json_t *check)
{
    const json_t *error = json_object_get(check, "error");

    print_field("check", "%s: relative error %.3g%s, tolerance %g",
                member_is_true(check, "ok") ? "passed" : "FAILED",
                json_is_number(error) ? json_number_value(error) : INFINITY,
                member_is_true(check, "sampled") ? " in a sample" : "",
                member_number(check, "tolerance"));
}

void run_print(const json_t *answer)
{
    static const struct column FIELDS[] = {
        {"op", "op"}, {"shape", "shape"}, {"device", "device"}, {"rule", "rule"}, {NULL}};
    static const struct column SAVED[] = {{"wrote", "out"}, {NULL}};
    const json_t *check = json_object_get(answer, "check");

    print_fields(answer, FIELDS);
    print_outcome("served by", answer);
    print_field("kernel time", "%.1f us", member_number(answer, "kernel_us"));
    if (json_is_object(check))
        print_check(check);
    print_fields(answer, SAVED);
}
