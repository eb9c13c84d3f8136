/* ovctl warm. */
#include <string.h>
#include <unistd.h>

#include "client/ovctl/commands/commands.h"
#include "client/ovctl/commands/keys.h"
#include "client/ovctl/commands/users.h"
#include "client/ovctl/files/inventory.h"
#include "client/ovctl/output/print.h"
#include "client/ovctl/output/to_json.h"
#include "client/ovctl/output/wrap.h"
#include "client/ovctl/remote.h"
#include "proto/reason.h"

/* Shapes begun ahead of the one awaited: enough to keep every compiler busy. */
#define AHEAD 16
#define BAR "##############################"

/* Its steps are each shape on each device. */
struct warming {
    const struct cli *cli;
    ovd_client *client;
    struct inventory inventory;
    json_t *devices;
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

/* With `results`, it waits for the verdict, and adds it to them. */
static int take_step(const struct warming *job, size_t step, json_t *results, struct error *err)
{
    size_t device_count = json_array_size(job->devices);
    const struct inventory_shape *entry = &job->inventory.shapes[step / device_count];
    const json_t *device = json_array_get(job->devices, step % device_count);
    Ovd__Warm message = OVD__WARM__INIT;
    struct keys_question question;
    json_t *reply = NULL;

    message.shape = keys_question(&question, &entry->shape, view_string(device, "name", ""));
    message.wait = results != NULL;

    int rc = users_ask_as(job->cli, message.shape, err);
    if (!rc)
        rc = remote_call(job->cli, job->client, REQUEST(WARM, warm, &message), "explanation",
                         &reply, err);
    if (!rc && results) {
        json_t *result =
            json_pack("{sI ss so so}", "line", (json_int_t)entry->line, "op", entry->shape.op->name,
                      "shape", view_shape(&entry->shape), "keys", view_with_class(&entry->shape));
        json_object_update(result, json_object_get(reply, "outcome"));
        json_object_del(result, "kernel_us");
        json_array_append_new(results, result);
    }
    json_decref(reply);
    return rc;
}

static int take_steps(const struct warming *job, json_t *results, struct error *err)
{
    size_t total = job->inventory.shape_count * json_array_size(job->devices), begun = 0;
    int rc = 0;

    for (size_t done = 0; !rc && done < total; done++) {
        show_progress(done, total);
        for (; !rc && begun < total && begun < done + AHEAD; begun++)
            rc = take_step(job, begun, NULL, err);
        if (!rc)
            rc = take_step(job, done, results, err);
    }
    clear_progress();
    return rc;
}

static int choose_devices(struct warming *job, struct error *err)
{
    json_t *status = NULL;
    int rc = 0;

    if (job->cli->options[OPTION_DEVICE]) {
        job->devices = json_pack("[{so}]", "name", view_text(job->cli->options[OPTION_DEVICE]));
    } else {
        rc = remote_status(job->cli, &status, err);
        job->devices = remote_one_of_each_model(status);
    }
    json_decref(status);
    return rc;
}

static int summarise(json_t *results, json_t **answer, struct error *err)
{
    json_int_t ready = 0, reference = 0, pending = 0;
    json_t *result;
    size_t i;

    json_array_foreach (results, i, result) {
        if (strcmp(view_string(result, "reason", ""), REASON_PENDING) == 0)
            pending++;
        else if (strcmp(view_string(result, "served_by", ""), "reference") == 0)
            reference++;
        else
            ready++;
    }
    *answer = json_pack("{sI sI sI sO}", "overridden", ready, "reference", reference, "pending",
                        pending, "shapes", results);
    return pending ? error_set(err, ERR_DEVICE, "not every shape has a verdict yet") : 0;
}

int warm_file(struct cli *cli, json_t **answer, struct error *err)
{
    struct warming job = {cli};
    json_t *results = json_array();
    int rc = inventory_load(cli->args[0], &job.inventory, err);

    if (!rc && job.inventory.strange_count)
        rc =
            error_set(err, ERR_IN_FILE, "%s:%s", cli->args[0], job.inventory.first_strange.message);
    if (!rc)
        rc = remote_connect(cli, &job.client, err);
    if (!rc)
        rc = choose_devices(&job, err);
    if (!rc)
        rc = take_steps(&job, results, err);
    if (!rc)
        rc = summarise(results, answer, err);
    json_decref(results);
    json_decref(job.devices);
    ovd_close(job.client);
    inventory_clear(&job.inventory);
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
        if (view_string(result, "reason", NULL))
            json_array_append_new(rows, view_with_brief_shape(result));
    }
    if (json_array_size(rows)) {
        print_table(rows, COLUMNS);
        putchar('\n');
    }
    print_line("Shapes with an override ready: %lld. Left to the reference: %lld. Pending: %lld.",
               view_integer(answer, "overridden"), view_integer(answer, "reference"),
               view_integer(answer, "pending"));
    json_decref(rows);
}
