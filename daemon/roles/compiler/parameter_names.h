/* Finds the names of a kernel's parameters in its source, since compiled code does not have them.
 */
#pragma once

#include "child.pb-c.h"
#include "daemon/children/signature.h"

/*
 * Sets the names in a signature that has its count. The source is not preprocessed, so they stay
 * empty if the list has an #if or a macro with arguments, or if several definitions could be meant.
 */
void parameter_names_find(const Ovd__Compile *job, const char *kernel, struct signature *signature);
