/* How much memory the backup of the outputs that a call updates needs. */
#pragma once

#include "kernels/contract/call.h"

/* The room that a checked problem needs. 0 if it updates nothing. */
uint64_t backup_bytes(const struct op *op, const struct ovd_problem *problem);

/* The same for one operand. The copies lie one after another, in the order of the operands. */
uint64_t backup_operand_bytes(const struct op *op, const struct ovd_problem *problem, int index);
