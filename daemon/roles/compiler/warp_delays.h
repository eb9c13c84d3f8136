/*
 * Edits PTX so that warps fall behind each other. A kernel that lacks a barrier is usually right
 * all the same, because its warps keep nearly in step. A trial runs a copy with these delays, in
 * which such a race is lost.
 */
#pragma once

/* Adds a random delay at the start of each kernel, and after each barrier. The caller frees it. */
char *warp_delays_insert(const char *ptx);
