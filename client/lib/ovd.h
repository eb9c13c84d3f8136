/*
 * libovd: run ops through the ovd daemon.
 *
 * There are two ways in. ovd_run has the daemon run an op on tensors in buffers. ovd_dispatch takes
 * tensors in your own memory, and launches leased kernels on your stream. Link with -lovd.
 *
 * Errors     A function that returns int gives 0 or a negative OVD_ERR_ code, and
 *            ovd_last_error() then has a message. The library never prints, exits or installs a
 *            signal handler.
 * Deadlines  Every call that talks to the daemon takes `timeout_ms`, which must be positive, and
 *            returns by then even if the daemon is frozen.
 * Threads    Any number may use one client and its buffers at once. Do not close a client, or
 *            release a buffer, while another thread is in a call on it, and do not cancel a
 *            thread that is in a call. A leased launch starts up to two threads that watch for
 *            hangs. They block every signal, and end once they are idle.
 * Restarts   If the daemon goes, calls in flight fail with OVD_ERR_DISCONNECTED. The next call
 *            connects again to the same socket. Buffers keep their contents and addresses, and
 *            are registered again when a run next names them.
 * fork       A child that uses an inherited client gets a connection of its own. It shares the
 *            parent's buffers, but has no GPU mappings or GPU leases, and knows nothing of its
 *            unsettled calls.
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

/* The message of this thread's last failed call. Valid until the thread's next call fails. */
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

/* As ovd_connect, but it connects only when a call needs to, so it succeeds with no daemon. */
OVD_API int ovd_open(const char *path, ovd_client **client);

/* Connects now, unless the client has a connection. That keeps a daemon from its --idle-stop. */
OVD_API int ovd_ensure_connected(ovd_client *client, int timeout_ms);

/*
 * Releases the client's remaining buffers too. Never waits for the daemon, so call ovd_settle first
 * if you will go on using the memory of an unsettled op. Ends the threads that watch its leases for
 * hangs. Accepts NULL.
 */
OVD_API void ovd_close(ovd_client *client);

/*
 * ovd_backend gives the daemon's back end, "cuda" or "host". ovd_device_name gives a GPU's UUID or
 * "host0", and NULL past the last device. Both report what the first connection found, and give
 * NULL before there has been one. The strings last as long as the client.
 */
OVD_API const char *ovd_backend(ovd_client *client);
OVD_API const char *ovd_device_name(ovd_client *client, size_t index);

/* ---- Buffers. The size must not be 0. A NULL `device` means the daemon's first. ---- */

typedef struct ovd_buffer ovd_buffer;

/* Host memory, zeroed. Any device can use it: a GPU copies tensors in and out on each call. */
OVD_API int ovd_buffer_create_host(ovd_client *client, uint64_t size, int timeout_ms,
                                   ovd_buffer **buffer);

/* Host memory from your own memfd, which must be sealed with F_SEAL_SHRINK. You keep `fd`. */
OVD_API int ovd_buffer_register_memfd(ovd_client *client, int fd, int timeout_ms,
                                      ovd_buffer **buffer);

/* Device memory that the daemon allocates, zeroed. The size may be rounded up. */
OVD_API int ovd_buffer_create_device(ovd_client *client, const char *device, uint64_t size,
                                     int timeout_ms, ovd_buffer **buffer);

/*
 * Device memory from the whole of your own cuMemCreate allocation. `fd` is from
 * cuMemExportToShareableHandle, and you keep it. Only on the cuda back end.
 */
OVD_API int ovd_buffer_register_vmm(ovd_client *client, const char *device, int fd, uint64_t size,
                                    int timeout_ms, ovd_buffer **buffer);

/*
 * The buffer's address in this process, valid until it is released. GPU memory gives a device
 * pointer: this loads the CUDA driver, and the GPU must be visible to this process.
 */
OVD_API int ovd_buffer_map(ovd_buffer *buffer, void **address);

OVD_API uint64_t ovd_buffer_size(const ovd_buffer *buffer);

