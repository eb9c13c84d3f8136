#include "daemon/denials/archive.h"

#include <stdlib.h>

#include "base/alloc.h"
#include "base/clock.h"
#include "base/file.h"
#include "base/log.h"
#include "daemon/store/state_lock.h"

#define WRITE_TIMEOUT_MS 5000

struct archive_job {
    uv_work_t work;
    struct archive *archive;
    const struct override *override;
    struct error error;
    struct archive_job *next; /* jobs run one at a time, so a slow disk blocks only one thread */
};

/* If a crash leaves a copy incomplete, the override's next denial writes the missing files. */
static void write_files(uv_work_t *work)
{
    struct archive_job *job = (struct archive_job *)work;
    const struct override *override = job->override;
    char *folder = alloc_format("%s/%s", job->archive->folder, override->hash);

    if (!state_lock_confirm(NULL, &job->error) && !file_make_folders(folder, 0700, &job->error))
        override_write(override, folder, &job->error);
    free(folder);
}

static void on_written(uv_work_t *work, int status)
{
    struct archive_job *job = (struct archive_job *)work;
    struct archive *archive = job->archive;

    (void)status;
    if (job->error.code)
        log_warn("the files of %s are not kept: %s", job->override->name, job->error.message);
    if (job->next)
        uv_queue_work(archive->loop, &job->next->work, write_files, on_written);
    free(job);
    archive->writing--;
    archive->written(archive->context);
}

void archive_save(struct archive *archive, const struct override *override)
{
    struct archive_job *job = alloc_zeroed(1, sizeof *job);

    job->archive = archive;
    job->override = override;
    if (archive->writing++) {
        archive->last->next = job;
    } else {
        archive->deadline_ns = clock_after_ms(WRITE_TIMEOUT_MS);
        uv_queue_work(archive->loop, &job->work, write_files, on_written);
    }
    archive->last = job;
}

uint64_t archive_busy_until_ns(const struct archive *archive)
{
    return archive->writing && clock_now_ns() < archive->deadline_ns ? archive->deadline_ns : 0;
}
