/* ovctl warm. */
#include <string.h>
#include <unistd.h>

#include "client/ovctl/commands/commands.h"
#include "client/ovctl/commands/keys.h"
#include "client/ovctl/commands/users.h"
#include "client/ovctl/files/list_file.h"
#include "client/ovctl/output/member.h"
#include "client/ovctl/output/print.h"
#include "client/ovctl/output/to_json.h"
#include "client/ovctl/output/wrap.h"
#include "client/ovctl/remote.h"
#include "kernels/contract/guard_op.h"
#include "proto/reason.h"

/* How many steps are started ahead of the one being waited for, to keep every compiler busy. */
#define STEPS_AHEAD 16
#define BAR "##############################"

/* One run of `ovctl warm`. It has a step for each shape on each device. */
struct warming {
    const struct cli *cli;
    ovd_client *client;
    struct list_file file;
    json_t *devices;
    Ovd__Explain as_user; /* has only the uid from --user */
};

static void show_progress(size_t done, size_t total)
{
    int room = wrap_limit(stderr) - snprintf(NULL, 0, "[] %zu/%zu shapes ", total, total);
    int width = room < (int)strlen(BAR) ? room : (int)strlen(BAR);

    if (!isatty(STDERR_FILENO) || width < 0)
        return;
    fprintf(stderr, "\r[%-*.*s] %zu/%zu shapes", width, (int)(done * (size_t)width / total), BAR,
            done, total);
}

static void clear_progress(void)
{
    if (isatty(STDERR_FILENO))
        fputs("\r\033[K", stderr);
}

/* With NULL `results`, it only starts the step. Otherwise it waits, and adds the verdict. */
static int take_step(const struct warming *warming, size_t step, json_t *results, struct error *err)
{
    size_t device_count = json_array_size(warming->devices);
    const struct list_file_shape *entry = &warming->file.shapes[step / device_count];
    const json_t *device = json_array_get(warming->devices, step % device_count);
    Ovd__Warm message = OVD__WARM__INIT;
    struct keys_question question;
    json_t *reply = NULL;

    message.shape = keys_question(&question, &entry->shape, &warming->as_user);
    message.shape->device = (char *)member_string(device, "name", "");
    message.wait = results != NULL;

    int rc = remote_call(warming->cli, warming->client, REQUEST(WARM, warm, &message), &reply, err);
    if (!rc && results) {
        json_t *result = json_pack("{sI ss so so}", "line", (json_int_t)entry->line, "op",
                                   entry->shape.op->name, "shape", to_json_shape(&entry->shape),
                                   "keys", to_json_class_keys(&entry->shape));
        json_object_update(result, json_object_get(reply, "outcome"));
        json_object_del(result, "kernel_us");
        json_array_append_new(results, result);
    }
    json_decref(reply);
    return rc;
}

static int take_steps(const struct warming *warming, json_t *results, struct error *err)
{
    size_t total = warming->file.shape_count * json_array_size(warming->devices), begun = 0;
    int rc = 0;

    for (size_t done = 0; !rc && done < total; done++) {
        show_progress(done, total);
        for (; !rc && begun < total && begun < done + STEPS_AHEAD; begun++)
            rc = take_step(warming, begun, NULL, err);
        if (!rc)
            rc = take_step(warming, done, results, err);
    }
    clear_progress();
    return rc;
}

static int choose_devices(struct warming *warming, struct error *err)
{
    json_t *status = NULL;
    int rc = 0;

    if (warming->cli->options[OPTION_DEVICE]) {
        warming->devices =
            json_pack("[{so}]", "name", to_json_text(warming->cli->options[OPTION_DEVICE]));
    } else {
        rc = remote_status(warming->cli, &status, err);
        warming->devices = remote_one_of_each_model(status);
    }
    json_decref(status);
    return rc;
}

/* Only a guard's own job can hold its trial. Returns how many shapes were dropped. */
static size_t drop_guards(struct list_file *file)
{
    size_t all = file->shape_count;

    file->shape_count = 0;
    for (size_t i = 0; i < all; i++) {
        if (!op_is_guard(file->shapes[i].shape.op))
            file->shapes[file->shape_count++] = file->shapes[i];
    }
    return all - file->shape_count;
}

static int summarise(json_t *results, size_t guards, json_t **answer, struct error *err)
{
    json_int_t ready = 0, reference = 0, pending = 0;
    json_t *result;
    size_t i;

    json_array_foreach (results, i, result) {
        if (strcmp(member_string(result, "reason", ""), REASON_PENDING) == 0)
            pending++;
        else if (strcmp(member_string(result, "served_by", ""), "reference") == 0)
            reference++;
        else
            ready++;
    }
    *answer = json_pack("{sI sI sI sI sO}", "overridden", ready, "reference", reference, "pending",
                        pending, "guards_skipped", (json_int_t)guards, "shapes", results);
    return pending ? error_set(err, ERR_DEVICE, "not every shape has a verdict yet") : 0;
}

int warm_file(struct cli *cli, json_t **answer, struct error *err)
{
    struct warming warming = {cli, .as_user = OVD__EXPLAIN__INIT};
    json_t *results = json_array();
    int rc = list_file_load(cli->args[0], &warming.file, err);
    size_t guards = drop_guards(&warming.file) + warming.file.partial_guard_count;

    if (!rc && warming.file.unusable_count)
        rc =
            error_set(err, ERR_IN_FILE, "%s:%s", cli->args[0], warming.file.first_unusable.message);
    if (!rc)
        rc = remote_connect(cli, &warming.client, err);
    if (!rc)
        rc = choose_devices(&warming, err);
    if (!rc && warming.file.shape_count)
        rc = users_ask_as(cli, &warming.as_user, err);
    if (!rc)
        rc = take_steps(&warming, results, err);
    if (!rc)
        rc = summarise(results, guards, answer, err);
    json_decref(results);
    json_decref(warming.devices);
    ovd_close(warming.client);
    list_file_clear(&warming.file);
    return rc;
}

void warm_print(const json_t *answer)
{
    static const struct column COLUMNS[] = {
        {"LINE", "line"},     {"OP", "op"},       {"SERVED BY", "served_by"}, {"REASON", "reason"},
        {"DENIAL", "denial"}, {"SHAPE", "shape"}, {"DETAIL", "detail"},       {NULL},
    };
    json_t *rows = json_array(), *result;
    size_t i;

    json_array_foreach (json_object_get(answer, "shapes"), i, result) {
        if (member_string(result, "reason", NULL))
            json_array_append_new(rows, to_json_with_brief_shape(result));
    }
    if (json_array_size(rows)) {
        print_table(rows, COLUMNS);
        putchar('\n');
    }
    print_line("Shapes with an override ready: %lld. Left to the reference: %lld. Pending: %lld.",
               member_integer(answer, "overridden"), member_integer(answer, "reference"),
               member_integer(answer, "pending"));
    if (member_integer(answer, "guards_skipped"))
        print_line("Shapes of guards, which only their jobs can warm: %lld.",
                   member_integer(answer, "guards_skipped"));
    json_decref(rows);
}
