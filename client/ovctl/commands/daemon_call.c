#include "client/ovctl/commands/daemon_call.h"

#include <stdlib.h>

#include "client/ovctl/remote.h"

#define BYTES_PER_GIB 0x1p30

/* All ones is NaN in every dtype, so an element that no kernel wrote cannot pass a check. */
#define POISON_BYTE 0xff

/* An empty tensor needs a buffer too, and a buffer cannot be empty. */
static uint64_t buffer_bytes(const struct call *call, int index)
{
    uint64_t bytes =
        call->places[index].offset + call_operand_bytes(&call->problem.operands[index]);

    return bytes ? bytes : 1;
}

/* The number after `label` on a line of a /proc or /sys file, times `unit`. UINT64_MAX if none. */
static uint64_t read_figure(const char *path, const char *label, uint64_t unit)
{
    FILE *file = fopen(path, "re");
    uint64_t figure = UINT64_MAX;
    char line[128], *end;

    while (file && fgets(line, sizeof line, file)) {
        if (strncmp(line, label, strlen(label)) != 0)
            continue;
        uint64_t number = strtoull(line + strlen(label), &end, 10);
        if (end != line + strlen(label))
            figure = number * unit;
    }
    if (file)
        fclose(file);
    return figure;
}

/* A memfd of any size can be made. Filling one that does not fit ends in the OOM killer. */
int daemon_call_check_memory(const struct call *call, struct error *err)
{
    uint64_t machine = read_figure("/proc/meminfo", "MemAvailable:", 1024);
    uint64_t container = read_figure("/sys/fs/cgroup/memory.max", "", 1);
    uint64_t available = container < machine ? container : machine, needed = 0;

    /* An output that is updated is copied, by the daemon and for --check. */
    for (int i = 0; i < call->op->operand_count; i++) {
        if (call_replaced_by(&call->problem, i) < 0)
            needed += buffer_bytes(call, i) * (op_updates(call->op, &call->problem, i) ? 3 : 1);
    }
    if (needed > available)
        return error_set(err, ERR_MEMORY,
                         "the tensors need %.1f GiB of memory, and %.1f GiB is available",
                         (double)needed / BYTES_PER_GIB, (double)available / BYTES_PER_GIB);
    return 0;
}

static int add_buffer(struct daemon_call *run, int index, int timeout_ms, struct error *err)
{
    uint64_t bytes = buffer_bytes(&run->call, index);
    void *address;
    int rc = ovd_buffer_create_host(run->client, bytes, timeout_ms, &run->buffers[index]);

    if (!rc)
        rc = ovd_buffer_map(run->buffers[index], &address);
    if (rc)
        return remote_check(rc, err);
    if (run->call.op->operands[index].output &&
        !op_updates(run->call.op, &run->call.problem, index))
        memset(address, POISON_BYTE, bytes);
    run->data.now[index] = (char *)address + run->call.places[index].offset;
    return 0;
}

int daemon_call_prepare(struct daemon_call *run, const struct cli *cli, struct error *err)
{
    int rc = daemon_call_check_memory(&run->call, err);

    if (!rc)
        rc = remote_connect(cli, &run->client, err);
    for (int i = 0; !rc && i < run->call.op->operand_count; i++) {
        if (run->call.problem.operands[i].dtype && run->call.places[i].buffer == (uint64_t)i)
            rc = add_buffer(run, i, cli->timeout_ms, err);
    }
    /* An output that is in place has no buffer of its own. */
    for (int i = 0; !rc && i < run->call.op->operand_count; i++) {
        run->buffers[i] = run->buffers[run->call.places[i].buffer];
        run->data.now[i] = run->data.now[run->call.places[i].buffer];
    }
    return rc;
}

int daemon_call_run(struct daemon_call *run, const struct cli *cli, struct ovd_result *result,
                    struct error *err)
{
    const struct call *call = &run->call;
    int64_t sizes[OVD_MAX_OPERANDS][OVD_MAX_RANK], strides[OVD_MAX_OPERANDS][OVD_MAX_RANK];
    struct ovd_tensor tensors[OVD_MAX_OPERANDS];
    struct ovd_scalar scalars[OVD_MAX_SCALARS];
    struct ovd_request request = {
        .size = sizeof request,
        .op = call->op->name,
        .tensors = tensors,
        .scalars = scalars,
        .scalar_count = (size_t)call->op->scalar_count,
        .device = cli->options[OPTION_DEVICE],
        .flags = OVD_RUN_GPU_CLOCK | (cli->options[OPTION_WAIT] ? OVD_RUN_WAIT : 0) |
                 (cli->options[OPTION_REFERENCE] ? OVD_RUN_REFERENCE : 0),
    };

    for (int i = 0; i < call->op->operand_count; i++) {
        const struct ovd_operand *operand = &call->problem.operands[i];
        for (int d = 0; d < operand->layout.rank; d++) {
            sizes[i][d] = operand->layout.size[d];
            strides[i][d] = operand->layout.stride[d];
        }
        if (operand->dtype)
            tensors[request.tensor_count++] = (struct ovd_tensor){
                .name = operand->name,
                .buffer = run->buffers[i],
                .offset = call->places[i].offset,
                .dtype = (enum ovd_dtype)operand->dtype,
                .rank = (int)operand->layout.rank,
                .sizes = sizes[i],
                .strides = strides[i],
            };
    }
    for (int i = 0; i < call->op->scalar_count; i++)
        scalars[i] =
            (struct ovd_scalar){call->problem.scalars[i].name, call->problem.scalars[i].value};
    *result = (struct ovd_result){.size = sizeof *result};

    int rc = ovd_run(run->client, &request, cli->timeout_ms, result);
    /* libovd's message warns about the buffers, which ovctl never touches again. */
    if (rc == OVD_ERR_UNSETTLED)
        return error_set(err, ERR_TIMEOUT, "%s did not finish in time, and may still be running",
                         request.op);
    return remote_check(rc, err);
}

void daemon_call_clear(struct daemon_call *run)
{
    op_data_forget(&run->data);
    ovd_close(run->client);
    *run = (struct daemon_call){0};
}
