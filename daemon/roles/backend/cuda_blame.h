/* Decides whether a CUDA error is the fault of an override's code or of the machine. */
#pragma once

#include "child.pb-c.h"
#include "kernels/launch/cuda_driver.h"

/* CHILD_FAULT for the code, CHILD_BROKEN for the machine, and CHILD_REFUSED for lack of memory. */
Ovd__ChildVerdict cuda_blame(CUresult result);
