#include "daemon/roles/sandbox/syscall_filter.h"

#include <errno.h>
#include <seccomp.h>
#include <sys/socket.h>

#include "base/array.h"

/* Calls that libseccomp 2.5 has no name for. Their numbers are the same on every architecture. */
enum { FCHMODAT2 = 452, SETXATTRAT = 463, REMOVEXATTRAT = 466, FILE_SETATTR = 469 };

static const int NEVER_NEEDED[] = {
    /* io_uring can open sockets without passing this filter. */
    SCMP_SYS(io_uring_setup),
    /* A process that left its group would not be killed with the rest of it. */
    SCMP_SYS(setsid),
    SCMP_SYS(setpgid),
    /* Reaching into other processes. */
    SCMP_SYS(ptrace),
    SCMP_SYS(process_vm_readv),
    SCMP_SYS(process_vm_writev),
    SCMP_SYS(pidfd_getfd),
    /* Changing the machine, or the process's view of it. */
    SCMP_SYS(mount),
    SCMP_SYS(umount2),
    SCMP_SYS(pivot_root),
    SCMP_SYS(chroot),
    SCMP_SYS(unshare),
    SCMP_SYS(setns),
    SCMP_SYS(init_module),
    SCMP_SYS(finit_module),
    SCMP_SYS(delete_module),
    SCMP_SYS(kexec_load),
    SCMP_SYS(reboot),
    SCMP_SYS(bpf),
    SCMP_SYS(add_key),
    SCMP_SYS(request_key),
    SCMP_SYS(keyctl),
};

/* These change a file's mode, owner, times or attributes, which Landlock does not govern. */
static const int FILE_METADATA[] = {
    SCMP_SYS(chmod),       SCMP_SYS(fchmod),       SCMP_SYS(fchmodat),     FCHMODAT2,
    SCMP_SYS(chown),       SCMP_SYS(fchown),       SCMP_SYS(lchown),       SCMP_SYS(fchownat),
    SCMP_SYS(utime),       SCMP_SYS(utimes),       SCMP_SYS(futimesat),    SCMP_SYS(utimensat),
    SCMP_SYS(setxattr),    SCMP_SYS(lsetxattr),    SCMP_SYS(fsetxattr),    SETXATTRAT,
    SCMP_SYS(removexattr), SCMP_SYS(lremovexattr), SCMP_SYS(fremovexattr), REMOVEXATTRAT,
    FILE_SETATTR,
};

/* Unix sockets too, or a planner could connect to the daemon with an operator's rights. */
static const int SOCKETS[] = {SCMP_SYS(socket), SCMP_SYS(socketpair)};

static int refuse(scmp_filter_ctx filter, const int *calls, size_t count, int error)
{
    int rc = 0;

    for (size_t i = 0; !rc && i < count; i++)
        rc = seccomp_rule_add(filter, SCMP_ACT_ERRNO(error), calls[i], 0);
    return rc;
}

static int add_rules(scmp_filter_ctx filter, enum sandbox_kind kind)
{
    int rc = refuse(filter, NEVER_NEEDED, ARRAY_COUNT(NEVER_NEEDED), EPERM);

    if (rc)
        return rc;
    if (kind == SANDBOX_GPU)
        return seccomp_rule_add(filter, SCMP_ACT_ERRNO(EPERM), SCMP_SYS(socket), 1,
                                SCMP_A0(SCMP_CMP_NE, AF_UNIX));
    rc = refuse(filter, SOCKETS, ARRAY_COUNT(SOCKETS), EPERM);
    if (rc || kind == SANDBOX_STORE)
        return rc;
    /*
     * Some linkers stop if they cannot set their output's mode. So in a compiler these calls do
     * nothing and report success.
     */
    return refuse(filter, FILE_METADATA, ARRAY_COUNT(FILE_METADATA),
                  kind == SANDBOX_COMPILER ? 0 : EPERM);
}

int syscall_filter_load(enum sandbox_kind kind)
{
    scmp_filter_ctx filter = seccomp_init(SCMP_ACT_ALLOW);

    if (!filter)
        return -ENOMEM;
    seccomp_attr_set(filter, SCMP_FLTATR_API_SYSRAWRC, 1);
    /* Before Linux 5.16, a filter would otherwise turn on mitigations that slow host kernels. */
    seccomp_attr_set(filter, SCMP_FLTATR_CTL_SSB, 1);

    int rc = add_rules(filter, kind);
    if (!rc)
        rc = seccomp_load(filter);
    seccomp_release(filter);
    return rc;
}
