#include "client/lib/lease/holdings.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include "base/text.h"

int holdings_share(struct holdings *holdings, struct error *err)
{
    struct ledger *old = holdings->ledger;
    ssize_t used = old ? (char *)&old->records[old->count] - (char *)old : 0;
    int fd = memfd_create("ovd-ledger", MFD_CLOEXEC | MFD_ALLOW_SEALING);
    void *memory = MAP_FAILED;

    if (fd >= 0 && !ftruncate(fd, sizeof *old) &&
        !fcntl(fd, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW) &&
        (!old || pwrite(fd, old, (size_t)used, 0) == used))
        memory = mmap(old, sizeof *old, PROT_READ | PROT_WRITE, MAP_SHARED | (old ? MAP_FIXED : 0),
                      fd, 0);
    if (memory == MAP_FAILED) {
        error_format(err, ERR_SYSTEM, "cannot make the ledger: %m");
        if (fd >= 0)
            close(fd);
        return ERR_SYSTEM;
    }
    if (old)
        close(holdings->fd);
    holdings->ledger = memory;
    holdings->fd = fd;
    return 0;
}

void holdings_clear(struct holdings *holdings)
{
    if (!holdings->ledger)
        return;
    munmap(holdings->ledger, sizeof *holdings->ledger);
    close(holdings->fd);
    holdings->ledger = NULL;
}

static size_t find_free_record(const struct holdings *holdings)
{
    const struct ledger *ledger = holdings->ledger;

    if (ledger->count < LEDGER_MAX_RECORDS)
        return ledger->count;
    for (size_t i = 0; i < LEDGER_MAX_RECORDS; i++) {
        const struct ledger_record *record = &ledger->records[i];
        if (!holdings_in_use(record) && !record->declined_shapes && !record->captured &&
            !record->running && !record->fault && !holdings->kept[i])
            return i;
    }
    return LEDGER_MAX_RECORDS;
}

struct ledger_record *holdings_record(struct holdings *holdings, const Ovd__Lease *message,
                                      const char *op)
{
    const char *id = *message->decline_id ? message->decline_id : message->class_id;
    struct ledger *ledger = holdings->ledger;

    for (size_t i = 0; i < ledger->count; i++) {
        if (strcmp(ledger->records[i].class_id, id) == 0)
            return &ledger->records[i];
    }

    size_t at = find_free_record(holdings);
    if (at == LEDGER_MAX_RECORDS)
        return NULL;

    struct ledger_record *record = &ledger->records[at];
    text_copy(record->class_id, sizeof record->class_id, id);
    text_copy(record->override, sizeof record->override, message->outcome->served_by);
    text_copy(record->variant, sizeof record->variant,
              *message->decline_id ? op : message->variant);
    text_copy(record->shape_class, sizeof record->shape_class, message->shape_class);
    record->calls = 0;
    holdings->reported[at] = false;
    if (at == ledger->count)
        ledger->count++;
    return record;
}

void holdings_count(const struct lease *lease, int change)
{
    if (lease->result.route == OVD_LEASED)
        lease->record->leased_shapes += (uint32_t)change;
    if (lease->result.route == OVD_ISOLATED)
        lease->record->isolated_shapes += (uint32_t)change;
    if (lease->result.route == OVD_DECLINED && lease->record)
        lease->record->declined_shapes += (uint32_t)change;
}

void holdings_freeze(struct holdings *holdings)
{
    for (size_t i = 0; !holdings->frozen && i < holdings_size(holdings); i++)
        holdings->kept[i] = holdings_in_use(&holdings->ledger->records[i]);
    holdings->frozen = true;
}

bool holdings_allow(const struct holdings *holdings, const Ovd__Lease *message,
                    const char **instead)
{
    *instead = NULL;
    for (size_t i = 0; holdings->frozen && i < holdings_size(holdings); i++) {
        const struct ledger_record *record = &holdings->ledger->records[i];

        if (!holdings->kept[i] || strcmp(record->shape_class, message->shape_class) != 0)
            continue;
        if (strcmp(record->class_id, message->class_id) == 0)
            return true;
        if (strcmp(record->override, message->outcome->served_by) != 0)
            *instead = record->override;
    }
    return !holdings->frozen;
}
