#include "client/ovctl/commands/input_file.h"

#include "client/ovctl/commands/keys.h"

static bool is_output(const struct op *op, const struct safetensors_entry *entry)
{
    int index = op_operand_index(op, entry->name);

    return index >= 0 && op->operands[index].output;
}

/* An output in the file is its starting value, and takes the place of the op's own choice. */
static int add_tensors(struct call *call, const struct safetensors_file *file, bool outputs,
                       struct error *err)
{
    int rc = 0;

    for (size_t i = 0; !rc && i < file->count; i++) {
        const struct safetensors_entry *entry = &file->entries[i];
        int index = op_operand_index(call->op, entry->name);

        if (is_output(call->op, entry) != outputs)
            continue;
        if (outputs)
            call->problem.operands[index].dtype = 0;
        rc = call_set_tensor(call, entry->name, entry->dtype, &entry->layout,
                             (struct place){.buffer = (uint64_t)index}, err);
    }
    return rc;
}

static int refuse_unread_outputs(const struct call *call, const struct safetensors_file *file,
                                 struct error *err)
{
    for (size_t i = 0; i < file->count; i++) {
        const char *name = file->entries[i].name;
        if (is_output(call->op, &file->entries[i]) &&
            !op_updates(call->op, &call->problem, op_operand_index(call->op, name)))
            return error_set(err, ERR_INVALID,
                             "tensor '%s' is an output of %s, and this call would not read it",
                             name, call->op->name);
    }
    return 0;
}

static int describe_file(const struct cli *cli, const struct shape *pattern,
                         const struct safetensors_file *file, struct call *call, struct error *err)
{
    int rc = add_tensors(call, file, false, err);

    if (!rc) {
        call->op->add_outputs(pattern->values, call);
        rc = add_tensors(call, file, true, err);
    }
    if (!rc)
        rc = call_check(call, err);
    if (!rc)
        rc = refuse_unread_outputs(call, file, err);
    if (rc)
        return error_set(err, rc, "%s: %s", file->path, err->message);
    return keys_check_agreement(cli, pattern, call, err);
}

int input_file_open(const struct cli *cli, const struct op *op, struct safetensors_file *file,
                    struct call *call, struct error *err)
{
    struct shape pattern;

    *file = (struct safetensors_file){.fd = -1};
    if (shape_parse_keys(op, cli->args + 1, cli->arg_count - 1, &pattern, call, err))
        return ERR_USAGE;

    int rc = safetensors_open(cli->options[OPTION_IN], file, err);
    return rc ? rc : describe_file(cli, &pattern, file, call, err);
}

int input_file_read(const struct safetensors_file *file, const struct op *op,
                    void *const addresses[OVD_MAX_OPERANDS], struct error *err)
{
    int rc = 0;

    for (size_t i = 0; !rc && i < file->count; i++) {
        const struct safetensors_entry *entry = &file->entries[i];
        rc = safetensors_read(file, entry, addresses[op_operand_index(op, entry->name)], err);
    }
    return rc;
}
