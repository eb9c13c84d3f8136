/* The entry point of every process that is not the supervisor. */
#pragma once

/* Runs `ovd --role NAME`, and returns the exit status. Any program that starts children must call
 * it. */
int roles_main(const char *name);
