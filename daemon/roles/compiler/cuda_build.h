/* Makes the machine code of a CUDA override, from source or from its binary, and inspects it. */
#pragma once

#include "daemon/children/footprint.h"
#include "daemon/roles/compiler/toolchain.h"

/* Fails as the functions of toolchain.h do. */
int cuda_build(const Ovd__Compile *job, struct toolchain_output *output,
               struct footprint *footprint, struct error *err);
