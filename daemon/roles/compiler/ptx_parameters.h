/* Reads the types of a kernel's parameters from PTX, where NVRTC could not be asked for them. */
#pragma once

#include "daemon/children/signature.h"

/*
 * Sets the kinds in a signature that has its sizes. It changes nothing unless the PTX declares the
 * kernel with those very sizes, since a fatbin's PTX may be from other source than its cubin.
 */
void ptx_parameters_read(const char *ptx, const char *kernel, struct signature *signature);
