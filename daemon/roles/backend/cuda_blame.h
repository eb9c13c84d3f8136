/* Who is to blame for an error that came while an override's code was in use. */
#pragma once

#include "child.pb-c.h"
#include "kernels/launch/cuda_driver.h"

Ovd__ChildVerdict cuda_blame(CUresult result);
