/*
 * libovd: run ops through the ovd daemon.
 *
 * Connect, put tensors in buffers, call ovd_run, and read what served it. Link with -lovd.
 *
 * Errors     A function that returns int gives 0 or a negative OVD_ERR_ code, and
 *            ovd_last_error() then has a message. The library never prints, exits, starts a thread
 *            or installs a signal handler.
 * Deadlines  Every call that talks to the daemon takes `timeout_ms`, which must be positive, and
 *            returns by then even if the daemon is frozen.
 * Threads    Any number may use one client and its buffers at once. Do not close a client, or
 *            release a buffer, while another thread is in a call on it, and do not cancel a
 *            thread that is in a call.
 * Restarts   If the daemon goes, calls in flight fail with OVD_ERR_DISCONNECTED. The next call
 *            connects again to the same socket. Buffers keep their contents and addresses, and
 *            are registered again when a run next names them.
 * fork       A child that uses an inherited client gets a connection of its own. It shares the
 *            parent's buffers, but has no GPU mappings and knows nothing of its unsettled calls.
 */
#ifndef OVD_H
#define OVD_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define OVD_API __attribute__((visibility("default")))

/* ---- Errors ---- */

enum ovd_error {
    OVD_ERR_INVALID = -1,   /* an argument is wrong */
    OVD_ERR_NOT_FOUND = -2, /* no such op, buffer or device */
    OVD_ERR_PERMISSION = -3,
    OVD_ERR_LIMIT = -4,       /* past one of the daemon's stated limits */
    OVD_ERR_MEMORY = -5,      /* the host or the device is out of memory */
    OVD_ERR_UNSUPPORTED = -6, /* not on this back end, or not in this build */
    OVD_ERR_TIMEOUT = -7,     /* the deadline passed, and nothing of this call is running */
    OVD_ERR_DEVICE = -8,      /* the reference failed too, or the device is unusable */
    OVD_ERR_PROTOCOL = -9,
    OVD_ERR_VERSION = -10,
    OVD_ERR_SYSTEM = -11,
    OVD_ERR_NO_DAEMON = -12,    /* the message lists the sockets that were tried */
    OVD_ERR_DISCONNECTED = -13, /* the daemon went, and nothing of this call is running */
    OVD_ERR_UNSETTLED = -14 /* the deadline passed, and the op may still write: see ovd_settle */
};

/* A fixed phrase for a code. */
OVD_API const char *ovd_strerror(int code);

/* What went wrong in this thread's last failed call. Valid until its next one. */
OVD_API const char *ovd_last_error(void);

/* The library's release, such as "0.1.0". */
OVD_API const char *ovd_version(void);

/* ---- Connecting ---- */

typedef struct ovd_client ovd_client;

/*
 * With a NULL path, takes $OVD_SOCKET if that is set, and otherwise tries the user's socket and
 * then /run/ovd/ovd.sock. OVD_ERR_PERMISSION if a socket is closed to this user.
 */
OVD_API int ovd_connect(const char *path, int timeout_ms, ovd_client **client);

/*
 * Releases the client's remaining buffers too. Never waits for the daemon, so call ovd_settle first
 * if you will go on using the memory of an unsettled op. Accepts NULL.
 */
OVD_API void ovd_close(ovd_client *client);

/*
 * The daemon's back end, "cuda" or "host", and its devices: GPUs by UUID, or "host0". Both are as
 * ovd_connect found them, and the strings last as long as the client. ovd_device_name gives NULL
 * past the last device.
 */
OVD_API const char *ovd_backend(ovd_client *client);
OVD_API const char *ovd_device_name(ovd_client *client, size_t index);

/* ---- Buffers. None may be empty. Where one takes a device, NULL means the daemon's first. ---- */

typedef struct ovd_buffer ovd_buffer;

/* Host memory, zeroed. Any device can use it: a GPU copies tensors in and out on each call. */
OVD_API int ovd_buffer_create_host(ovd_client *client, uint64_t size, int timeout_ms,
                                   ovd_buffer **buffer);

/* The same from your own memfd, which must be sealed with F_SEAL_SHRINK. You keep `fd`. */
OVD_API int ovd_buffer_register_memfd(ovd_client *client, int fd, int timeout_ms,
                                      ovd_buffer **buffer);

/* Device memory that the daemon allocates, zeroed. The size may be rounded up. */
OVD_API int ovd_buffer_create_device(ovd_client *client, const char *device, uint64_t size,
                                     int timeout_ms, ovd_buffer **buffer);

