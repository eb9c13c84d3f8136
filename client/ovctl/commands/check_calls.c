#include "client/ovctl/commands/check_calls.h"

#include <stdlib.h>
#include <sys/mman.h>
#include <sys/param.h>
#include <unistd.h>

#include "base/alloc.h"
#include "base/file.h"
#include "client/ovctl/commands/daemon_call.h"
#include "client/ovctl/commands/input_file.h"
#include "client/ovctl/files/callfile.h"
#include "client/ovctl/files/expand.h"
#include "client/ovctl/output/member.h"

/* Gives each of the call's buffers pages of its own. Returns the size of them all. */
static uint64_t lay_out(const struct call *call, uint64_t offsets[OVD_MAX_OPERANDS])
{
    uint64_t starts[OVD_MAX_OPERANDS] = {0}, size = 0, page = (uint64_t)getpagesize();

    for (int i = 0; i < call->op->operand_count; i++) {
        uint64_t bytes = call->places[i].offset + call_operand_bytes(&call->problem.operands[i]);

        starts[i] = size;
        if (call->places[i].buffer == (uint64_t)i)
            size += roundup(MAX(bytes, 1), page);
    }
    for (int i = 0; i < call->op->operand_count; i++)
        offsets[i] = starts[call->places[i].buffer] + call->places[i].offset;
    return size;
}

static int copy_tensors(const struct safetensors_file *file, struct check_calls *list,
                        struct error *err)
{
    uint64_t size = lay_out(list->calls, list->offsets);
    void *addresses[OVD_MAX_OPERANDS];

    list->data_fd = file_of_zeros(size, err);
    if (list->data_fd < 0)
        return ERR_SYSTEM;

    char *memory = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, list->data_fd, 0);
    if (memory == MAP_FAILED)
        return error_set(err, ERR_MEMORY, "%s: no memory for its tensors: %m", file->path);
    for (int i = 0; i < OVD_MAX_OPERANDS; i++)
        addresses[i] = memory + list->offsets[i];

    int rc = input_file_read(file, list->calls->op, addresses, err);
    munmap(memory, size);
    return rc;
}

static int from_input_file(const struct cli *cli, const struct op *op, struct check_calls *list,
                           struct error *err)
{
    struct safetensors_file file;
    int rc = input_file_open(cli, op, &file, list->calls, err);

    if (!rc && !cli->options[OPTION_ARCH])
        rc = daemon_call_check_memory(list->calls, err);
    if (!rc && !cli->options[OPTION_ARCH])
        rc = copy_tensors(&file, list, err);
    safetensors_close(&file);
    return rc;
}

static int from_call_file(const char *path, const json_t *override, const struct op *op,
                          struct call *call, struct error *err)
{
    if (callfile_read(path, call, err))
        return err->code;
    if (call->op != op)
        return error_set(err, ERR_USAGE, "--call: it is a call of %s, and %s is for %s",
                         call->op->name, member_string(override, "name", ""), op->name);
    return 0;
}

static int from_samples(const json_t *override, const struct op *op, struct check_calls *list,
                        struct error *err)
{
    bool is_cuda = strcmp(member_string(override, "backend", ""), backend_name(BACKEND_CUDA)) == 0;
    const char *const *samples = op->sample_shapes[is_cuda ? BACKEND_CUDA : BACKEND_HOST];
    int rc = 0;

    for (; !rc && samples[list->count]; list->count++) {
        list->calls = alloc_resize(list->calls, list->count + 1, sizeof *list->calls);
        rc = shape_example_text(op, samples[list->count], &list->calls[list->count], err);
    }
    return rc;
}

int check_calls_list(const struct cli *cli, const json_t *override, struct check_calls *list,
                     struct error *err)
{
    const struct op *op;

    *list = (struct check_calls){.data_fd = -1};
    if (op_find(member_string(override, "op", ""), &op, err))
        return err->code;
    if (cli->options[OPTION_IN] || cli->options[OPTION_CALL]) {
        list->calls = alloc_zeroed(list->count = 1, sizeof *list->calls);
        return cli->options[OPTION_IN]
                   ? from_input_file(cli, op, list, err)
                   : from_call_file(cli->options[OPTION_CALL], override, op, list->calls, err);
    }
    if (cli->arg_count == 1)
        return from_samples(override, op, list, err);

    int rc = expand_calls(op, cli->args + 1, cli->arg_count - 1, &list->calls, &list->count, err);
    /* Too many shapes, or too large a one, are refused, but are no usage error. */
    return rc && rc != ERR_LIMIT ? ERR_USAGE : rc;
}

void check_calls_clear(struct check_calls *list)
{
    if (list->data_fd >= 0)
        close(list->data_fd);
    free(list->calls);
}
