/* Builds planners and host kernels into shared objects with the system's C compiler. */
#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <spawn.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/alloc.h"
#include "base/array.h"
#include "base/file.h"
#include "base/text.h"
#include "daemon/children/headers.h"
#include "daemon/common/digest.h"
#include "daemon/roles/compiler/toolchain.h"
#include "daemon/store/cache.h"

#define MAX_ARGUMENTS (32 + OVD_MAX_DEFINES)
#define OUTPUT "../code.so"
#define INPUT "./.source.c"

static const char *const FLAGS[] = {
    "-std=gnu11",
    "-O3",
    "-march=native",
    "-fno-math-errno",
    "-fPIC",
    "-pipe",
    "-Werror=implicit-function-declaration",
    "-I../include",
    "-x",
    "c",
};

/* Messages of gcc, clang and the linker, under LC_ALL=C, that blame the machine. */
static const char *const MACHINE_TROUBLES[] = {
    "No space left on device",
    "Disk quota exceeded",
    "Read-only file system",
    "Input/output error",
    "File size limit",
    "Too many open files",
    "Cannot allocate memory",
    "out of memory",
    "Resource temporarily unavailable",
    "cannot execute",
    ": Killed",
    ": Terminated",
    "error while loading shared libraries",
    "[Killed]",
    "File too large",
    /* The sandbox's refusals, as when `cc` is a wrapper that keeps a log or calls a server. */
    "Permission denied",
    "Operation not permitted",
};

static const char *compiler(void)
{
    const char *name = getenv("OVD_CC");

    return name && *name ? name : "cc";
}

static int start(char *const *argv, int log_fd, pid_t *pid)
{
    posix_spawn_file_actions_t actions;

    setenv("LC_ALL", "C", 1);
    /* `cc` may be a link to ccache, whose cache lies outside the sandbox. */
    setenv("CCACHE_DISABLE", "1", 1);
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_adddup2(&actions, log_fd, STDOUT_FILENO);
    posix_spawn_file_actions_adddup2(&actions, log_fd, STDERR_FILENO);
    int rc = posix_spawnp(pid, argv[0], &actions, NULL, argv, environ);
    posix_spawn_file_actions_destroy(&actions);
    return rc;
}

/* Runs the compiler with FLAGS and `extra`. Returns its wait status, or a negative code. */
static int run(const char *const *extra, size_t count, char *log, struct error *err)
{
    const char *argv[MAX_ARGUMENTS] = {compiler()};
    int status = 0, log_fd = memfd_create("log", MFD_CLOEXEC);
    pid_t pid;

    if (log_fd < 0)
        return error_set(err, ERR_SYSTEM, "memfd: %m");
    memcpy(argv + 1, FLAGS, sizeof FLAGS);
    memcpy(argv + 1 + ARRAY_COUNT(FLAGS), extra, count * sizeof *extra);
    errno = start((char *const *)argv, log_fd, &pid);
    if (errno || waitpid(pid, &status, 0) < 0)
        status = error_set(err, ERR_SYSTEM, "cannot run the C compiler '%s': %m", compiler());

    ssize_t size = pread(log_fd, log, TOOLCHAIN_LOG_LIMIT_BYTES - 1, 0);
    log[size > 0 ? size : 0] = '\0';
    close(log_fd);
    return status;
}

static int write_file(const char *folder, const char *name, const void *data, size_t size,
                      struct error *err)
{
    if (file_make_folders(folder, 0700, err))
        return error_set(err, ERR_SYSTEM, "cannot write a source: %s", err->message);

    char *path = alloc_format("%s/%s", folder, name);
    int fd = open(path, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0600), rc = 0;
    if (fd < 0 || file_write_all(fd, data, size))
        rc = error_set(err, ERR_SYSTEM, "cannot write a source: %s: %m", path);
    if (fd >= 0)
        close(fd);
    free(path);
    return rc;
}

static int write_input(const Ovd__SourceFile *file, struct error *err)
{
    size_t size;
    char *text = toolchain_copy_source(file, "./", &size);
    int rc = write_file("source", INPUT, text, size, err);

    free(text);
    return rc;
}

/* Writes the sources and headers. Enters the sources' folder, so that logs have short names. */
static int lay_out(const Ovd__Compile *job, struct error *err)
{
    int rc = 0;

    if (chdir(job->folder))
        return error_set(err, ERR_SYSTEM, "cannot use %s: %m", job->folder);
    for (int i = 0; !rc && i < PUBLIC_HEADER_COUNT; i++)
        rc = write_file("include", public_headers[i].name, public_headers[i].text,
                        strlen(public_headers[i].text), err);
    for (size_t i = 0; !rc && i < job->n_files; i++) {
        const Ovd__SourceFile *file = job->files[i];

        rc = write_file("source", file->name, file->data.data, file->data.len, err);
        if (!rc && strcmp(file->name, job->source) == 0)
            rc = write_input(file, err);
    }
    if (!rc && chdir("source"))
        rc = error_set(err, ERR_SYSTEM, "cannot use %s: %m", job->folder);
    setenv("TMPDIR", "..", 1);
    return rc;
}

