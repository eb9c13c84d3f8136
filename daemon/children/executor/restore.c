#include "daemon/children/executor/restore.h"

#include <sys/mman.h>

#include "daemon/children/executor/backup_size.h"
#include "kernels/contract/layout.h"

static int map(const struct shared_fd *memory, char **address, struct error *err)
{
    if (memory->kind != SHARED_FD_HOST_MEMORY)
        return error_set(err, ERR_DEVICE, "only an executor can reach the GPU's memory");
    *address = mmap(NULL, memory->size, PROT_READ | PROT_WRITE, MAP_SHARED, memory->fd, 0);
    return *address == MAP_FAILED ? error_set(err, ERR_SYSTEM, "cannot map a buffer: %m") : 0;
}

int restore_in_supervisor(const struct call *call,
                          const struct shared_fd *const buffers[OVD_MAX_OPERANDS],
                          const struct shared_fd *backup, struct error *err)
{
    uint64_t offset = 0;
    char *saved, *buffer;
    int rc = map(backup, &saved, err);

    if (rc)
        return rc;
    for (int i = 0; !rc && i < call->op->operand_count; i++) {
        const struct ovd_operand *operand = &call->problem.operands[i];
        uint64_t room = backup_operand_bytes(call->op, &call->problem, i);

        if (room && !(rc = map(buffers[i], &buffer, err))) {
            layout_copy(&operand->layout, ovd_dtype_bytes(operand->dtype),
                        buffer + call->places[i].offset, saved + offset);
            munmap(buffer, buffers[i]->size);
        }
        offset += room;
    }
    munmap(saved, backup->size);
    return rc;
}
