#include "tests/bench/large_state.h"

#include <fcntl.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/alloc.h"
#include "client/lib/control.h"
#include "daemon/denials/denylist.h"
#include "daemon/policy/to_proto.h"
#include "daemon/store/disk_copy.h"
#include "tests/bench/measure.h"

#define RULE_BYTES 160
#define AUTOMATIC (LARGE_STATE_DENIALS - LARGE_STATE_BANS)
#define TIMEOUT_MS 60000

char *large_state_rules(void)
{
    char *text = alloc_zeroed(LARGE_STATE_RULES, RULE_BYTES), *end = text;

    for (int i = 0; i < LARGE_STATE_RULES; i++)
        end += snprintf(end, RULE_BYTES,
                        "  - {name: rule-%d, match: {op: rms_norm, dtype: [bf16, f16], "
                        "m: {max: 4096}, n: %d}, launch_timeout: %dms}\n",
                        i, 1000 + i, 100 + i);
    return text;
}

void large_state_add_bans(const struct subject *subject, const char *override)
{
    Ovd__Request request = OVD__REQUEST__INIT;
    Ovd__AddDenial body = OVD__ADD_DENIAL__INIT;
    char key[32], *keys[] = {key};
    Ovd__Reply *reply;

    request.body_case = OVD__REQUEST__BODY_ADD_DENIAL;
    request.add_denial = &body;
    body.override = (char *) override;
    body.keys = keys;
    body.n_keys = 1;
    for (int i = 0; i < LARGE_STATE_BANS; i++) {
        snprintf(key, sizeof key, "n=%d", 1000 + i);
        if (control_call(subject->client, &request, TIMEOUT_MS, &reply))
            measure_fail(ovd_last_error());
        frame_free(reply);
    }
}

struct item {
    char id[STORE_ID_BYTES];
    int number;
};

/* Each variant gets two denied classes, since a third would deny the whole variant. */
struct failed_class {
    struct call call;
    struct shape shape;
};

static const struct device DEVICE = {.model = "NVIDIA H100 80GB HBM3", .arch = "sm_90"};

static char *variant_of(int number, char hash[DIGEST_TEXT_BYTES])
{
    snprintf(hash, DIGEST_TEXT_BYTES, "%032x", number / 2);
    return hash;
}

static struct record *pack(const struct item *item, const struct failed_class *class,
                           const char *override)
{
    Ovd__Denial denial = OVD__DENIAL__INIT;
    Ovd__Settings settings = to_proto_settings(&policy_builtin_settings);
    char hash[DIGEST_TEXT_BYTES];
    struct proto_shape shape;
    struct proto_call call;

    denial.id = (char *)item->id;
    denial.op = (char *)class->call.op->name;
    denial.override = (char *) override;
    denial.n_shape = to_proto_shape(&shape, &class->shape);
    denial.shape = shape.list;
    denial.scope = "class";
    denial.reason = "wrong_result";
    denial.detail = denial.evidence = "element 0 of y is 0.328706384, and should be -0.671293622";
    denial.created = time(NULL);
    denial.variant = denial.override_hash = variant_of(item->number, hash);
    denial.device_model = (char *)DEVICE.model;
    denial.arch = (char *)DEVICE.arch;
    denial.release = OVD_VERSION;
    denial.call = to_proto_call(&call, class->call.op, &class->call.problem);
    denial.settings = &settings;

    struct record *record = record_new(item->id, NULL, ovd__denial__get_packed_size(&denial));
    ovd__denial__pack(&denial, record->packed);
    return record;
}

static int compare_ids(const void *a, const void *b)
{
    return strcmp(((const struct item *)a)->id, ((const struct item *)b)->id);
}

/* Records are added in order of id, which is fastest for a table. */
static struct item *list_items(const struct failed_class classes[2])
{
    struct item *items = alloc_zeroed(AUTOMATIC, sizeof *items);
    char hash[DIGEST_TEXT_BYTES];

    for (int i = 0; i < AUTOMATIC; i++) {
        struct denial_target target = {
            .variant = variant_of(i, hash), .device = &DEVICE, .shape = &classes[i % 2].shape};
        denylist_id(&target, DENY_CLASS, items[i].id);
        items[i].number = i;
    }
    qsort(items, AUTOMATIC, sizeof *items, compare_ids);
    return items;
}

void large_state_add_denials(const struct subject *subject, const char *override)
{
    static struct failed_class classes[2];
    char news[ERROR_MESSAGE_BYTES];
    struct table records = {0};
    struct disk_copy disk;
    const struct op *op;
    struct error err;

    disk_copy_init(&disk, subject->folder, &store_denials);
    if (op_find("rms_norm", &op, &err) || shape_example_text(op, "m=16", &classes[0].call, &err) ||
        shape_example_text(op, "m=512", &classes[1].call, &err) ||
        disk_copy_load(&disk, &records, &err))
        measure_fail(err.message);
    for (int i = 0; i < 2; i++)
        classes[i].shape = shape_of(&classes[i].call);

    struct item *items = list_items(classes);
    for (const struct item *next = items; next < items + AUTOMATIC; next++)
        table_free(&records, table_put(&records, pack(next, &classes[next->number % 2], override)));
    if (disk_copy_rewrite(&disk, records.list, news, &err))
        measure_fail(err.message);
    disk_copy_clear(&disk);
    table_clear(&records);
    free(items);
}

uint64_t large_state_drop_cache(const struct subject *subject)
{
    char *path = alloc_format("%s/%s/data.mdb", subject->folder, store_denials.name);
    int fd = open(path, O_RDONLY | O_CLOEXEC);

    if (fd < 0 || posix_fadvise(fd, 0, 0, POSIX_FADV_DONTNEED))
        measure_fail("cannot drop the denials from the page cache");

    off_t size = lseek(fd, 0, SEEK_END);
    close(fd);
    free(path);
    return (uint64_t)size;
}
