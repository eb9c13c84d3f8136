/* The proofs of guards. They share the store of the other proofs, within a limit for each user. */
#pragma once

#include "daemon/dispatch/guard_call.h"

#define GUARD_PROOF_MAX_RANGES 32
#define GUARD_PROOFS_MAX_PER_USER 16384
#define GUARD_PROOFS_LIMIT_BYTES_PER_USER (16 << 20)

/* The proof of the call's class, or NULL. It need not cover the call. Free it with frame_free. */
Ovd__Proof *guard_proofs_get(struct dispatcher *dispatcher, const struct guard_call *call);

/* The range of the proof that covers the call, or NULL. `proof` may be NULL. */
const Ovd__TokenRange *guard_proofs_range(const Ovd__Proof *proof, const struct guard_call *call);

/* Stores a checked verdict of a pass. If the user then has too many proofs, the oldest go. */
int guard_proofs_add(struct dispatcher *dispatcher, const struct guard_call *call,
                     const Ovd__Verdict *verdict, struct error *err);

/* Removes the proofs of a guard's variant whose ids begin with `prefix`. */
void guard_proofs_remove(struct dispatcher *dispatcher, const char *variant, const char *prefix);

/* The index is built on first use, so that a daemon without guards never reads all its proofs. */
const struct guard_index *guard_proofs_index(struct dispatcher *dispatcher);
