/* The kinds of child, by the rights that they keep. */
#pragma once

enum sandbox_kind {
    /* Runs an override's code on the CPU: a planner, or an executor of the host back end. */
    SANDBOX_HOST_CODE,
    /* May also write in one folder. */
    SANDBOX_COMPILER,
    /* Keeps what the CUDA driver needs: its devices, /proc, Unix sockets and MPS's pipes. */
    SANDBOX_GPU,
    /* May write anywhere, since a store's folder can be replaced or be a link to another disk. */
    SANDBOX_STORE,
};