/*
 * Your own cuMemCreate allocation, whole. `fd` is from cuMemExportToShareableHandle, and you keep
 * it. Only on the cuda back end.
 */
OVD_API int ovd_buffer_register_vmm(ovd_client *client, const char *device, int fd, uint64_t size,
                                    int timeout_ms, ovd_buffer **buffer);

/*
 * The buffer's address in this process, valid until it is released. GPU memory gives a device
 * pointer: this loads the CUDA driver, and the GPU must be visible to this process.
 */
OVD_API int ovd_buffer_map(ovd_buffer *buffer, void **address);

OVD_API uint64_t ovd_buffer_size(const ovd_buffer *buffer);

/* The memfd or VMM descriptor, to map by other means. The buffer keeps it. */
OVD_API int ovd_buffer_fd(const ovd_buffer *buffer);

/*
 * Unmaps and frees the buffer, whatever the result: after a timeout, the daemon lets go of it once
 * it responds again. An unsettled op may go on writing to the memory, which matters only if you
 * hold a mapping of your own. Unmapping GPU memory may wait for this process's own kernels.
 * Accepts NULL.
 */
OVD_API int ovd_buffer_release(ovd_buffer *buffer, int timeout_ms);

/* ---- Running an op ---- */

#ifndef OVD_DTYPES_DEFINED
#define OVD_DTYPES_DEFINED
#define OVD_MAX_RANK 8
enum ovd_dtype { OVD_F32 = 1, OVD_F16 = 2, OVD_BF16 = 3, OVD_I32 = 4, OVD_E4M3 = 5 };
#endif

struct ovd_tensor {
    const char *name; /* the op's name for it, such as "x" */
    ovd_buffer *buffer;
    uint64_t offset; /* bytes */
    enum ovd_dtype dtype;
    int rank;
    const int64_t *sizes;
    const int64_t *strides; /* elements; NULL means contiguous */
};

struct ovd_scalar {
    const char *name;
    double value;
};

enum ovd_run_flag {
    OVD_RUN_WAIT = 1,        /* wait for a compile and a trial, as `first_call: wait` does */
    OVD_RUN_REFERENCE = 2,   /* use no override */
    OVD_RUN_SYNC_STREAM = 4, /* first wait for the work queued on `stream` */
    OVD_RUN_GPU_CLOCK = 8    /* measure kernel_us on the GPU, at some microseconds a call */
};

/*
 * Later releases add fields at the end of these two, so set `size` to the struct's sizeof, and zero
 * what you do not use. An older library refuses a newer field or flag only if it is set, with
 * OVD_ERR_UNSUPPORTED, and leaves newer results zero.
 */
struct ovd_request {
    size_t size;
    const char *op;
    const struct ovd_tensor *tensors; /* inputs and outputs; at most 32, and as many scalars */
    size_t tensor_count;
    const struct ovd_scalar *scalars;
    size_t scalar_count;
    const char *device; /* NULL: where the device buffers are, else the first device */
    void *stream;       /* a CUstream for OVD_RUN_SYNC_STREAM, not one under graph capture */
    uint64_t flags;
};

/* Strings that do not apply are empty. */
struct ovd_result {
    size_t size;
    char served_by[64]; /* "reference" or an override's name */
    char reason[32];    /* why not the first override that applies, such as "launch_timeout" */
    char detail[256];   /* the reason in words */
    char rule[64];      /* the policy rule that matched */
    char denial[24];    /* the id for `ovctl deny show` */
    char device[48];
    double kernel_us; /* launch to end, as the executor saw it unless OVD_RUN_GPU_CLOCK was set */
};

/*
 * Runs an op, and returns once its outputs are written. A fallback to the reference is a success.
 * `result` may be NULL. After an error the outputs may hold anything, even one that was only to be
 * added to.
 */
OVD_API int ovd_run(ovd_client *client, const struct ovd_request *request, int timeout_ms,
                    struct ovd_result *result);

/*
 * After OVD_ERR_UNSETTLED, the op may yet write to its outputs. This returns 0 once every such
 * call has ended or its executor is dead; from then on, nothing of it touches memory. Until then,
 * leave those outputs alone. An ovd_run that names one of the call's buffers waits in the same
 * way, and fails with OVD_ERR_UNSETTLED, unsent, if its own deadline comes first.
 */
OVD_API int ovd_settle(ovd_client *client, int timeout_ms);

#ifdef __cplusplus
}
#endif

#endif /* OVD_H */