/* The buffer's memfd or VMM descriptor, for mapping it yourself. Do not close it. */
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
 * Later releases add fields at the end of ovd_request and ovd_result. So set `size` to the struct's
 * sizeof, and zero the fields that you do not use. An older library fails with OVD_ERR_UNSUPPORTED
 * if you set a field or flag that it lacks, and leaves result fields that it lacks at zero.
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
    char reason[32];    /* why the preferred override did not serve, as "launch_timeout" */
    char detail[256];   /* the reason in words */
    char rule[64];      /* the policy rule that matched */
    char denial[24];    /* the id for `ovctl deny show` */
    char device[48];
    double kernel_us; /* timed by the executor, or with OVD_RUN_GPU_CLOCK by the GPU */
};

/*
 * Runs an op, and returns once its outputs are written. A fallback to the reference is a success.
 * `result` may be NULL. After an error the outputs may hold anything. That includes an output that
 * the op accumulates into, or that is also an input.
 */
OVD_API int ovd_run(ovd_client *client, const struct ovd_request *request, int timeout_ms,
                    struct ovd_result *result);

/*
 * After OVD_ERR_UNSETTLED, the op may still write to its outputs, so leave them alone until this
 * returns 0. It does so once every such op has ended or its executor is dead. An ovd_run that names
 * a buffer of such an op waits in the same way. If its own deadline comes first, it sends nothing
 * and fails with OVD_ERR_UNSETTLED.
 */
OVD_API int ovd_settle(ovd_client *client, int timeout_ms);

/* ---- Leases: running an op on your own memory ---- */

#define OVD_HOST (-1)      /* a value for ovd_call.gpu */
#define OVD_WORKSPACE (-1) /* a value for the `tensor` of ovd_call.allocate */

struct ovd_view {
    const char *name;
    void *data; /* NULL for an output that `allocate` is to make */
    enum ovd_dtype dtype;
    int rank;
    const int64_t *sizes;
    const int64_t *strides; /* elements; NULL means contiguous */
};

enum ovd_call_flag {
    OVD_CALL_WAIT = 1,         /* wait for a compile and a trial, as `first_call: wait` does */
    OVD_CALL_OR_REFERENCE = 2, /* never decline: run the reference in this process instead */
    OVD_CALL_CHECKED = 4,      /* a call that breaks the op's contract is an error, not declined */
    OVD_CALL_WAIT_BRIEFLY = 8, /* under `first_call: auto`, wait up to 4 s for a new class */
    OVD_CALL_REPEATABLE = 16,  /* wait, and never pass over a shipped override as too slow */
    OVD_CALL_RECOMPUTED = 32   /* decline if the step declined this call with other strides */
};

/* Set `size` in ovd_call and ovd_call_result too, as in ovd_request. */
struct ovd_call {
    size_t size;
    const char *op;
    const struct ovd_view *tensors; /* at most 8 */
    size_t tensor_count;
    const struct ovd_scalar *scalars; /* at most 4 */
    size_t scalar_count;
    /*
     * Where the tensors are: OVD_HOST, or a GPU as this process numbers them. The thread's current
     * context must be on that GPU. If it has none, the primary context is made current.
     */
    int64_t gpu;
    void *stream;
    /*
     * Returns memory for the output with index `tensor`, aligned to 16 bytes, or for OVD_WORKSPACE.
     * Returns NULL if it has none. The memory must last until the stream has run the call. It is
     * called only for a call that is being served, so a declined call allocates nothing.
     *
     * The field may be NULL if every output has `data`. A kernel that needs workspace is then
     * declined.
     */
    void *(*allocate)(void *context, int tensor, uint64_t bytes);
    void *context;
    /*
     * NULL, or the name of an override that is slower than your own kernel. That override then
     * serves only if the policy names it.
     */
    const char *unwanted;
    uint64_t flags;
    /*
     * 0 to get the best kernel that is ready. Otherwise a number that grows from one step of your
     * job to the next. Equal calls in one step all get the same kernel, or are all declined, even
     * after later steps have got another. So recomputing a step gives the same bits, unless its
     * kernel has been denied since.
     */
    uint64_t step;
    /*
     * May be NULL. Loading a kernel on a GPU waits for every stream of the context, so this is
     * called first, with `context`. If it returns 0, the call is declined as "pending". A call that
     * waits for its verdict loads without calling it.
     */
    int (*may_load)(void *context);
    /* May be NULL. A wait for a verdict calls it every 2 s, and ends if it returns other than 0. */
    int (*is_interrupted)(void *context);
    /*
     * May be NULL. It lets you audit a sample of leased calls. It is called just before a launch,
     * once the outputs are allocated, unless a graph is capturing or the policy wants no audits.
     * `class_id` names the kernel and the shape class, and `calls` counts their calls since it was
     * last called for them, with this one. It returns how many of their next calls to skip.
     */
    uint32_t (*sample)(void *context, const char *class_id, uint32_t calls);
};

