/* ovctl import. */
#include <string.h>

#include "client/ovctl/commands/commands.h"
#include "client/ovctl/commands/users.h"
#include "client/ovctl/files/inventory.h"
#include "client/ovctl/output/print.h"
#include "client/ovctl/output/to_json.h"
#include "client/ovctl/remote.h"
#include "proto/frame.h"

#define BATCH_ENTRIES 128
#define ENTRY_OVERHEAD_BYTES 8
#define BATCH_BYTES (FRAME_REQUEST_LIMIT_BYTES - 1024)

_Static_assert(BATCH_ENTRIES *(SHAPE_TEXT_BYTES + 64) < BATCH_BYTES, "a batch of shapes fits");

struct importing {
    const struct cli *cli;
    ovd_client *client;
    struct inventory inventory;
    bool check_only;
    json_t *totals;
};

static void add_to_total(struct importing *job, const char *name, json_int_t count)
{
    json_object_set_new(job->totals, name, json_integer(view_integer(job->totals, name) + count));
}

/* `first` is the index of the message's first denial. */
static int send_batch(struct importing *job, Ovd__Import *message, size_t first, struct error *err)
{
    json_t *reply = NULL, *value;
    const char *name;

    message->check_only = job->check_only;
    message->by = users_operator();
    int rc = remote_call(job->cli, job->client, REQUEST(IMPORT_ENTRIES, import_entries, message),
                         "imported", &reply, err);
    size_t index = (size_t)view_integer(reply, "invalid_index");
    if (view_string(reply, "invalid", NULL) && index < message->n_denials)
        rc = error_set(err, ERR_IN_FILE, "%s:%zu: %s", job->cli->args[0],
                       job->inventory.denials[first + index].line,
                       view_string(reply, "invalid", ""));
    json_object_del(reply, "invalid_index");
    json_object_foreach (reply, name, value) {
        if (json_is_integer(value))
            add_to_total(job, name, json_integer_value(value));
    }
    if (view_string(reply, "warning", NULL))
        json_object_set(job->totals, "warning", json_object_get(reply, "warning"));
    json_decref(reply);
    return rc;
}

static int send_denials(struct importing *job, struct error *err)
{
    const struct inventory *inventory = &job->inventory;
    Ovd__Denial *list[BATCH_ENTRIES];
    Ovd__Import message = OVD__IMPORT__INIT;
    int rc = 0;

    message.denials = list;
    message.more = true;
    for (size_t first = 0; !rc && first < inventory->denial_count; first += message.n_denials) {
        size_t bytes = 0, count = 0;

        for (; count < BATCH_ENTRIES && first + count < inventory->denial_count; count++) {
            list[count] = inventory->denials[first + count].denial;
            bytes += ovd__denial__get_packed_size(list[count]) + ENTRY_OVERHEAD_BYTES;
            if (bytes > BATCH_BYTES)
                break;
        }
        if (!count)
            return error_set(err, ERR_IN_FILE, "%s:%zu: the denial is too large", job->cli->args[0],
                             inventory->denials[first].line);
        message.n_denials = count;
        rc = send_batch(job, &message, first, err);
    }
    return rc;
}

/* At least one request goes, which ends the import, and gives an empty file its totals. */
static int send_shapes(struct importing *job, struct error *err)
{
    Ovd__KnownShape shapes[BATCH_ENTRIES], *list[BATCH_ENTRIES];
    char keys[BATCH_ENTRIES][SHAPE_TEXT_BYTES];
    Ovd__Import message = OVD__IMPORT__INIT;
    size_t next = 0;
    int rc;

    message.shapes = list;
    do {
        size_t count = 0;

        for (; count < BATCH_ENTRIES && next < job->inventory.shape_count; count++) {
            const struct shape *shape = &job->inventory.shapes[next++].shape;

            list[count] = &shapes[count];
            ovd__known_shape__init(list[count]);
            list[count]->op = (char *)shape->op->name;
            list[count]->keys = shape_format(shape, keys[count]);
        }
        message.n_shapes = count;
        message.more = next < job->inventory.shape_count;
        rc = send_batch(job, &message, 0, err);
    } while (!rc && next < job->inventory.shape_count);
    return rc;
}

static int send_all(struct importing *job, struct error *err)
{
    int rc = send_denials(job, err);

    return rc ? rc : send_shapes(job, err);
}

int import_file(struct cli *cli, json_t **answer, struct error *err)
{
    struct importing job = {cli, .check_only = true, .totals = json_pack("{sn}", "warning")};
    int rc = inventory_load(cli->args[0], &job.inventory, err);

    if (!rc)
        rc = remote_connect(cli, &job.client, err);
    if (!rc)
        rc = send_all(&job, err);
    job.check_only = false;
    if (!rc && (rc = send_all(&job, err)))
        error_format(err, rc, "%s; a part may have been merged, and importing again is safe",
                     err->message);
    if (!rc) {
        if (job.inventory.strange_count)
            print_diagnostic(
                "ovctl: warning: skipped shapes that this release cannot take, first at %s:%s",
                cli->args[0], job.inventory.first_strange.message);
        add_to_total(&job, "shapes_skipped", (json_int_t)job.inventory.strange_count);
        print_warning(job.totals);
        *answer = json_incref(job.totals);
    }
    json_decref(job.totals);
    ovd_close(job.client);
    inventory_clear(&job.inventory);
    return rc;
}

void import_print(const json_t *answer)
{
    print_field("denials", "%lld added, %lld known already, %lld expired",
                view_integer(answer, "denials_added"), view_integer(answer, "denials_known"),
                view_integer(answer, "denials_expired"));
    if (view_integer(answer, "denials_lifted"))
        print_field("skipped", "%lld that the policy lifts",
                    view_integer(answer, "denials_lifted"));
    if (view_integer(answer, "denials_foreign"))
        print_field("not applied", "%lld of those added, as `ovctl deny list` explains",
                    view_integer(answer, "denials_foreign"));
    print_field("shapes", "%lld added, %lld known already, %lld skipped",
                view_integer(answer, "shapes_added"), view_integer(answer, "shapes_known"),
                view_integer(answer, "shapes_skipped"));
}
