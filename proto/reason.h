/*
 * The reasons why an override does not serve a call. They are stored, and appear on the wire and in
 * JSON, so they never change.
 */
#pragma once

#define REASON_POLICY "policy"
#define REASON_UNSUPPORTED "unsupported"
#define REASON_PENDING "pending"
#define REASON_UNWANTED "unwanted"

/* The reasons that a denial can have. */
#define REASON_PLANNER_FAULT "planner_fault"
#define REASON_COMPILE_TIMEOUT "compile_timeout"
#define REASON_COMPILE_ERROR "compile_error"
#define REASON_COMPILE_MEMORY "compile_memory"
#define REASON_LOCAL_MEMORY "local_memory"
#define REASON_NO_NATIVE_CODE "no_native_code"
#define REASON_LAUNCH_TIMEOUT "launch_timeout"
#define REASON_LAUNCH_FAULT "launch_fault"
#define REASON_WRONG_RESULT "wrong_result"
#define REASON_STRAY_WRITE "stray_write"
#define REASON_NONDETERMINISTIC "nondeterministic"
#define REASON_SLOWER "slower"
#define REASON_OPERATOR "operator"

/* All the reasons of denials, for an array's initialiser. */
#define REASONS_OF_DENIALS                                                                      \
    REASON_PLANNER_FAULT, REASON_COMPILE_TIMEOUT, REASON_COMPILE_ERROR, REASON_COMPILE_MEMORY,  \
        REASON_LOCAL_MEMORY, REASON_NO_NATIVE_CODE, REASON_LAUNCH_TIMEOUT, REASON_LAUNCH_FAULT, \
        REASON_WRONG_RESULT, REASON_STRAY_WRITE, REASON_NONDETERMINISTIC, REASON_SLOWER,        \
        REASON_OPERATOR
