/* ovctl import. */

#include "client/ovctl/commands/commands.h"
#include "client/ovctl/commands/users.h"
#include "client/ovctl/files/list_file.h"
#include "client/ovctl/output/member.h"
#include "client/ovctl/output/print.h"
#include "client/ovctl/remote.h"
#include "proto/frame.h"

#define BATCH_ENTRIES 128
#define ENTRY_OVERHEAD_BYTES 8
#define BATCH_BYTES (FRAME_REQUEST_LIMIT_BYTES - 1024)

_Static_assert(BATCH_ENTRIES *(SHAPE_TEXT_BYTES + 64) < BATCH_BYTES, "a batch of shapes fits");

struct importing {
    const struct cli *cli;
    ovd_client *client;
    struct list_file file;
    bool check_only;
    json_t *totals;
};

static void add_to_total(struct importing *importing, const char *name, json_int_t count)
{
    json_object_set_new(importing->totals, name,
                        json_integer(member_integer(importing->totals, name) + count));
}

/* `first` is the index of the message's first denial. */
static int send_batch(struct importing *importing, Ovd__Import *message, size_t first,
                      struct error *err)
{
    json_t *reply = NULL, *value;
    const char *name;

    message->check_only = importing->check_only;
    message->by = users_operator();
    int rc = remote_call(importing->cli, importing->client,
                         REQUEST(IMPORT_ENTRIES, import_entries, message), &reply, err);
    size_t index = (size_t)member_integer(reply, "invalid_index");
    if (member_string(reply, "invalid", NULL) && index < message->n_denials)
        rc = error_set(err, ERR_IN_FILE, "%s:%zu: %s", importing->cli->args[0],
                       importing->file.denials[first + index].line,
                       member_string(reply, "invalid", ""));
    json_object_del(reply, "invalid_index");
    json_object_foreach (reply, name, value) {
        if (json_is_integer(value))
            add_to_total(importing, name, json_integer_value(value));
    }
    if (member_string(reply, "warning", NULL))
        json_object_set(importing->totals, "warning", json_object_get(reply, "warning"));
    json_decref(reply);
    return rc;
}

static int send_denials(struct importing *importing, struct error *err)
{
    const struct list_file *file = &importing->file;
    Ovd__Denial *list[BATCH_ENTRIES];
    Ovd__Import message = OVD__IMPORT__INIT;
    int rc = 0;

    message.denials = list;
    message.more = true;
    for (size_t first = 0; !rc && first < file->denial_count; first += message.n_denials) {
        size_t bytes = 0, count = 0;

        for (; count < BATCH_ENTRIES && first + count < file->denial_count; count++) {
            list[count] = file->denials[first + count].denial;
            bytes += ovd__denial__get_packed_size(list[count]) + ENTRY_OVERHEAD_BYTES;
            if (bytes > BATCH_BYTES)
                break;
        }
        if (!count)
            return error_set(err, ERR_IN_FILE, "%s:%zu: the denial is too large",
                             importing->cli->args[0], file->denials[first].line);
        message.n_denials = count;
        rc = send_batch(importing, &message, first, err);
    }
    return rc;
}

/* Sends at least one request, even with no shapes, because the last one ends the import. */
static int send_shapes(struct importing *importing, struct error *err)
{
    Ovd__KnownShape shapes[BATCH_ENTRIES], *list[BATCH_ENTRIES];
    char keys[BATCH_ENTRIES][SHAPE_TEXT_BYTES];
    Ovd__Import message = OVD__IMPORT__INIT;
    size_t next = 0;
    int rc;

    message.shapes = list;
    do {
        size_t count = 0;

        for (; count < BATCH_ENTRIES && next < importing->file.shape_count; count++) {
            const struct shape *shape = &importing->file.shapes[next++].shape;

            list[count] = &shapes[count];
            ovd__known_shape__init(list[count]);
            list[count]->op = (char *)shape->op->name;
            list[count]->keys = shape_format(shape, keys[count]);
        }
        message.n_shapes = count;
        message.more = next < importing->file.shape_count;
        rc = send_batch(importing, &message, 0, err);
    } while (!rc && next < importing->file.shape_count);
    return rc;
}

static int send_all(struct importing *importing, struct error *err)
{
    int rc = send_denials(importing, err);

    return rc ? rc : send_shapes(importing, err);
}

int import_file(struct cli *cli, json_t **answer, struct error *err)
{
    struct importing importing = {cli, .check_only = true, .totals = json_pack("{sn}", "warning")};
    int rc = list_file_load(cli->args[0], &importing.file, err);

    if (!rc)
        rc = remote_connect(cli, &importing.client, err);
    if (!rc)
        rc = send_all(&importing, err);
    importing.check_only = false;
    if (!rc && (rc = send_all(&importing, err)))
        error_format(err, rc, "%s; a part may have been merged, and importing again is safe",
                     err->message);
    if (!rc) {
        if (importing.file.unusable_count)
            print_diagnostic(
                "ovctl: warning: skipped shapes that this release cannot take, first at %s:%s",
                cli->args[0], importing.file.first_unusable.message);
        add_to_total(&importing, "shapes_skipped", (json_int_t)importing.file.unusable_count);
        add_to_total(&importing, "shapes_skipped", (json_int_t)importing.file.partial_guard_count);
        print_warning(importing.totals);
        *answer = json_incref(importing.totals);
    }
    json_decref(importing.totals);
    ovd_close(importing.client);
    list_file_clear(&importing.file);
    return rc;
}

void import_print(const json_t *answer)
{
    print_field("denials", "%lld added, %lld known already, %lld expired",
                member_integer(answer, "denials_added"), member_integer(answer, "denials_known"),
                member_integer(answer, "denials_expired"));
    if (member_integer(answer, "denials_lifted"))
        print_field("skipped", "%lld that the policy lifts",
                    member_integer(answer, "denials_lifted"));
    if (member_integer(answer, "denials_foreign"))
        print_field("not applied", "%lld of those added, as `ovctl deny list` explains",
                    member_integer(answer, "denials_foreign"));
    print_field("shapes", "%lld added, %lld known already, %lld skipped",
                member_integer(answer, "shapes_added"), member_integer(answer, "shapes_known"),
                member_integer(answer, "shapes_skipped"));
}
