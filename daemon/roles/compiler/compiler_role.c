/* The child that does one compile, and watches the memory that it takes. */
#include <dirent.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/alloc.h"
#include "base/text.h"
#include "base/units.h"
#include "daemon/children/footprint.h"
#include "daemon/roles/compiler/toolchain.h"
#include "daemon/roles/role.h"

#define WATCH_INTERVAL_US 20000

/* The registry allows no name that would need escapes. */
char *toolchain_copy_source(const Ovd__SourceFile *file, const char *prefix, size_t *size)
{
    char *text = alloc_format("#line 1 \"%s%s\"\n", prefix, file->name);
    size_t heading = strlen(text), skip = strlen(BYTE_ORDER_MARK);

    if (file->data.len < skip || memcmp(file->data.data, BYTE_ORDER_MARK, skip) != 0)
        skip = 0;
    *size = heading + file->data.len - skip;
    text = alloc_resize(text, *size + 1, 1);
    if (file->data.len)
        memcpy(text + heading, file->data.data + skip, *size - heading);
    text[*size] = '\0';
    return text;
}

static bool is_in_name(const Ovd__Compile *job, const char *log, const char *found, size_t length)
{
    for (size_t i = 0; i < job->n_files; i++) {
        const char *name = job->files[i]->name;
        size_t size = strlen(name);

        /* A file whose whole name is the words cannot be told from them. */
        for (size_t before = 0; size > length && before + length <= size; before++) {
            if (before <= (size_t)(found - log) && strncmp(found - before, name, size) == 0)
                return true;
        }
    }
    return false;
}

const char *toolchain_find_words(const Ovd__Compile *job, const char *log, const char *words)
{
    const char *found = strstr(log, words);

    while (found && is_in_name(job, log, found, strlen(words)))
        found = strstr(found + 1, words);
    return found;
}

int toolchain_blame_source(const Ovd__Compile *job, const char *log, struct error *err)
{
    const char *line = toolchain_find_words(job, log, "undefined reference");

    if (!line)
        line = toolchain_find_words(job, log, "error:");
    if (!line)
        line = toolchain_find_words(job, log, "error");
    if (!line)
        line = log;
    while (line > log && line[-1] != '\n')
        line--;
    if (!*line)
        return error_set(err, ERR_INVALID, "the compiler failed without a message");
    return error_set(err, ERR_INVALID, "%.*s", (int)strcspn(line, "\n"), line);
}

static uint64_t resident_bytes(long pid)
{
    unsigned long long pages = 0;
    char path[48];

    snprintf(path, sizeof path, "/proc/%ld/statm", pid);
    FILE *file = fopen(path, "re");
    if (!file)
        return 0;
    if (fscanf(file, "%*u %llu", &pages) != 1)
        pages = 0;
    fclose(file);
    return pages * (uint64_t)getpagesize();
}

static uint64_t group_resident_bytes(void)
{
    DIR *processes = opendir("/proc");
    pid_t group = getpgrp();
    uint64_t total = 0;

    for (struct dirent *entry; processes && (entry = readdir(processes));) {
        long pid = strtol(entry->d_name, NULL, 10);
        if (pid > 0 && getpgid((pid_t)pid) == group)
            total += resident_bytes(pid);
    }
    if (processes)
        closedir(processes);
    return total;
}

/*
 * Measuring, and not a resource limit: that would count address space, bind each of cc's processes
 * apart, and show up as one more way for a compiler to fail.
 */
static void *watch_memory(void *limit)
{
    uint64_t limit_bytes = *(const uint64_t *)limit;
    Ovd__ChildReply reply = OVD__CHILD_REPLY__INIT;
    char text[UNITS_TEXT_BYTES];
    struct error err;

    while (group_resident_bytes() <= limit_bytes)
        usleep(WATCH_INTERVAL_US);
    error_format(&err, ERR_LIMIT, "the compile took more than %s of memory",
                 units_format_size(limit_bytes, text));
    role_reply(&reply, OVD__CHILD_VERDICT__CHILD_OVER_MEMORY, &err, -1);
    /* The supervisor would do the same, but it may be frozen. */
    kill(0, SIGKILL);
    return NULL;
}

/* If memory runs out all the same, the kernel should take this process and not the job. */
static void volunteer_for_oom_kill(void)
{
    FILE *file = fopen("/proc/self/oom_score_adj", "we");

    if (file) {
        fputs("1000", file);
        fclose(file);
    }
}

static int compile(const Ovd__Compile *job, struct toolchain_output *output, struct error *err)
{
    if (!job->sm)
        return toolchain_compile_c(job, output, err);
#if OVD_HAVE_CUDA
    return job->prebuilt ? toolchain_take_prebuilt(job, output, err)
                         : toolchain_compile_cuda(job, output, err);
#else
    return error_set(err, ERR_UNSUPPORTED, "ovd was built without the CUDA toolkit");
#endif
}

/* Returns the descriptor of the code with its footprint, or a negative code. */
static int build(const Ovd__Compile *job, struct toolchain_output *output, struct error *err)
{
    struct footprint footprint = {0};
    struct cubin cubin;
    int rc = compile(job, output, err);

    if (rc)
        return rc;
    if (job->sm) {
        if (cubin_open(&cubin, output->code, output->size, err))
            return error_set(err, ERR_INVALID, "%s %s", job->source, err->message);
        footprint = footprint_measure(&cubin, output->log);
    }
    return footprint_attach(output->code, output->size, &footprint, err);
}

int role_compiler(void)
{
    static struct toolchain_output output;
    static Ovd__ChildRequest *request;
    Ovd__ChildReply reply = OVD__CHILD_REPLY__INIT;
    pthread_t watcher;
    struct error err;
    int fd;

    request = role_receive(&fd);
    if (request->body_case != OVD__CHILD_REQUEST__BODY_COMPILE ||
        request->compile->n_defines > OVD_MAX_DEFINES)
        return 1;
    volunteer_for_oom_kill();

    int rc = pthread_create(&watcher, NULL, watch_memory, &request->compile->memory_bytes)
                 ? error_set(&err, ERR_SYSTEM, "cannot start a thread to watch the compile")
                 : build(request->compile, &output, &err);
    reply.log = output.log;
    role_reply(&reply,
               rc >= 0             ? OVD__CHILD_VERDICT__CHILD_DONE
               : rc == ERR_INVALID ? OVD__CHILD_VERDICT__CHILD_FAULT
                                   : OVD__CHILD_VERDICT__CHILD_REFUSED,
               &err, rc < 0 ? -1 : rc);
    return 0;
}
