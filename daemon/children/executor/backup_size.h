/* The size and layout of a backup: a copy of each output that a call updates. */
#pragma once

#include "kernels/contract/call.h"

/* The bytes that the backup of a checked problem needs. 0 if the call updates no output. */
uint64_t backup_bytes(const struct op *op, const struct ovd_problem *problem);

/* The bytes of one operand's copy. The copies lie one after another, in operand order. */
uint64_t backup_operand_bytes(const struct op *op, const struct ovd_problem *problem, int index);