enum ovd_route {
    OVD_DECLINED, /* nothing was written: compute it yourself */
    OVD_LEASED,   /* launched on the stream, or on the host already run */
    OVD_ISOLATED, /* run by the daemon on copies; the stream was synchronised */
    OVD_REFERENCE /* as OVD_LEASED, but with the op's reference kernel */
};

enum ovd_call_result_flag {
    OVD_RESULT_NO_VERDICT = 1, /* an override that might have served is neither proven nor denied */
    OVD_RESULT_OUTDATED = 2,   /* a later step might get another kernel */
    OVD_RESULT_CHANGED = 4     /* an equal call in this step may have had another kernel */
};

struct ovd_call_result {
    size_t size;
    int64_t route;      /* enum ovd_route */
    char served_by[64]; /* empty if declined */
    char reason[32];    /* as in ovd_result; never empty if declined */
    char detail[256];
    uint64_t flags; /* enum ovd_call_result_flag */
};

/*
 * Serves a call as the daemon has decided, or declines it. Once a shape is known, a leased call
 * sends nothing, allocates nothing and does not wait, and a graph can capture it.
 *
 * A missing or silent daemon is no error: leases that are held go on working, and other calls are
 * declined with the reason "no_daemon". `timeout_ms` bounds the waits for the daemon, and not those
 * for the stream. After an error the outputs may hold anything.
 */
OVD_API int ovd_dispatch(ovd_client *client, const struct ovd_call *call, int timeout_ms,
                         struct ovd_call_result *result);

/*
 * Waits until the daemon has a verdict on each shape that ovd_dispatch has met, and takes the
 * leases. It does not wait for a shape whose trial cannot run, for example for lack of memory.
 * OVD_ERR_TIMEOUT if some are still pending, and OVD_ERR_NO_DAEMON if the daemon cannot be asked.
 * Do not call it while a graph is being captured.
 */
OVD_API int ovd_await_verdicts(ovd_client *client, int timeout_ms);

/*
 * From now on, ovd_dispatch serves a shape class with the kernel that it has now, or not at all.
 * A denial still revokes a lease.
 */
OVD_API int ovd_freeze(ovd_client *client);

/*
 * Writes a line for each shape class that is being served: the override, its variant and the keys,
 * with spaces between. Gives the length of the whole text, as snprintf does.
 */
OVD_API size_t ovd_list_choices(ovd_client *client, char *text, size_t size);

/*
 * Call this when CUDA has given you an error, or before you exit. If a context has faulted, it
 * reports the leases that ran there, so that the restarted job runs those kernels isolated. *count
 * gets their number, unless `count` is NULL. With no daemon, the report is saved for the next one.
 * Do not call it while a graph is being captured.
 */
OVD_API int ovd_report_faults(ovd_client *client, int timeout_ms, size_t *count);

/*
 * Call this if your audit finds that a leased kernel has given wrong results. `class_id` is the one
 * that ovd_call.sample got. The daemon then runs your calls of that class isolated, and audits each
 * of them, until it has denied the kernel or found it right for long enough. This never waits for
 * the daemon. OVD_ERR_NOT_FOUND if the client no longer knows the class.
 */
OVD_API int ovd_report_mismatch(ovd_client *client, const char *class_id);

#ifdef __cplusplus
}
#endif

#endif /* OVD_H */
