/* The call that a safetensors file of inputs describes, as given to --in. */
#pragma once

#include "client/ovctl/cli.h"
#include "client/ovctl/files/safetensors.h"
#include "kernels/contract/call.h"

/*
 * Opens the file of --in, and gives a checked call of `op` on its tensors. The keys, which follow
 * the command's first argument, set scalars and choose outputs. The caller closes the file,
 * whatever the result.
 */
int input_file_open(const struct cli *cli, const struct op *op, struct safetensors_file *file,
                    struct call *call, struct error *err);

/* Copies each of the file's tensors to its operand's address. */
int input_file_read(const struct safetensors_file *file, const struct op *op,
                    void *const addresses[OVD_MAX_OPERANDS], struct error *err);