/* Whether a line of the log quotes or diagnoses the source, whose text may be anything. */
static bool is_about_source(const Ovd__Compile *job, const char *line)
{
    return *line == ' ' || *line == '\t' ||
           (*line == '.' && !toolchain_find_words(job, line, "fatal error"));
}

static const char *find_trouble(const Ovd__Compile *job, const char *log)
{
    char *lines = alloc_string(log), *rest = lines;
    const char *trouble = NULL;

    for (const char *line; !trouble && (line = strsep(&rest, "\n"));) {
        for (size_t i = 0; !trouble && i < ARRAY_COUNT(MACHINE_TROUBLES); i++) {
            if (toolchain_find_words(job, line, MACHINE_TROUBLES[i]) && !is_about_source(job, line))
                trouble = MACHINE_TROUBLES[i] + strspn(MACHINE_TROUBLES[i], ": ");
        }
    }
    free(lines);
    return trouble;
}

static bool is_there(const char *folder, const char *name)
{
    char *path = alloc_format("%s/%s", folder, name);
    bool found = access(path, F_OK) == 0;

    free(path);
    return found;
}

/* Someone may remove the state folder during a compile. */
static bool is_still_laid_out(const Ovd__Compile *job)
{
    bool whole = is_there(".", INPUT);

    for (int i = 0; i < PUBLIC_HEADER_COUNT; i++)
        whole &= is_there("../include", public_headers[i].name);
    for (size_t i = 0; i < job->n_files; i++)
        whole &= is_there(".", job->files[i]->name);
    return whole;
}

static int explain_failure(const Ovd__Compile *job, int status, const char *log, struct error *err)
{
    const char *trouble = find_trouble(job, log);

    if (WIFSIGNALED(status) && (WTERMSIG(status) == SIGKILL || WTERMSIG(status) == SIGTERM))
        return error_set(err, ERR_SYSTEM, "the C compiler was killed from outside");
    if (trouble)
        return error_set(err, ERR_SYSTEM, "the C compiler could not work (%s)", trouble);
    return toolchain_blame_source(job, log, err);
}

static int collect(struct toolchain_output *output, struct error *err)
{
    int rc = file_read(OUTPUT, CACHE_CODE_LIMIT_BYTES, &output->code, &output->size, err);

    if (rc)
        return error_set(err, rc == ERR_LIMIT ? ERR_INVALID : ERR_SYSTEM, "%s", err->message);
    return 0;
}

int toolchain_compile_c(const Ovd__Compile *job, struct toolchain_output *output, struct error *err)
{
    int rc = lay_out(job, err);

    if (rc)
        return rc;

    const char *extra[6 + OVD_MAX_DEFINES] = {INPUT, "-shared", "-Wl,-z,defs", "-lm", "-o", OUTPUT};
    for (size_t i = 0; i < job->n_defines; i++)
        extra[6 + i] = job->defines[i];
    int status = run(extra, 6 + job->n_defines, output->log, err);
    if (status > 0 && !is_still_laid_out(job))
        return error_set(err, ERR_SYSTEM, "%s was removed during the compile", job->folder);
    if (status)
        return status < 0 ? status : explain_failure(job, status, output->log, err);
    return collect(output, err);
}

/* The predefined macros name the compiler's version and every CPU feature that it will use. */
void toolchain_identify_cc(struct compiler_info *info)
{
    static const char *const PRINT_MACROS[] = {"-dM", "-E", "/dev/null"};
    char *macros = alloc_zeroed(TOOLCHAIN_LOG_LIMIT_BYTES, 1), version[64] = "";
    struct digest digest;
    struct error err;
    int status = run(PRINT_MACROS, ARRAY_COUNT(PRINT_MACROS), macros, &err);

    if (status > 0)
        error_format(&err, ERR_SYSTEM, "the C compiler '%s' does not work: %s", compiler(), macros);
    if (status)
        text_copy(info->problem, sizeof info->problem, err.message);

    const char *line = strstr(macros, "#define __VERSION__");
    if (line && sscanf(line, "#define __VERSION__ \"%63[^\"]", version) == 1)
        snprintf(info->version, sizeof info->version, "cc %s", version);
    digest_begin(&digest);
    digest_add_text(&digest, macros);
    for (size_t i = 0; i < ARRAY_COUNT(FLAGS); i++)
        digest_add_text(&digest, FLAGS[i]);
    digest_end(&digest, info->identity);
    free(macros);
}
