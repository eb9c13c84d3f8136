#include "daemon/monitor/ledger_snapshot.h"

#include <fcntl.h>
#include <unistd.h>

#include "base/alloc.h"
#include "base/file.h"

#define END_TEXT(text) ((text)[sizeof(text) - 1] = '\0')

int ledger_snapshot_check(int fd, struct error *err)
{
    uint64_t size;

    if (file_check_memfd(fd, &size, err))
        return err->code;
    if ((fcntl(fd, F_GETFL) & O_ACCMODE) == O_WRONLY)
        return error_set(err, ERR_INVALID, "the ledger is not open for reading");
    if (size < sizeof(struct ledger))
        return error_set(err, ERR_INVALID, "the ledger has %zu bytes: expected at least %zu",
                         (size_t)size, sizeof(struct ledger));
    return 0;
}

/* Not mmap: that would allocate each page that the client never touched, at our expense. */
struct ledger_snapshot ledger_snapshot_read(int fd)
{
    struct {
        uint64_t token, count;
    } head;

    if (pread(fd, &head, sizeof head, 0) != sizeof head || !head.count)
        return (struct ledger_snapshot){0};

    size_t count = head.count < LEDGER_MAX_RECORDS ? head.count : LEDGER_MAX_RECORDS;
    struct ledger_record *list = alloc_zeroed(count, sizeof *list);
    ssize_t got = pread(fd, list, count * sizeof *list, offsetof(struct ledger, records));

    count = got < 0 ? 0 : (size_t)got / sizeof *list;
    for (size_t i = 0; i < count; i++) {
        END_TEXT(list[i].class_id);
        END_TEXT(list[i].override);
        END_TEXT(list[i].variant);
        END_TEXT(list[i].shape_class);
    }
    return (struct ledger_snapshot){head.token, count, list};
}
